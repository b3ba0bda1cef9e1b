"""What `raydet runtime-env` has Ray upload, and the nodes install."""

from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

import pytest
import yaml

from raydet.install import requirements
from raydet.install.runtime_env import write_runtime_env
from raydet.install.wheels import Wheel


def touch(*names):
    for name in names:
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text("x")


def settings_of_the_project(**options):
    Path("project").mkdir(exist_ok=True)
    return yaml.safe_load(Path(write_runtime_env(str(Path("project").absolute()), **options)).read_text())


def uploaded(settings):
    from ray._private.runtime_env.packaging import create_package

    create_package("project", Path("upload.zip"), include_gitignore=True, excludes=settings["excludes"])
    names = ZipFile("upload.zip").namelist()
    return {name for name in names if not name.endswith("/") and not name.startswith(("raydet-wheels", ".", "runtime"))}


@pytest.mark.parametrize("name", ["env", "tools/my env [3.12]", "#1", "!x"])
@pytest.mark.parametrize("mark", ["pyvenv.cfg", "conda-meta/history"])
def test_no_environment_is_uploaded_whatever_its_name(name, mark):
    code = ["job.yaml", "mine/env/settings.py", "tools/draw.py"]
    touch(*code, f"{name}/{mark}", f"{name}/bin/python")
    settings = settings_of_the_project()
    touch("later/lib/python3.12/site-packages/torch/lib/libtorch_cuda.so")
    assert uploaded(settings) == set(code)


def test_a_linked_environment_and_one_in_the_projects_own_folder_stay_behind():
    touch("job.yaml", "../elsewhere/pyvenv.cfg", "../elsewhere/bin/python")
    touch("../more/env/pyvenv.cfg", "../more/env/bin/python")
    Path("project/linked").symlink_to("../elsewhere")
    Path("project/above_one").symlink_to("../more")
    assert uploaded(settings_of_the_project()) == {"job.yaml"}
    touch("pyvenv.cfg", "bin/python")
    assert uploaded(settings_of_the_project()) == {"job.yaml"}


@pytest.fixture
def installed(monkeypatch):
    """Versions by package, in place of this environment's. None for a package that is missing."""
    versions, version = {}, metadata.version

    def pretended(package):
        if versions.get(package, "") is None:
            raise metadata.PackageNotFoundError(package)
        return versions.get(package) or version(package)

    monkeypatch.setattr(metadata, "version", pretended)
    return versions


def test_the_extras_that_are_installed_reach_the_nodes(installed):
    installed |= {"av": "15.1.0", "onnx": "1.18.0", "onnxruntime": None, "transformers": None}
    pins = requirements.pinned()
    assert {"av==15.1.0", "ray[serve]"} <= set(pins)
    assert [pin for pin in pins if pin.startswith(("onnx", "transformers", "pytest", "ray="))] == []


@pytest.mark.parametrize(
    ("here", "there", "index"),
    [
        ("2.10.0+cu126", "2.10.0+cu126", "https://download.pytorch.org/whl/cu126"),
        ("2.10.0+rocm7.1", "2.10.0+rocm7.1", "https://download.pytorch.org/whl/rocm7.1"),
        ("2.10.0+cpu", "2.10.0", "--no index--"),
        ("2.10.0", "2.10.0", "--no index--"),
    ],
)
def test_the_nodes_get_the_same_gpu_build_of_torch(installed, here, there, index):
    installed["torch"] = here
    pip = settings_of_the_project()["pip"]
    assert f"torch=={there}" in pip["packages"]
    assert pip.get("pip_install_options", ["--no index--"])[-1] == index


def test_a_wheel_has_the_same_bytes_whenever_it_is_packed(monkeypatch):
    wheel = Wheel("mine", "1.0", {"mine/__init__.py": b""}, {"METADATA": b"Name: mine"})
    first = wheel.content()
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1000000000")
    assert wheel.content() == first
