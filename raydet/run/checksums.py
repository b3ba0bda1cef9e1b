"""Checksums of what a resume does not refuse to see changed, but warns about."""

import hashlib
import sys
from contextlib import suppress

from raydet.job.schema import Job
from raydet.store.weights import weights_file
from raydet.utils import paths
from raydet.utils.errors import InputError, some

_NOT_THE_USERS = ("raydet", "detectron2", "fvcore", "timm", "torch", "torchvision", "__main__", "__mp_main__")


def checksums(job: Job) -> dict[str, str]:
    """By a description of each thing, which stays the same when it moves."""
    files = {f"the code in {name}": file for name, file in _project_modules(job).items()}
    with suppress(InputError):
        source = str(job.model.weights)
        if not paths.is_remote(source):
            files["the starting weights"] = weights_file(source) if paths.is_folder(source) else source
    return {name: _digest(paths.read_bytes(file)) for name, file in files.items() if paths.is_file(file)}


def describe_changes(before: dict[str, str], now: dict[str, str]) -> str | None:
    """A warning, if anything that both know differs."""
    if changed := [name for name in before if now.get(name, before[name]) != before[name]]:
        return f"These have changed since the run last started, and it resumes with them: {some(changed, 8)}."
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _project_modules(job: Job) -> dict[str, str]:
    """The imported modules that lie in the job's `python_path`, or belong to a package that the job names."""
    named = {module.partition(".")[0] for module in job.user_modules}
    folders = tuple(f"{folder}/" for folder in job.python_path)
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {
        name: file
        for name, file in files.items()
        if isinstance(file, str) and name.partition(".")[0] not in _NOT_THE_USERS
        if name.partition(".")[0] in named or (file.startswith(folders) and not file.startswith(sys.prefix))
    }
