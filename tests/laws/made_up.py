"""Made-up datasets with every kind of label. A new task or kind of label joins them here, and a format in `formats`."""

import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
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
    "semantic": "Misc/semantic_R_50_FPN_1x.yaml",
    "panoptic": "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml",
}
OBJECTS = ("whole", "only a box", "painted", "difficult")  # the other kinds are `crowd` and `ignored`


@dataclass(frozen=True)
class Mark:
    """What a person has drawn: a square, with one corner cut off where it is outlined."""

    name: str
    kind: str
    left: int
    top: int
    side: int

    @property
    def box(self):
        return [self.left, self.top, self.side, self.side]

    @property
    def corners(self):
        return [self.left, self.top, self.left + self.side, self.top + self.side]

    @property
    def outline(self):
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


def marks_of(plan, kinds, number):
    """For each image of a set: an empty one, one with every kind, and two with kinds by chance."""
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
    return [[], image(every_kind), image(by_chance(plan.most)), image(by_chance(random.integers(1, plan.most)))]


def picture(marks, number):
    """Red and green are a pixel's column and row. Blue is 255 on a mark, and elsewhere the image's number."""
    rows, columns = np.mgrid[:SIDE, :SIDE]
    pixels = np.dstack([columns, rows, np.full_like(rows, number)]).astype(np.uint8)
    for mark in marks:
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
            for own in marks_of(plan, kinds, number) if number < plan.sets else [[], []]:
                images[name := f"{len(marks)}.png"] = own
                picture(own, len(marks)).save(folder / name)
                marks.append(own)
            entries.append(write(folder, images, task))
        sizes = {"INPUT.MIN_SIZE_TRAIN": [0], "INPUT.MIN_SIZE_TEST": 0}  # nothing is resized
        overrides = (TINY_MODEL if CONFIGS[task].startswith("raydet") else {"INPUT.FORMAT": "RGB"}) | sizes
        job = raydet.Job(
            model={"config": CONFIGS[task], "weights": "none", "overrides": overrides},
            data={"train": entries, "val": entries if is_scored else []},
            tiling={"size": TILE} if plan.is_tiled and task in ("boxes", "masks", "keypoints") else None,
            scaling={"workers": 0},
            **sections,
        )
        try:
            yield Resolver()(job), marks
        finally:
            for name in filter(None, (entry.get("catalog") for entry in entries)):
                DatasetCatalog.remove(name)
                MetadataCatalog.remove(name)
