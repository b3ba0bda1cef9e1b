"""`raydet label RUN FOLDER`: pre-labels for new images, with those first that are most worth a person's time."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Literal

import numpy as np

from raydet.cluster import connect
from raydet.cluster.first_look import looking_at_images
from raydet.cluster.predict import PartedPrediction, Workers
from raydet.data.splits.new_images import NewImages
from raydet.data.writers.labelled import LabelledImage, LabelSet, common_folder
from raydet.evaluation import acquisition
from raydet.evaluation.thresholds import DEFAULT_THRESHOLD
from raydet.inference import prelabel_files, prelabels, thresholds
from raydet.inference.inputs import Input, find_inputs
from raydet.inference.known_images import KnownImages
from raydet.inference.predict import Outcome, Settings
from raydet.inference.sources import OpenedModel, open_model
from raydet.reporting import logs
from raydet.reporting.console import Screen
from raydet.reporting.progress import counting
from raydet.store.batch_record import BatchRecord
from raydet.store.lock import exclusive
from raydet.store.outputs import Outputs
from raydet.store.predictions import PredictionParts
from raydet.tasks.choosing import require_object_task
from raydet.utils import jsonio, paths
from raydet.utils.errors import InputError, counted, some

_WORTH_RAY = 1000  # images
_UNFINISHED = ".unfinished"  # the folder of the detections, until the files are written
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # how Python keeps such bytes of a name
_DESCRIPTION = "Model-labelled by raydet. No person has checked these labels."


@dataclass(frozen=True)
class Request:
    """The command's arguments."""

    run: str
    folder: str
    out: str
    count: int | None = None
    skip: Sequence[str] = ()
    threshold: float | Literal["best"] = "best"
    weights: str | None = None
    workers: int | None = None


def prelabel(request: Request) -> None:
    """Writes the pre-labels. After a kill, the same request goes on with the images that are not yet predicted."""
    screen = Screen()
    outputs = Outputs(paths.join(os.getcwd(), request.out), "label")
    folder = paths.join(os.getcwd(), request.folder)
    files = _images_in(folder, screen)
    finished = _finished_request(outputs)
    with logs.quiet(), ExitStack() as stack:
        opened = open_model(request.run, request.weights, screen.warn)
        require_object_task(opened.traits.tasks, "Pre-labels are objects, and this model predicts only label maps.")
        least = _thresholds(request, opened, screen)
        with looking_at_images(opened.job, screen, may_create_index=False):
            known = KnownImages.of(opened, request.skip, screen.warn)
            new = NewImages(files, known.sets, known.seen, opened.job.data.near_duplicates != "ignore")
        if new.unreadable:
            screen.warn(f"{counted(len(new.unreadable), 'image')} cannot be read: {some(new.unreadable)}")
        if not new.files:
            raise InputError(f"{folder} has no new image. {_left_out(new)}")

        settings = Settings(None, outputs.path(_UNFINISHED), draw=False)
        inputs = [Input(file, False, str(number)) for number, file in enumerate(new.files)]
        prediction = PartedPrediction(opened, inputs, settings)
        checksum = jsonio.checksum([prediction.identity, new.entries["checksum"].tolist(), least, request.count])
        if finished == checksum:
            screen.say(f"{outputs.folder} has these pre-labels already. {_next_batch(outputs)}")
            return
        if finished:
            raise InputError(f"{outputs.folder} has other pre-labels, which may be in use. {_next_batch(outputs)}")
        check = stack.enter_context(exclusive(settings.out))
        prediction.forget_another()
        with counting(screen, len(new.files), "images predicted") as advance:
            outcome = prediction.run(_workers(request, opened, len(new.files)), advance, check)
        _report_unpredicted(outcome, new, screen)
        parts = PredictionParts(settings.out)
        batch = _choose(new, parts, outcome, opened, request.count)
        categories = prelabels.coco_categories(opened.builder.data_metadata)
        with prelabels.Prelabels(parts, batch.is_chosen, categories, least) as objects:
            root = folder if paths.is_folder(folder) else common_folder(new.files)
            labels = LabelSet(partial(batch.images, objects), categories, root, _DESCRIPTION)
            written = prelabel_files.write_prelabels(outputs, labels, known.train, request.count is not None)
        _report_choice(batch, objects.boxes, screen)
        BatchRecord(checksum, new.as_seen(batch.order).as_document()).write(outputs.folder)
        paths.remove(settings.out)
    for name in written:
        screen.say(f"  {outputs.path(name)}")
    screen.say("Correct them in a labelling tool, and add its export to data.train.")


