"""`raydet label RUN FOLDER`: pre-labels for new images, with those first that are most worth a person's time."""

import os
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
from raydet.data.checks.problems import Problems
from raydet.data.datasets import read_sets
from raydet.data.sets import LabelledSet, read_set
from raydet.data.splits.new_images import NewImages
from raydet.data.writers.labelled import LabelledImage, LabelSet, common_folder
from raydet.evaluation import acquisition
from raydet.evaluation.thresholds import DEFAULT_THRESHOLD
from raydet.inference import prelabel_files, prelabels, thresholds
from raydet.inference.inputs import Input, find_inputs
from raydet.inference.predict import Outcome, Settings
from raydet.inference.sources import OpenedModel, open_model
from raydet.job.schema import Dataset
from raydet.reporting import logs
from raydet.reporting.console import Screen
from raydet.reporting.progress import counting
from raydet.run.ancestry import seen_by, with_local_data
from raydet.store import documents
from raydet.store.lock import exclusive
from raydet.store.outputs import Outputs
from raydet.store.predictions import PredictionParts
from raydet.tasks.choosing import require_object_task
from raydet.utils import jsonio, paths
from raydet.utils.errors import InputError, counted, some

_WORTH_RAY = 1000  # images
_UNFINISHED = ".unfinished"  # the folder of the detections, until the files are written
_RECORD = ".prelabels.json"  # written last, with a checksum of all that decided the files
_RECORD_VERSION = 1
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
    if not _is_finished(outputs):
        outputs.require_free(prelabel_files.NAMES)
    with logs.quiet(), ExitStack() as stack:
        opened = open_model(request.run, request.weights, screen.warn)
        require_object_task(opened.traits.tasks, "Pre-labels are objects, and this model predicts only label maps.")
        least = _thresholds(request, opened, screen)
        with looking_at_images(opened.job, screen, may_create_index=False):
            train, others = _labelled_sets(request, opened, screen)
            new = _new_images(files, [*train, *others], opened, screen)
        if not new.files:
            raise InputError(f"{folder} has no new image. {_left_out(new)}")

        settings = Settings(None, outputs.path(_UNFINISHED), draw=False)
        inputs = [Input(file, False, str(number)) for number, file in enumerate(new.files)]
        prediction = PartedPrediction(opened, inputs, settings)
        checksum = jsonio.checksum([prediction.identity, new.entries["checksum"].tolist(), least, request.count])
        check = stack.enter_context(exclusive(settings.out))
        if _is_finished(outputs):
            _require_the_same(outputs, checksum)
            screen.say(f"{outputs.folder} has these pre-labels already. {_next_batch(outputs)}")
            return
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
            written = prelabel_files.write_prelabels(outputs, labels, train, copies_images=request.count is not None)
        _report_choice(batch, objects.boxes, screen)
        documents.write(outputs.path(_RECORD), _RECORD_VERSION, {"request": checksum})
        paths.remove(settings.out)
    for name in written:
        screen.say(f"  {outputs.path(name)}")
    screen.say("Correct them in a labelling tool, and add its export to data.train.")


def _images_in(folder: str, screen: Screen) -> list[str]:
    inputs = find_inputs([folder]).files
    if videos := [paths.name(item.file) for item in inputs if item.is_video]:
        if len(videos) == len(inputs):
            raise InputError(f"{folder} has only videos, and labels are for images. Save some frames as images first.")
        screen.warn(f"Labels are for images, so {counted(len(videos), 'video')} ({some(videos)}) cannot be chosen.")
    return [item.file for item in inputs if not item.is_video]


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


def _labelled_sets(
    request: Request, opened: OpenedModel, screen: Screen
) -> tuple[list[LabelledSet], list[LabelledSet]]:
    """The training sets as their files are now, and the sets that are scored or that `--skip` names."""
    needs = opened.builder.needs
    sets: dict[str, list[LabelledSet]] = {"train": [], "val": [], "test": []}
    job = with_local_data(opened.job) if opened.run and opened.run.weights_file else opened.job
    for role in sets:
        try:
            sets[role] = read_sets(job.data, role, needs, Problems())
        except InputError as error:
            screen.warn(f"data.{role} cannot be read, so only the images that the weights saw are left out. {error}")
    skipped = []
    for place in (paths.join(os.getcwd(), place) for place in request.skip):
        batch = paths.join(place, prelabel_files.COCO_FILE)
        skipped.append(read_set(Dataset(path=batch if paths.is_file(batch) else place), "skip", "train", needs))
    return list(map(_with_a_label_file, sets["train"])), [*sets["val"], *sets["test"], *skipped]


def _with_a_label_file(item: LabelledSet) -> LabelledSet:
    """New images may have been put among a YOLO or VOC set's own."""
    bare = set(item.annotations.without_label_file)
    return item.take(np.array([file not in bare for file in item.records.files()]))


def _new_images(files: list[str], labelled: list[LabelledSet], opened: OpenedModel, screen: Screen) -> NewImages:
    weights = opened.run.place if opened.run else opened.job.model.weights or ""
    seen = seen_by(weights, opened.builder.needs)
    new = NewImages(files, labelled, seen, compares_pixels=opened.job.data.near_duplicates != "ignore")
    if new.unreadable:
        screen.warn(f"{counted(len(new.unreadable), 'image')} cannot be read: {some(new.unreadable)}")
    return new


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


def _is_finished(outputs: Outputs) -> bool:
    return paths.is_file(outputs.path(_RECORD)) and paths.is_file(outputs.path(prelabel_files.COCO_FILE))


def _require_the_same(outputs: Outputs, checksum: str) -> None:
    """A finished folder is never written again, since people may be correcting it, or a job may read its images."""
    if documents.read(outputs.path(_RECORD), _RECORD_VERSION) != {"request": checksum}:
        raise InputError(
            f"{outputs.folder} has other pre-labels, which people may be correcting. {_next_batch(outputs)}"
        )


def _next_batch(outputs: Outputs) -> str:
    return f"Name another folder with --out. To leave out this batch's images, add --skip {shlex.quote(outputs.folder)}"
