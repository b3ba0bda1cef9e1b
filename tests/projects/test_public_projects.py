"""Twelve public detectron2 projects, from their own sources. `make test-projects` runs this; CI does not."""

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
WITH_OWN_CODE = {
    "fsdet": "few-shot-object-detection/tools/train_net.py",  # its trainer is a copy of DefaultTrainer
    "cutler": "CutLER/cutler/train_net.py",  # a step of its own
    "ubteacher": "unbiased-teacher/train_net.py",  # a loop and a loader of its own, and a teacher with a student
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_project_equals_its_script_and_trains_scores_and_resumes_on_two_workers(name, tmp_path):
    assert check("check_project.py", name, SCRIPTS[name], tmp_path) == 0


@pytest.mark.parametrize("name", WITH_OWN_CODE)
def test_a_projects_own_code_takes_the_steps_of_its_script_and_resumes_after_a_kill(name, tmp_path):
    assert check("check_own_code.py", name, WITH_OWN_CODE[name], tmp_path) == 0


def check(program, name, script, tmp_path):
    """The program's exit status."""
    if not (sources := os.environ.get("RAYDET_PROJECTS")):
        pytest.skip("the projects' sources are fetched by `make test-projects`")
    folder = shutil.copytree(HERE / "jobs", tmp_path / "jobs")
    for link, target in {"src": sources, "data": SHARED, "omni": shared("../projects/omni")}.items():
        (folder / link).symlink_to(target)
    command = [sys.executable, str(HERE / program), f"{name}.yaml", f"src/{script}"]
    path = [ROOT, Path(sources, "detectron2")] if name == "cutler" else [ROOT]  # it needs detectron2's git main
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return subprocess.run(command, cwd=folder, env=environment).returncode
