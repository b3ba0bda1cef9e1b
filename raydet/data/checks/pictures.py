"""Finds the images that a problem names, for the page that `raydet check` writes."""

from collections.abc import Sequence
from dataclasses import replace

from raydet.data.checks.problems import Problem, Shown
from raydet.data.sets import LabelledSet

_ABOUT_UNREADABLE_FILES = ("missing_image", "unreadable_image")


def with_pictures(problem: Problem, sets: Sequence[LabelledSet]) -> Problem:
    """With those of its examples that are images of its set, and their boxes, unless it has pictures of its own."""
    item = next((item for item in sets if problem.dataset in (item.origin, item.name, item.entry.path)), None)
    if problem.pictures or not item or problem.kind in _ABOUT_UNREADABLE_FILES:
        return problem
    records = item.annotations.records
    places = {key: image for image, file in enumerate(records.files()) for key in (file, file.rpartition("/")[2])}
    # An example may go on after the file, as in `a.tif: 4 bands` and `/data/a.png is 30x20`.
    starts = [start for case in problem.examples for start in (case, case.split(": ")[0], case.split(" is ")[0])]
    images = dict.fromkeys(places[start] for start in starts if start in places)
    pictures = [[Shown(records.file(image), records.objects.box[records.rows(image)].tolist())] for image in images]
    return replace(problem, pictures=pictures)
