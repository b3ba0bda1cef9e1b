"""Made-up datasets with every kind of label. A new task or kind of label joins them here, and a format in `formats`."""

import math
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle

import raydet
from raydet.run.resolve import Resolver
from tests.support.jobs import TINY_MODEL

SIDE, TILE = 96, 64
SKELETONS = {"duck": ["beak", "left_wing", "right_wing"], "carp": ["left_fin", "right_fin"]}
CLASSES = list(SKELETONS)
CONFIGS = {
    "boxes": "raydet/retinanet_r18",
    "masks": "raydet/mask_rcnn_r18",
    "keypoints": "raydet/keypoint_rcnn_r18",
    "rotated": "raydet/rotated_r18",
    "semantic": "Misc/semantic_R_50_FPN_1x.yaml",
    "panoptic": "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml",
}
OBJECTS = ("whole", "only a box", "painted", "difficult")  # the other kinds are `crowd` and `ignored`


@dataclass(frozen=True)
class Mark:
    """What a person has drawn: a square, with one corner cut off where it is outlined.

    With `degrees` it is a rotated box instead, which has the square's centre and lies within it.
    """

    name: str
    kind: str
    left: int
    top: int
    side: int
    degrees: int | None = None  # clockwise

    @property
    def is_rotated(self):
        return self.degrees is not None

    @property
    def box(self):
        if self.is_rotated:
            return [*self.outline.min(0).tolist(), *np.ptp(self.outline, axis=0).tolist()]
        return [self.left, self.top, self.side, self.side]

    @property
    def corners(self):
        left, top, width, height = self.box
        return [left, top, left + width, top + height]

    @property
    def obb(self):
        sides = [0.8 * self.side, 0.4 * self.side] if self.is_rotated else [self.side, self.side]
        return [self.left + self.side / 2, self.top + self.side / 2, *sides, math.radians(self.degrees or 0)]

    @property
    def unturned(self):
        """The left, top, right and bottom of `obb` at an angle of 0."""
        x, y, width, height, _ = self.obb
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]

    @property
    def four_corners(self):
        """Of `obb`. With y pointing down, to multiply by e^(i angle) turns a point clockwise."""
        x, y, width, height, angle = self.obb
        offsets = np.array([-1, 1, 1, -1]) * width / 2 + 1j * np.array([-1, -1, 1, 1]) * height / 2
        points = complex(x, y) + offsets * np.exp(1j * angle)
        return np.stack([points.real, points.imag], 1)

    @property
    def outline(self):
        if self.is_rotated:
            return self.four_corners
        return np.array([[0, 0], [1, 0], [1, 0.5], [0.5, 1], [0, 1]]) * self.side + (self.left, self.top)

    @property
    def rle(self):
        return rle.merge(rle.frPyObjects([self.outline.ravel().tolist()], SIDE, SIDE))

    @property
    def keypoints(self):
        """At the centres of pixels."""
        places = np.array([[1, 1], [self.side - 2, 2], [2, self.side - 2]])[: len(SKELETONS[self.name])]
        return places + np.array([self.left, self.top]) + 0.5

    def has(self, task):
        """Whether it has the shape that a task scores."""
        return self.kind != "only a box" and (task != "keypoints" or self.kind != "painted")


@dataclass(frozen=True)
class Plan:
    """How a dataset is made."""

    seed: int
    most: int  # marks in an image
    sets: int
    is_tiled: bool
    has_empty_set: bool = False

    @property
    def side(self):
        """Of every mark."""
        return 6 if self.most > 16 else 20


PLANS = st.builds(Plan, st.integers(0, 999), st.sampled_from([4, 9, 16]), st.integers(1, 2), st.booleans())
CROWDED = Plan(0, 140, 1, False)


def marks_of(plan, kinds, number, is_rotated=False):
    """For each image of a set: an empty one, one with every kind, and two with kinds by chance.

    With `is_rotated`, the whole and the difficult ones are rotated boxes.
    """
    random, cell = np.random.default_rng([plan.seed, number]), 8 if plan.most > 16 else 24
    across = SIDE // cell

    def image(named_kinds):
        cells = random.permutation(across**2)[: len(named_kinds)].tolist()
        return [
            Mark(name, kind, place % across * cell + 1, place // across * cell + 1, plan.side)
            for (name, kind), place in zip(named_kinds, cells, strict=True)
        ]

    def by_chance(count):
        offered = [*kinds, *["whole"] * (20 if plan.most > 16 else 1)]
        return [
            ("duck", "whole"),
            *((str(random.choice(CLASSES, p=[0.9, 0.1])), str(random.choice(offered))) for _ in range(count - 1)),
        ]

    every_kind = [("carp", "whole"), ("duck", "whole"), *(("duck", kind) for kind in kinds)]
    images = [[], image(every_kind), image(by_chance(plan.most)), image(by_chance(random.integers(1, plan.most)))]

    def turned(mark):
        return replace(mark, degrees=int(random.integers(1, 360))) if mark.kind in ("whole", "difficult") else mark

    return [list(map(turned, marks)) for marks in images] if is_rotated else images


def picture(marks, number):
    """Red and green are a pixel's column and row. Blue is 255 on a mark, and elsewhere the image's number."""
    rows, columns = np.mgrid[:SIDE, :SIDE]
    pixels = np.dstack([columns, rows, np.full_like(rows, number)]).astype(np.uint8)
    for mark in marks:
        if mark.is_rotated:
            pixels[rle.decode(mark.rle) > 0, 2] = 255
        else:
            pixels[mark.top : mark.top + mark.side, mark.left : mark.left + mark.side, 2] = 255
    return Image.fromarray(pixels)


@contextmanager
def made_up_job(task, form, plan, is_scored, **sections):
    """Gives the resolved job, and the marks of each image by its number. A scored job validates on the same sets."""
    from tests.laws.formats import FORMATS

    write, kinds = FORMATS[form].write, FORMATS[form].kinds(task)
    marks, entries = [], []
    with tempfile.TemporaryDirectory() as root:
        for number in range(plan.sets + plan.has_empty_set):
            folder, images = Path(root, f"set{number}"), {}
            folder.mkdir()
            for own in marks_of(plan, kinds, number, task == "rotated") if number < plan.sets else [[], []]:
                images[name := f"{len(marks)}.png"] = own
                picture(own, len(marks)).save(folder / name)
                marks.append(own)
            entries.append(write(folder, images, task))
        sizes = {"INPUT.MIN_SIZE_TRAIN": [0], "INPUT.MIN_SIZE_TEST": 0}  # nothing is resized
        overrides = (TINY_MODEL if CONFIGS[task].startswith("raydet") else {"INPUT.FORMAT": "RGB"}) | sizes
        job = raydet.Job(
            model={"config": CONFIGS[task], "weights": "none", "overrides": overrides},
            data={"train": entries, "val": entries if is_scored else []},
            tiling={"size": TILE} if plan.is_tiled and task in ("boxes", "masks", "keypoints", "rotated") else None,
            scaling={"workers": 0},
            **sections,
        )
        try:
            yield Resolver()(job), marks
        finally:
            for name in filter(None, (entry.get("catalog") for entry in entries)):
                DatasetCatalog.remove(name)
                MetadataCatalog.remove(name)
