"""What every reader returns."""

from dataclasses import dataclass, field
from typing import Any

from raydet.data.checks.problems import Problems
from raydet.data.records import Objects, Records


@dataclass(frozen=True)
class Annotations:
    """One dataset as its files state it, with its own classes."""

    records: Records
    class_ids: tuple[int | str, ...]  # how the user's file numbers `records.classes`
    lvis: bool = False
    frequencies: dict[str, str] = field(default_factory=dict)  # LVIS's r, c or f, by class name
    metadata: dict[str, Any] = field(default_factory=dict)  # for detectron2's MetadataCatalog
    keypoint_names: tuple[tuple[str, ...], ...] = ()  # for each class, where the format names them class by class
    without_label_file: tuple[str, ...] = ()  # images that show no object, or that nobody has labelled yet
    is_in_model_order: bool = False  # whether detectron2 numbers the classes as they stand, whatever their ids
    files: tuple[str, ...] = ()  # each image's annotation file, where a set has several
    embedded_images: dict[str, str] = field(default_factory=dict)  # by their place in the cache: the file with each
    image_names: tuple[str, ...] = ()  # as the file records them, where it does
    categories: tuple[dict[str, Any], ...] = ()  # for each class, all that a COCO file says of it
    model_labelled: tuple[str, ...] = ()  # the images that have a model's labels, which nobody has reviewed
    suggestions: Objects | None = None  # an audit's that were left in the file. They are not among the records.
    is_reviewed: bool = False  # whether it shows that it was made from an audit's review file, or from pre-labels
    rotated: tuple[str, ...] = ()  # for each box that was drawn as a rotated one, the name of its image
    unkept: tuple[str, ...] = ()  # in words, the kinds of label that the files have and the records lack
    problems: Problems = field(default_factory=Problems)
