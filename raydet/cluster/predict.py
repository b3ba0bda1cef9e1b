"""Prediction in parts that outlast a kill. Ray Data runs a pool of model actors over them."""

import hashlib
import json
import math
import os
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, Literal

import cloudpickle
import numpy as np
import torch

from raydet.cluster import connect
from raydet.cluster.capacity import Capacity, place, worker_range
from raydet.data import metadata
from raydet.inference.inputs import Input
from raydet.inference.predict import GROUP, Outcome, Settings, detect
from raydet.inference.predictor import Predictor
from raydet.inference.sources import OpenedModel
from raydet.job import jobfile, roles, targets
from raydet.job.schema import Job
from raydet.model.speed.gpu import default_device
from raydet.run.describe import describe_model
from raydet.store import documents
from raydet.store.predictions import PredictionParts, encode_part
from raydet.store.weights import deserialise
from raydet.utils import paths
from raydet.utils.errors import InputError
from raydet.utils.secrets import redact_all

Workers = int | Literal["auto"]  # with 0, this process predicts
PART = 16 * GROUP  # files; a whole number of groups, so that batches are those of a single process


class PartPredictor:
    """An actor of the pool. Ray restarts one that dies, and gives it its parts again."""

    def __init__(self, job: Job, opened: Any, settings: Settings) -> None:
        import ray

        targets.import_project(job)
        torch.set_num_threads(max(int(job.scaling.cpus_per_worker), 1))
        device = torch.device("cuda" if job.scaling.gpus_per_worker else "cpu")
        model: OpenedModel = pickle.loads(ray.get(opened))
        metadata.register(model.builder.data_metadata)
        self._predictor, self._settings = Predictor(model, device), settings

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, Any]:
        (number,) = batch["part"].tolist()
        (files,) = batch["files"]
        content = _part(self._predictor, number, pickle.loads(files), self._settings, str(batch["stamp"][0]))
        return {"part": batch["part"], "parquet": np.array([content], object)}


def _part(predictor: Predictor, number: int, files: list[Input], settings: Settings, stamp: str) -> bytes:
    outcome = Outcome()
    rows = detect(predictor, enumerate(files, number * PART), settings, outcome)
    are_numbers = all(isinstance(own, int) for own in predictor.class_ids)
    return encode_part(rows, are_numbers, lambda: redact_all(asdict(outcome)) | {"stamp": stamp})


