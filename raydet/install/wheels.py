"""Packs Python files as a wheel, and installs one into this environment."""

import io
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from installer import install, sources
from installer.destinations import SchemeDictionaryDestination
from wheel.wheelfile import WheelFile

_WHEEL = b"Wheel-Version: 1.0\nGenerator: raydet\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


class _TimelessWheelFile(WheelFile):
    """Gives each file, and the RECORD too, one fixed date."""

    def writestr(self, name: str, content: bytes) -> None:  # type: ignore[override]
        super().writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


@dataclass(frozen=True)
class Wheel:
    """A distribution with no compiled part."""

    name: str
    version: str
    files: Mapping[str, bytes]  # by their path in site-packages
    about: Mapping[str, bytes]  # the files of its .dist-info folder, less WHEEL and RECORD

    @property
    def file_name(self) -> str:
        return f"{self.name}-{self.version}-py3-none-any.whl"

    def content(self) -> bytes:
        """The same files always give the same bytes."""
        with tempfile.TemporaryDirectory() as folder:
            with _TimelessWheelFile(Path(folder, self.file_name), "w") as archive:
                about = {f"{archive.dist_info_path}/{name}": text for name, text in self.about.items()}
                for name, content in sorted({**self.files, **about}.items()):
                    archive.writestr(name, content)
                archive.writestr(f"{archive.dist_info_path}/WHEEL", _WHEEL)
            return Path(folder, self.file_name).read_bytes()

    def install(self) -> None:
        """As pip would, but also in an environment that has no pip, such as uv's."""
        destination = SchemeDictionaryDestination(
            sysconfig.get_paths(), sys.executable, "posix", bytecode_optimization_levels=(0,)
        )
        with zipfile.ZipFile(io.BytesIO(self.content())) as archive:
            archive.filename = self.file_name
            install(sources.WheelFile(archive), destination, {"INSTALLER": b"raydet\n"})
