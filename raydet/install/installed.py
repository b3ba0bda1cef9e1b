"""The files of the raydet and the detectron2 that this process would import."""

import hashlib
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

PACKAGES = ("raydet", "detectron2")


def folder_of(package: str) -> Path | None:
    """None if it is not installed. The package is not imported."""
    spec = find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def files_of(package: str, pattern: str = "*") -> Iterator[tuple[str, bytes]]:
    """Each with its path in site-packages. A checkout of detectron2 has its zoo's configs behind a link."""
    folder = folder_of(package)
    assert folder
    linked = [link for link in folder.rglob("*") if link.is_symlink() and link.is_dir()]
    for file in sorted({file for root in (folder, *linked) for file in root.rglob(pattern)}):
        if file.is_file() and "__pycache__" not in file.parts:
            yield file.relative_to(folder.parent).as_posix(), file.read_bytes()


@cache
def code_checksums() -> dict[str, str | None]:
    """Of each package's Python code, or None where it is missing. Whether detectron2 is compiled does not count."""
    checksums: dict[str, str | None] = dict.fromkeys(PACKAGES)
    for package in filter(folder_of, PACKAGES):
        digest = hashlib.sha256()
        for name, content in files_of(package, "*.py"):
            if name != "detectron2/_C.py":
                digest.update(name.encode() + content)
        checksums[package] = digest.hexdigest()[:12]
    return checksums