class PartedPrediction:
    """The inputs in fixed parts, so that the same command does only those that are missing or out of date."""

    def __init__(self, opened: OpenedModel, files: list[Input], settings: Settings) -> None:
        self._opened, self._settings, self._store = opened, settings, PredictionParts(settings.out)
        self._parts = [files[start : start + PART] for start in range(0, len(files), PART)]
        model = describe_model(opened.job, opened.builder, opened.traits.tasks)
        identity = {
            "inputs": hashlib.sha256(b"\0".join(os.fsencode(paths.address(item.file)) for item in files)).hexdigest(),
            "weights": _checksum(opened.weights),
            "model settings": model.key(roles.changes_scores),
            "config files": hashlib.sha256(b"".join(opened.builder.files().values())).hexdigest(),
            "thresholds": settings.threshold,
            "--draw": settings.draw,
            "part sizes": PART,
        }
        self.identity = json.loads(documents.encode(identity))

    @staticmethod
    def names(files: list[Input]) -> list[str]:
        """Of what it writes, apart from the drawings."""
        return [PredictionParts.MANIFEST, *map(PredictionParts.name, range(math.ceil(len(files) / PART)))]

    def goes_on(self) -> bool:
        """Whether the folder holds this very prediction. Refuses to give up another that is only half done."""
        stored = self._store.identity()
        differing = self._differences(stored)
        if stored and differing and not stored.get("is_done"):
            raise InputError(
                f"{self._settings.out} was begun with other {' and '.join(differing)}, and is not finished. "
                "Undo that to go on, or add --overwrite, or name another folder with --out."
            )
        return not differing

    def forget_another(self) -> None:
        """Deletes the parts in the folder, unless they are of this very prediction."""
        if self._differences(self._store.identity()):
            self._store.remove()

    def _differences(self, stored: dict[str, Any]) -> list[str]:
        return [name for name, value in self.identity.items() if stored.get(name) != value]

    def run(self, workers: Workers, advance: Callable[[int], None], check: Callable[[], None]) -> Outcome:
        """Predicts the parts that are not there, or whose files have changed, or that had an unreadable file."""
        store, parts = self._store, self._parts
        store.begin(self.identity)
        waiting = {number: files for number, files in enumerate(parts) if not self._is_done(number)}
        advance(sum(len(files) for number, files in enumerate(parts) if number not in waiting))
        if waiting:
            with connect.connected() if workers else nullcontext():
                if workers:
                    predicted = _predicted_on_ray(self._opened, waiting, self._settings, workers)
                else:
                    predicted = _predicted_here(self._opened, waiting, self._settings)
                for number, content in predicted:
                    check()
                    store.write(number, content)
                    advance(len(parts[number]))
        outcome = Outcome()
        for summary in filter(None, map(store.summary, range(len(parts)))):
            outcome.detections += summary["detections"]
            outcome.unreadable += summary["unreadable"]
            if summary["unreadable"]:  # such a part is never left from an earlier call
                outcome.unread_images += summary["unread_images"]
            outcome.at_the_limit += summary["at_the_limit"]
        store.begin(self.identity | {"is_done": not outcome.unreadable})
        return outcome

    def _is_done(self, number: int) -> bool:
        summary = self._store.summary(number)
        return summary is not None and not summary["unreadable"] and summary["stamp"] == _stamp(self._parts[number])


def _stamp(files: list[Input]) -> str:
    """Changes when one of the files does."""
    with ThreadPoolExecutor(16) as pool:
        states = list(pool.map(paths.state_of, [item.file for item in files]))
    return hashlib.sha256(repr(states).encode()).hexdigest()[:16]


def _checksum(weights: bytes) -> str:
    """Of the values, since the same weights do not always serialise to the same bytes."""
    digest = hashlib.sha256()
    for tensor in deserialise(weights).values():
        digest.update(tensor.double().contiguous().numpy().tobytes())
    return digest.hexdigest()


def _predicted_here(
    opened: OpenedModel, parts: dict[int, list[Input]], settings: Settings
) -> Iterator[tuple[int, bytes]]:
    predictor = Predictor(opened, default_device())
    for number, files in parts.items():
        yield number, _part(predictor, number, files, settings, _stamp(files))


def _predicted_on_ray(
    opened: OpenedModel, parts: dict[int, list[Input]], settings: Settings, workers: Workers
) -> Iterator[tuple[int, bytes]]:
    """Each part's number and content, in any order."""
    import ray.data

    wanted = {"scaling": {"workers": workers}, "training.batch_size": None}
    job = place(jobfile.override(opened.job, wanted), Capacity.of_the_cluster(), key="--workers")
    ray.data.DataContext.get_current().enable_progress_bars = False
    items = [{"part": number, "files": pickle.dumps(files), "stamp": _stamp(files)} for number, files in parts.items()]
    predicted = ray.data.from_items(items, override_num_blocks=len(items)).map_batches(
        PartPredictor,
        fn_constructor_args=(job, ray.put(cloudpickle.dumps(opened)), settings),
        compute=ray.data.ActorPoolStrategy(size=min(worker_range(job)[1], len(items)), max_tasks_in_flight_per_actor=2),
        batch_size=1,
        num_cpus=float(job.scaling.cpus_per_worker),
        num_gpus=float(job.scaling.gpus_per_worker),
    )
    for batch in predicted.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for row in batch.to_pylist():  # type: ignore[union-attr]
            yield row["part"], row["parquet"]