def _images_in(folder: str, screen: Screen) -> list[str]:
    inputs = find_inputs([folder]).files
    if videos := [paths.name(item.file) for item in inputs if item.is_video]:
        screen.warn(f"Labels are for images. Save frames of {counted(len(videos), 'video')} first: {some(videos)}")
    files = [item.file for item in inputs if not item.is_video]
    if misnamed := {file for file in files if _NOT_UTF8.search(file)}:
        screen.warn(f"A label file cannot name these, as their names are not UTF-8: {some(sorted(misnamed))}")
    if len(files) == len(misnamed):
        raise InputError(f"{folder} has no image to label.")
    return [file for file in files if file not in misnamed]


def _thresholds(request: Request, opened: OpenedModel, screen: Screen) -> dict[str, float]:
    """The lowest score that makes a pre-label, for each class."""
    classes = opened.builder.data_metadata.classes
    if request.threshold != "best":
        return dict.fromkeys(classes, request.threshold)
    try:
        best = thresholds.best_thresholds(request.run, request.weights, opened)
    except InputError:
        screen.say(f"There is no validation data to fit thresholds on, so boxes are kept from {DEFAULT_THRESHOLD}.")
        best = {}
    return {name: best.get(name, DEFAULT_THRESHOLD) for name in classes}


def _workers(request: Request, opened: OpenedModel, images: int) -> Workers:
    """Few images are done before Ray would have started. A job with no workers starts no Ray of its own."""
    if request.workers is not None:
        return request.workers
    may_use_ray = opened.job.scaling.workers != 0 or not connect.will_be_local()
    return "auto" if images >= _WORTH_RAY and may_use_ray and not connect.is_outside_the_cluster() else 0


def _report_unpredicted(outcome: Outcome, new: NewImages, screen: Screen) -> None:
    """It is an error if that is all of them."""
    if len(outcome.unreadable) == len(new.files):
        raise InputError(f"No image could be predicted. {outcome.unreadable[0]}")
    if outcome.unreadable:
        screen.warn(f"{counted(len(outcome.unreadable), 'image')} cannot be predicted: {some(outcome.unreadable)}")


@dataclass(frozen=True)
class _Batch:
    """The images that were chosen for labelling."""

    new: NewImages
    priorities: np.ndarray  # for each of the new images
    order: np.ndarray  # the places of the chosen ones among those, in the order in which to label them

    @property
    def is_chosen(self) -> np.ndarray:
        return np.isin(np.arange(len(self.new.files)), self.order)

    def images(self, objects: prelabels.Prelabels) -> Iterator[LabelledImage]:
        for image in self.order.tolist():
            height, width = self.new.entries["size"][image].tolist()
            fields = {"priority": round(float(self.priorities[image]), 4)}
            yield LabelledImage(self.new.files[image], height, width, objects.of(image), fields)


def _choose(new: NewImages, parts: PredictionParts, outcome: Outcome, opened: OpenedModel, count: int | None) -> _Batch:
    known = opened.builder.data_metadata
    priorities = prelabels.priorities(parts, len(new.files), known.classes, known.images_per_class)
    unread = set(outcome.unread_images)
    ranked = (image for image in acquisition.ranking(priorities, opened.job.seed or 0) if image not in unread)
    order = np.fromiter(islice(new.without_equal_frames(ranked), count), int)
    return _Batch(new, priorities, order)


def _report_choice(batch: _Batch, boxes: Counter[str], screen: Screen) -> None:
    screen.say(
        f"Chose {len(batch.order):,} of {counted(len(batch.new.files), 'new image')}: the least certain first, and "
        f"one in {acquisition.RANDOM_EVERY} at random. {_left_out(batch.new)}".strip(),
        "bold",
    )
    counts = (f"{count:,} {name}" for name, count in boxes.most_common())
    screen.say(f"Model-labelled boxes: {some(counts, 10) or 'none'}.")


def _left_out(new: NewImages) -> str:
    reasons = {"labelled": "labelled or scored already, or a copy of such an image", "copies": "a copy of a new one"}
    parts = [f"{new.left_out[key]:,} as {reason}" for key, reason in reasons.items() if new.left_out[key]]
    return f"Left out: {', and '.join(parts)}." if parts else ""


def _finished_request(outputs: Outputs) -> str | None:
    """The checksum of the request that the folder answers. None if it is free, or holds one that is not finished.

    A finished folder is never written again, since people may be correcting it, or a job may read its images.
    """
    present = paths.visible_files(outputs.folder) if paths.is_folder(outputs.folder) else []
    if present and (record := BatchRecord.read(outputs.folder)):
        return record.request
    if others := [name for name in present if not outputs.is_ours(name)]:
        raise InputError(f"{outputs.folder} has other files ({some(others)}). Name a new folder with --out.")
    outputs.require_free(prelabel_files.NAMES)
    BatchRecord.remove(outputs.folder)
    return None


def _next_batch(outputs: Outputs) -> str:
    return f"Name another folder with --out. To leave out this batch's images, add --skip {shlex.quote(outputs.folder)}"
