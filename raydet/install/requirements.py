"""What a cluster's nodes must install to have this environment's raydet, with its extras and its build of torch."""

import re
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

_GPU_BUILD = re.compile(r"cu\d+|rocm[\d.]+|xpu")  # as in 2.10.0+cu126. Each has an index of that name.
_TORCH_INDEXES = "https://download.pytorch.org/whl"


def pinned() -> list[str]:
    """raydet's dependencies, and those of each extra that is installed, at the versions that are here."""
    extras = [extra for extra in metadata.metadata("raydet").get_all("Provides-Extra", []) if extra != "dev"]
    wanted = _requirements("raydet", "")
    for extra in extras:
        own = [requirement for requirement in _requirements("raydet", extra) if requirement.marker]
        if all(map(_is_installed, own)):
            wanted += own
    # One that is missing is here under another name, as conda's OpenCV is. The wheel of raydet still asks for it.
    return list(dict.fromkeys(_pin(requirement) for requirement in wanted if _version_of(requirement.name)))


def index_of_torch() -> str | None:
    """Where this build of torch comes from, unless PyPI's will do."""
    version = _version_of("torch")
    if version is None or not _GPU_BUILD.fullmatch(version.local or ""):
        return None
    return f"{_TORCH_INDEXES}/nightly/{version.local}" if version.is_devrelease else f"{_TORCH_INDEXES}/{version.local}"


def _pin(requirement: Requirement) -> str:
    """A laptop's CPU build would leave the nodes' GPUs idle, so it becomes PyPI's, which also runs without one."""
    if requirement.name == "ray":
        return f"ray[{','.join(sorted(requirement.extras))}]"  # its version is the cluster's
    version = _version_of(requirement.name)
    assert version
    return f"{requirement.name}=={version if _GPU_BUILD.fullmatch(version.local or '') else version.public}"


def _requirements(package: str, extra: str) -> list[Requirement]:
    """Those that hold on this machine, with that extra or with none."""
    listed = map(Requirement, metadata.requires(package) or ())
    return [item for item in listed if not item.marker or item.marker.evaluate({"extra": extra})]


def _is_installed(requirement: Requirement) -> bool:
    if not _version_of(requirement.name):
        return False
    return all(
        _version_of(item.name) for extra in requirement.extras for item in _requirements(requirement.name, extra)
    )


def _version_of(package: str) -> Version | None:
    try:
        return Version(metadata.version(package))
    except metadata.PackageNotFoundError:
        return None
