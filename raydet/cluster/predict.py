"""`raydet predict --workers`: Ray Data runs a pool of model actors over parts of the inputs."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import numpy as np
import torch

from raydet.cluster import connect
from raydet.cluster.capacity import Capacity, place
from raydet.data import metadata
from raydet.inference.predict import GROUP, Outcome, Settings, detect
from raydet.inference.predictor import Predictor
from raydet.inference.sources import OpenedModel
from raydet.job import jobfile, targets
from raydet.job.schema import Job
from raydet.store.lock import exclusive
from raydet.store.predictions import PredictionParts, encode_part
from raydet.store.weights import deserialise
from raydet.utils.errors import InputError

PART = 16 * GROUP  # files; a whole number of groups, so that batches are those of a single process


class PartPredictor:
    """An actor of the pool. Ray restarts one that dies, and gives it its parts again."""

    def __init__(self, job: Job, opened: Any, settings: Settings) -> None:
        import ray

        targets.import_project(job)
        torch.set_num_threads(max(int(job.scaling.cpus_per_worker), 1))
        device = torch.device("cuda" if job.scaling.gpus_per_worker else "cpu")
        model: OpenedModel = pickle.loads(ray.get(opened))
        metadata.register(model.recipe.data_metadata)
        self._predictor, self._settings = Predictor(model, device), settings

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, Any]:
        (number,), (files,), outcome = batch["part"].tolist(), batch["files"], Outcome()
        rows = detect(self._predictor, enumerate(pickle.loads(files), number * PART), self._settings, outcome)
        are_numbers = all(isinstance(own, int) for own in self._predictor.class_ids)
        content = encode_part(rows, are_numbers, outcome.unreadable)
        return {"part": batch["part"], "parquet": np.array([content], object)}


def write_parquet(
    opened: OpenedModel, files: list[str], settings: Settings, workers: int, advance: Callable[[int], None]
) -> Outcome:
    """Predicts the parts that are not there yet, and those that had an unreadable file, which may be mended now."""
    store, parts = PredictionParts(settings.out), [files[start : start + PART] for start in range(0, len(files), PART)]
    with exclusive(store.folder) as check:
        store.begin(
            {
                "inputs": hashlib.sha256(b"\0".join(map(os.fsencode, files))).hexdigest(),
                "weights": _checksum(opened.weights),
                "thresholds": settings.threshold,
                "part sizes": PART,
            }
        )
        waiting = [number for number in range(len(parts)) if (found := store.summary(number)) is None or found[1]]
        advance(len(files) - sum(len(parts[number]) for number in waiting))
        if waiting:
            with connect.connected():
                for row in _predicted(opened, {number: parts[number] for number in waiting}, settings, workers):
                    check()
                    store.write(row["part"], row["parquet"])
                    advance(len(parts[row["part"]]))
    summaries = list(filter(None, map(store.summary, range(len(parts)))))
    return Outcome(sum(count for count, _ in summaries), [text for _, texts in summaries for text in texts])


def _checksum(weights: bytes) -> str:
    """Of the values, since the same weights do not always serialise to the same bytes."""
    digest = hashlib.sha256()
    for tensor in deserialise(weights).values():
        digest.update(tensor.double().contiguous().numpy().tobytes())
    return digest.hexdigest()


def _predicted(opened: OpenedModel, parts: dict[int, list[str]], settings: Settings, workers: int) -> Iterator[Any]:
    import ray.data

    wanted = {"scaling": {"workers": workers}, "training.batch_size": None}
    try:
        job = place(jobfile.override(opened.recipe.job, wanted), Capacity.of_the_cluster())
    except InputError as error:
        raise InputError(str(error).replace("scaling.workers", "--workers").partition(" To wait")[0]) from None
    ray.data.DataContext.get_current().enable_progress_bars = False
    items = [{"part": number, "files": pickle.dumps(files)} for number, files in parts.items()]
    predicted = ray.data.from_items(items, override_num_blocks=len(items)).map_batches(
        PartPredictor,
        fn_constructor_args=(job, ray.put(cloudpickle.dumps(opened)), settings),
        compute=ray.data.ActorPoolStrategy(size=min(workers, len(items)), max_tasks_in_flight_per_actor=2),
        batch_size=1,
        num_cpus=float(job.scaling.cpus_per_worker),
        num_gpus=float(job.scaling.gpus_per_worker),
    )
    for batch in predicted.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from batch.to_pylist()  # type: ignore[union-attr]
