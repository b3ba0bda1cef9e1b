"""Checksums of what a resume does not refuse to see changed, but warns about. Only what is cheap is looked at."""

import hashlib
import os
import sys
from contextlib import suppress

import numpy as np

from raydet.data.records import Records
from raydet.job.schema import Job
from raydet.store.weights import weights_file
from raydet.utils import paths
from raydet.utils.errors import InputError, some

_IMAGES, _REMOTE_IMAGES, _SIZES = 256, 16, 20_000


def checksums(job: Job, train: Records) -> dict[str, str]:
    """By a description of each thing, which stays the same when it moves."""
    files = {f"the code in {name}": file for name, file in _project_modules(job).items()}
    with suppress(InputError):
        source = str(job.model.weights)
        if not paths.is_remote(source):
            files["the starting weights"] = weights_file(source) if paths.is_folder(source) else source
    is_remote = paths.is_remote(train.file(0))
    for index in _spread(train, _REMOTE_IMAGES if is_remote else _IMAGES):
        files[f"training image {index}, {paths.name(train.file(index))}"] = train.file(index)
    found = {name: _digest(paths.read_bytes(file)) for name, file in files.items() if paths.is_file(file)}
    if not is_remote and len(train) > _IMAGES:
        sizes = [os.path.getsize(file) for file in map(train.file, _spread(train, _SIZES)) if os.path.exists(file)]
        found["the sizes of the training images' files"] = _digest(repr(sizes).encode())
    return found


def describe_changes(before: dict[str, str], now: dict[str, str]) -> str | None:
    """A warning, if anything that both know differs."""
    if changed := [name for name in before if now.get(name, before[name]) != before[name]]:
        return (
            f"These have changed since the run last started, and it goes on with them as they are: {some(changed, 8)}."
        )
    return None


def _spread(records: Records, most: int) -> list[int]:
    return list(np.linspace(0, len(records) - 1, min(most, len(records))).round().astype(int).tolist())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _project_modules(job: Job) -> dict[str, str]:
    """The imported modules that lie in the job's `python_path`, or belong to a package that the job names."""
    targets = [*job.model.setups, job.model.trainer, job.data.mapper, job.data.train_mapper, *job.hooks]
    named = {
        name.partition(":")[0].partition(".")[0] for name in [*job.imports, *(own.target for own in targets if own)]
    }
    folders = tuple(f"{folder}/" for folder in job.python_path)
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {
        name: file
        for name, file in files.items()
        if isinstance(file, str) and name.partition(".")[0] not in ("raydet", "detectron2", "__main__", "__mp_main__")
        if name.partition(".")[0] in named or (file.startswith(folders) and not file.startswith(sys.prefix))
    }
