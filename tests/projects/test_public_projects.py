"""Nine public detectron2 projects, from their own sources. `make test-projects` runs this; CI does not."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jobs import ROOT, SHARED, shared

HERE = Path(__file__).parent
SCRIPTS = {
    "pointrend": "detectron2/projects/PointRend/train_net.py",
    "trident": "detectron2/projects/TridentNet/train_net.py",
    "centernet2": "CenterNet2/train_net.py",
    "diffusiondet": "DiffusionDet/train_net.py",
    "sparsercnn": "SparseR-CNN/projects/SparseRCNN/train_net.py",
    "sparseinst": "SparseInst/tools/train_net.py",
    "mask2former": "Mask2Former/train_net.py",
    "mask2former_semantic": "Mask2Former/train_net.py",
    "mask2former_panoptic": "Mask2Former/train_net.py",
    "yolof": "YOLOF/tools/train_net.py",
    "cube": "omni3d/tools/train_net.py",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_project_equals_its_script_and_trains_scores_and_resumes_on_two_workers(name, tmp_path):
    if not (sources := os.environ.get("RAYDET_PROJECTS")):
        pytest.skip("the projects' sources are fetched by `make test-projects`")
    folder = shutil.copytree(HERE / "jobs", tmp_path / "jobs")
    for link, target in {"src": sources, "data": SHARED, "omni": shared("../projects/omni")}.items():
        (folder / link).symlink_to(target)
    command = [sys.executable, str(HERE / "check_project.py"), f"{name}.yaml", f"src/{SCRIPTS[name]}"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    assert subprocess.run(command, cwd=folder, env=environment).returncode == 0
