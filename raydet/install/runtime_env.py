"""`raydet runtime-env`: what `ray job submit` needs to run this very raydet on a cluster that has only Ray."""

import hashlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from raydet.install.installed import files_of
from raydet.install.setup import detectron2_wheel, has_detectron2
from raydet.install.wheels import Wheel
from raydet.store.outputs import Outputs
from raydet.utils import paths, yamlio
from raydet.utils.errors import missing_detectron2

FILE = "runtime-env.yaml"
_WHEELS = "raydet-wheels"
_UPLOADED = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"  # Ray puts the working directory of each node here
# A leading / keeps a pattern to the top folder, so that a package such as data/datasets/ is still uploaded.
_EXCLUDES = [".git", ".env", ".venv", "venv", "/runs", "/datasets", "/data", "/predictions", "/wandb", "*.pth"]
_INSTALL_SECONDS = 3600  # torch for GPUs is several gigabytes


def write_runtime_env(folder: str, also: Sequence[str] = (), find_links: str | None = None) -> str:
    """Writes `FILE` and the wheels that it names into the project's folder, and returns its path.

    `also` are further requirements. With `find_links`, the nodes take all from that folder, and use no index.
    """
    if not has_detectron2():
        raise missing_detectron2()
    wheels = {wheel.file_name: wheel.content() for wheel in (_raydet_wheel(), _detectron2_wheel())}
    # Ray installs again only when the list changes, so the wheels' content is in their folder's name.
    place = f"{_WHEELS}/{hashlib.sha256(b''.join(wheels.values())).hexdigest()[:12]}"
    pip = {"packages": [*(f"{_UPLOADED}/{place}/{name}" for name in wheels), *_pinned_requirements(), *also]}
    if find_links:
        pip["pip_install_options"] = ["--disable-pip-version-check", "--no-index", "--find-links", find_links]
    settings = {"working_dir": ".", "excludes": _EXCLUDES, "pip": pip, "env_vars": {"PYTHONUNBUFFERED": "1"}}
    text = yamlio.dump(settings | {"config": {"setup_timeout_seconds": _INSTALL_SECONDS}})
    header = f"# Written by `raydet runtime-env`, for a cluster like the image {stock_image()}.\n"
    files = {f"{place}/{name}": content for name, content in wheels.items()} | {FILE: (header + text).encode()}
    outputs = Outputs(folder, "runtime-env")
    outputs.require_free(files)
    outputs.remove_earlier()
    with outputs.writing(files):
        for name, content in files.items():
            paths.write_bytes(outputs.path(name), content)
    return outputs.path(FILE)


def stock_image() -> str:
    """Ray's own image with the Ray and the Python of this environment."""
    return f"rayproject/ray:{metadata.version('ray')}-py{sys.version_info.major}{sys.version_info.minor}"


def _raydet_wheel() -> Wheel:
    installed = metadata.distribution("raydet")
    about = {"METADATA": installed.read_text("METADATA") or installed.read_text("PKG-INFO") or ""}
    about["entry_points.txt"] = installed.read_text("entry_points.txt") or ""
    encoded = {name: text.encode() for name, text in about.items()}
    return Wheel("raydet", installed.version, dict(files_of("raydet")), encoded)


def _detectron2_wheel() -> Wheel:
    """A compiled part would fit only this machine's own build of torch."""
    return detectron2_wheel(dict(files_of("detectron2")), {})


def _pinned_requirements() -> list[str]:
    """raydet's own dependencies at the versions that are here. Ray stays the cluster's."""
    pins = []
    for requirement in map(Requirement, metadata.requires("raydet") or ()):
        if not requirement.marker and requirement.name != "ray":
            with suppress(metadata.PackageNotFoundError):  # such as conda's OpenCV, which has another name
                pins.append(f"{requirement.name}=={Version(metadata.version(requirement.name)).public}")
    return pins
