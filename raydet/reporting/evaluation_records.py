"""scores.json, the record of one `raydet eval`, and which of a run's records has its test score.

A run's test score is of its own weights, on its own test sets, with its own settings. A record names the weights and
the settings by checksums, so it stops counting when training or a resume changes either.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from raydet.job import jobfile, keys, roles
from raydet.job.schema import Job, flatten
from raydet.store import documents
from raydet.store.weights import read_weights, weights_file
from raydet.utils import paths, yamlio
from raydet.utils.errors import InputError

FORMAT_VERSION = 2  # 2 added `counts`, `unscored_classes`, `weights` and `own_settings`
NAME = "scores.json"


def origin(folder: str, state: Mapping[str, Any], overrides: jobfile.Overrides) -> dict[str, Any]:
    """For the record of scoring the weights `state` of the run in `folder`.

    Its `own_settings` is None if the `overrides` could change a score.
    """
    job = jobfile.override(jobfile.load_job(paths.join(folder, "job.yaml")), {"training.batch_size": None})
    is_own = _scoring_values(job) == _scoring_values(jobfile.override(job, overrides))
    return {"weights": _weights_checksum(state), "own_settings": _settings_checksum(folder) if is_own else None}


def own_test_record(folder: str, which: str | None = None) -> dict[str, Any] | None:
    """The newest that has the test score of the run's `best` or `final` weights."""
    records = [record for record in _newest_first(folder) if record.get("own_settings")]
    if not records:
        return None
    try:
        weights = _weights_checksum(read_weights(weights_file(folder, which))[0])
        settings = _settings_checksum(folder)
    except InputError:  # the weights or the job are gone, so no record is known to be theirs
        return None
    own = (record for record in records if record["weights"] == weights and record["own_settings"] == settings)
    return next(own, None)


def _newest_first(folder: str) -> Iterator[dict[str, Any]]:
    """The records of test sets. Their folders are named by the time."""
    for name in reversed(paths.listing(paths.join(folder, "evaluations"))):
        with suppress(documents.Damaged):
            record = documents.read(paths.join(folder, "evaluations", name, NAME), FORMAT_VERSION)
            if record and record.get("split") == "test":
                yield record


def _scoring_values(job: Job) -> dict[str, Any]:
    """Less the keys that say where it runs and where it is logged."""

    def can_change_a_score(key: str) -> bool:
        return any(role != roles.HARDWARE and role.effect != roles.Effect.NOTHING for role in keys.roles_of(key))

    return {key: value for key, value in flatten(job.as_dict()).items() if can_change_a_score(key)}


def _settings_checksum(folder: str) -> str:
    """Of what a resume may change about a test score. It is of the file as written, so the folder may move."""
    file = paths.join(folder, "job.yaml")
    job = yamlio.parse(paths.read_text(file), file)
    evaluation = {key: value for key, value in job.get("evaluation", {}).items() if key not in ("schedule", "best")}
    parts = [job.get("data"), job["model"].get("overrides"), evaluation]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _weights_checksum(state: Mapping[str, Any]) -> str:
    """Of the tensors, since the best and the final weights may be the same ones in two different files."""
    import torch

    digest = hashlib.sha256()
    for name in sorted(state):
        if isinstance(tensor := state[name], torch.Tensor):
            digest.update(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
