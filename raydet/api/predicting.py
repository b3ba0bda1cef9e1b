"""`raydet predict`."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from raydet.cluster.predict import PartedPrediction
from raydet.evaluation.label_maps import SegmentNames
from raydet.inference import map_files, thresholds
from raydet.inference import predict as predicting
from raydet.inference.inputs import Inputs, find_inputs, require_apart
from raydet.inference.predictor import Predictor, Threshold, with_limit
from raydet.inference.sources import open_model
from raydet.model.speed.gpu import default_device
from raydet.reporting import logs
from raydet.reporting.console import Screen
from raydet.reporting.progress import counting
from raydet.reporting.text import printable
from raydet.store.lock import exclusive
from raydet.store.outputs import Outputs
from raydet.tasks import label_map_tasks
from raydet.utils import paths
from raydet.utils.errors import InputError, counted, some


def predict(
    run: str,
    places: Sequence[str],
    out: str,
    threshold: Threshold,
    draw: bool,
    weights: str | None,
    workers: int,
    overwrite: bool = False,
    max_detections: int | None = None,
) -> None:
    """`raydet predict`. With no workers it needs no Ray. Raises at the end if any file could not be read."""
    screen, outputs = Screen(), Outputs(paths.join(os.getcwd(), out), "predict")
    inputs = find_inputs(places)
    files = inputs.files
    names = [*(PartedPrediction.names(files) if workers else ["detections.json"]), "unreadable.txt"]
    if draw:
        require_apart(files, outputs.folder)
        names += [item.drawing for item in files]
    outputs.require_free(names, [item.file for item in files])
    with logs.quiet(), ExitStack() as stack:
        opened = with_limit(open_model(run, weights, screen.warn), max_detections)
        map_tasks = [task.name for task in label_map_tasks(opened.traits.tasks)]
        if map_tasks:
            names += map_files.names(files, map_tasks)
            outputs.require_free(names, [item.file for item in files])
        least = thresholds.best_thresholds(run, weights, opened) if threshold == "best" else threshold
        settings = predicting.Settings(least, outputs.folder, draw)
        check = stack.enter_context(exclusive(outputs.path("detections"))) if workers else lambda: None
        parted = PartedPrediction(opened, files, settings) if workers else None
        if overwrite:
            outputs.remove_earlier()
        elif not (parted and parted.goes_on()) and (aside := outputs.set_earlier_aside()):
            screen.say(f"The earlier results are now in {aside}")
        stack.enter_context(outputs.writing(names))
        if map_tasks:
            map_files.write_classes(outputs.folder, SegmentNames(opened.builder.data_metadata))
        advance = stack.enter_context(counting(screen, len(files), "files"))
        if parted:
            outcome = parted.run(workers, advance, check)
        else:
            device = default_device()
            outcome = predicting.write_json(Predictor(opened, device), files, settings, advance)
        paths.remove(listed := outputs.path("unreadable.txt"))
        if outcome.unreadable:
            lines = "".join(f"{printable(line)}\n" for line in outcome.unreadable)
            paths.write_bytes(listed, lines.encode(errors="replace"))
    _say_what_was_predicted(screen, inputs, outcome, outputs.path("detections" if workers else "detections.json"))
    if map_tasks:
        screen.say(f"Label maps: {' and '.join(map(outputs.path, map_tasks))}")
    if outcome.unreadable:
        raise InputError("\n".join([*outcome.unreadable[:20], f"{listed} lists all that could not be read."]))


def _say_what_was_predicted(screen: Screen, inputs: Inputs, outcome: predicting.Outcome, result: str) -> None:
    kind = "file" if any(item.is_video for item in inputs.files) else "image"
    read = len(inputs.files) - len(outcome.unreadable)
    screen.say(f"{counted(outcome.detections, 'detection')} in {counted(read, kind)}: {result}")
    if inputs.passed_over:
        kinds = some((f"{count:,} {suffix}" for suffix, count in inputs.passed_over.most_common()), 10)
        screen.say(f"Skipped, as neither image nor video: {counted(inputs.passed_over.total(), 'file')} ({kinds}).")
    if outcome.at_the_limit:
        screen.warn(
            f"{counted(outcome.at_the_limit, 'image')} reached the model's limit on detections, so others above the "
            "threshold may be cut off. Raise it with --max-detections."
        )
