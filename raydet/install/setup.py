"""`raydet setup`: detectron2's Python files, from conda-forge's package, as a distribution that pip can remove."""

import hashlib
import importlib
import io
import tarfile
import urllib.request
import zipfile
from collections.abc import Callable, Mapping
from importlib import resources
from importlib.util import find_spec

from raydet.install.wheels import Wheel
from raydet.utils import paths
from raydet.utils.errors import InputError, one_line

# Its Python files are the same for every platform and version of Python.
PACKAGE = "https://conda.anaconda.org/conda-forge/linux-64/detectron2-0.6-cpu_py312hb2e3543_17.conda"
_SHA256 = "dd36f23f76022c9167b60bd8660d040a84f27f6782fdfb24359fad468b661583"
_VERSION = "0.6"
_METADATA = (
    f"Metadata-Version: 2.1\nName: detectron2\nVersion: {_VERSION}\nSummary: Its Python part, from raydet setup\n"
)
_TIMEOUT_SECONDS = 60


def has_detectron2() -> bool:
    """A folder that only has that name, such as a checkout in the working directory, does not count."""
    spec = find_spec("detectron2")
    return spec is not None and spec.origin is not None


def set_up(say: Callable[[str], None], package: str | None = None) -> None:
    """Installs detectron2, unless there is one. `package` is a copy of `PACKAGE`, for a machine without a network."""
    if has_detectron2():
        say("This environment has detectron2 already, and it is left as it is.")
        return
    say(f"Installing detectron2 {_VERSION}, without its compiled part, from {package or PACKAGE}")
    content = paths.read_input(package) if package else _download()
    if hashlib.sha256(content).hexdigest() != _SHA256:
        raise InputError(f"{package or PACKAGE} does not have the expected checksum, so nothing is installed.")
    files = _unpack(content)
    licence = files[f"detectron2-{_VERSION}.dist-info/licenses/LICENSE"]
    try:
        detectron2_wheel(files, {"LICENSE": licence}).install()
    except OSError as error:
        raise InputError(f"detectron2 cannot be installed here ({error}). Use a virtual environment.") from None
    importlib.invalidate_caches()
    say("Done. `pip uninstall detectron2` removes it.")


def detectron2_wheel(files: Mapping[str, bytes], about: Mapping[str, bytes]) -> Wheel:
    """Of those files that are detectron2's, by their path in site-packages. A stand-in replaces the compiled part."""
    kept = {name: content for name, content in files.items() if name.startswith("detectron2/")}
    kept = {name: content for name, content in kept.items() if not name.endswith((".so", ".pyd", ".pyc"))}
    kept["detectron2/_C.py"] = resources.files("raydet.install").joinpath("uncompiled.py").read_bytes()
    return Wheel("detectron2", _VERSION, kept, {**about, "METADATA": _METADATA.encode()})


def _download() -> bytes:
    try:
        with urllib.request.urlopen(PACKAGE, timeout=_TIMEOUT_SECONDS) as response:
            return bytes(response.read())
    except OSError as error:
        raise InputError(
            f"{PACKAGE} cannot be downloaded ({one_line(error)}). "
            "Fetch it on another machine, and run `raydet setup --from FILE`."
        ) from None


def _unpack(package: bytes) -> dict[str, bytes]:
    """By their path in site-packages. A conda package is a zip that holds a tar, compressed with Zstandard."""
    import pyarrow as pa

    with zipfile.ZipFile(io.BytesIO(package)) as outer:
        (name,) = (name for name in outer.namelist() if name.startswith("pkg-"))
        unpacked = pa.CompressedInputStream(pa.BufferReader(outer.read(name)), "zstd").read()
    files = {}
    with tarfile.open(fileobj=io.BytesIO(unpacked)) as archive:
        for member in archive:
            if "/site-packages/" in member.name and (file := archive.extractfile(member)):
                files[member.name.partition("/site-packages/")[2]] = file.read()
    return files
