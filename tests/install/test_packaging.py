"""The wheels that raydet makes, and detectron2 without its compiled part. check.sh does the real installs."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

import raydet
from raydet import InputError, RaydetError
from raydet.install import setup
from raydet.install.installed import code_checksums
from raydet.install.runtime_env import write_runtime_env
from raydet.utils import private
from tests.support.jobs import differing, tiny_job_file


def test_setup_leaves_a_detectron2_alone_and_refuses_a_package_that_was_changed(monkeypatch):
    said = []
    setup.set_up(said.append, "absent.conda")
    assert "left as it is" in said[0]
    monkeypatch.setattr(setup, "has_detectron2", lambda: False)
    Path("changed.conda").write_bytes(b"something else")
    with pytest.raises(InputError, match="expected checksum, so nothing is installed"):
        setup.set_up(print, "changed.conda")


def test_the_runtime_envs_wheels_install_and_train_the_same_weights_with_no_compiled_part(shapes, tmp_path):
    settings = yaml.safe_load(Path(write_runtime_env(str(tmp_path), ["albumentations"])).read_text())
    packages = settings["pip"]["packages"]
    wheels = [name.replace("${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}", ".") for name in packages[:2]]
    assert packages[-1] == "albumentations" and not [name for name in packages if name.startswith("ray=")]
    assert not [name for name in zipfile.ZipFile(wheels[1]).namelist() if name.endswith(".so")]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*install, "--target", "site", *wheels], check=True)

    job = str(tiny_job_file(shapes, tmp_path))
    overrides = ["model.config=raydet/mask_rcnn_r18", "training.steps=2", "python_path=[]"]
    program = f"""
import sys
import raydet
from raydet.install.installed import code_checksums
raydet.train(raydet.load_job({job!r}, {overrides!r} + ["name=uncompiled"]))
rotated = {{"model.config": "raydet/rotated_r18", "training.steps": 2, "python_path": [], "name": "rotated"}}
raydet.export(raydet.train(raydet.load_job({job!r}, rotated)).folder)
from detectron2 import _C, model_zoo
assert _C.__file__.startswith({str(tmp_path)!r}) and raydet.__file__.startswith({str(tmp_path)!r})
assert code_checksums() == {code_checksums()!r}
assert model_zoo.get_config("COCO-Detection/retinanet_R_50_FPN_1x.yaml") and "pkg_resources" not in sys.modules
deformable = {{"config": "Misc/mask_rcnn_R_50_FPN_1x_dconv_c3-c5.yaml", "weights": "none"}}
raydet.train(raydet.load_job({job!r}, {{"model": deformable, "name": "deformable"}}))
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "has deformable convolutions. This detectron2 has no compiled part" in ended.stderr.splitlines()[-4]
    assert differing(raydet.train(raydet.load_job(job, overrides)).folder, "runs/uncompiled") == []


def test_a_command_names_setup_where_there_is_no_detectron2():
    program = "import sys; sys.modules['detectron2'] = None; from raydet.cli import main; main(['check', 'job.yaml'])"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("\n"), "Run `raydet setup`" in ended.stderr) == (2, 1, True)


def test_a_private_name_that_has_gone_is_said_plainly(monkeypatch):
    monkeypatch.delattr("torch.cpu._is_avx512_bf16_supported")
    with pytest.raises(RaydetError, match="This version of torch lacks a name that raydet uses"):
        private.cpu_has_bf16()
