"""Packs Python files as a wheel, and installs one into this environment."""

import base64
import hashlib
import io
import sys
import sysconfig
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass

from installer import install
from installer.destinations import SchemeDictionaryDestination
from installer.sources import WheelFile

_WHEEL = b"Wheel-Version: 1.0\nGenerator: raydet\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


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
        folder = f"{self.name}-{self.version}.dist-info"
        files = {**self.files, **{f"{folder}/{name}": text for name, text in {**self.about, "WHEEL": _WHEEL}.items()}}
        record = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in sorted(files.items())]
        files[f"{folder}/RECORD"] = "".join([*record, f"{folder}/RECORD,,\n"]).encode()
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in sorted(files.items()):
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()

    def install(self) -> None:
        """As pip would, but also in an environment that has no pip, such as uv's."""
        destination = SchemeDictionaryDestination(
            sysconfig.get_paths(), sys.executable, "posix", bytecode_optimization_levels=(0,)
        )
        with zipfile.ZipFile(io.BytesIO(self.content())) as archive:
            archive.filename = self.file_name
            install(WheelFile(archive), destination, {"INSTALLER": b"raydet\n"})


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
