"""`raydet runtime-env`: what `ray job submit` needs to run this very raydet on a cluster that has only Ray."""

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from raydet.install import requirements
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
_NOT_CODE = ["/runs", "/datasets", "/data", "/predictions", "/wandb"]
# The last is for the bulk of an environment that is made after the file was written.
_EXCLUDES = [".git", ".env", ".venv", *_NOT_CODE, "*.pth", "**/lib*/python*/site-packages"]
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_PARTS_OF_AN_ENVIRONMENT = ("bin", "include", "lib", "lib64", "share", *_MARKS_OF_AN_ENVIRONMENT)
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
    pip = {"packages": [*(f"{_UPLOADED}/{place}/{name}" for name in wheels), *requirements.pinned(), *also]}
    if find_links:
        pip["pip_install_options"] = ["--disable-pip-version-check", "--no-index", "--find-links", find_links]
    elif index := requirements.index_of_torch():
        pip["pip_install_options"] = ["--disable-pip-version-check", "--no-cache-dir", "--extra-index-url", index]
    excludes = [*_EXCLUDES, *map(_as_pattern, _environments_in(folder))]
    settings = {"working_dir": ".", "excludes": excludes, "pip": pip, "env_vars": {"PYTHONUNBUFFERED": "1"}}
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


def _environments_in(folder: str) -> list[str]:
    """Python's and conda's, by their paths within the folder. Ray follows links, so those count too."""
    found = list(_PARTS_OF_AN_ENVIRONMENT) if _is_an_environment(folder) else []
    for place, names, _ in os.walk(folder, followlinks=True):
        if Path(os.path.realpath(os.path.dirname(place))).is_relative_to(os.path.realpath(place)):  # a link back up
            names.clear()
        inside = {name: os.path.relpath(os.path.join(place, name), folder) for name in sorted(names)}
        environments = [name for name in inside if _is_an_environment(os.path.join(place, name))]
        found += [inside[name] for name in environments]
        names[:] = [
            name for name in inside if name not in (*environments, ".git") and f"/{inside[name]}" not in _NOT_CODE
        ]
    return found


def _is_an_environment(folder: str) -> bool:
    return any(os.path.exists(Path(folder, mark)) for mark in _MARKS_OF_AN_ENVIRONMENT)


def _as_pattern(path: str) -> str:
    """For that path alone, whatever its name means to `.gitignore`."""
    return "/" + re.sub(r"([\\*?\[\] ])", r"\\\1", path)


def _raydet_wheel() -> Wheel:
    """Its version names its content. With the plain version, pip would keep any raydet that a node has already."""
    installed = metadata.distribution("raydet")
    files = dict(files_of("raydet"))
    version = f"{Version(installed.version).public}+g{hashlib.sha256(b''.join(files.values())).hexdigest()[:8]}"
    described = installed.read_text("METADATA") or installed.read_text("PKG-INFO") or ""
    about = {"METADATA": re.sub(r"(?m)^Version: .*", f"Version: {version}", described, count=1)}
    about["entry_points.txt"] = installed.read_text("entry_points.txt") or ""
    return Wheel("raydet", version, files, {name: text.encode() for name, text in about.items()})


def _detectron2_wheel() -> Wheel:
    """A compiled part would fit only this machine's own build of torch."""
    return detectron2_wheel(dict(files_of("detectron2")), {})
