"""After any transform, a rotated box lies on the pixels of its object."""

import math

import numpy as np
import pytest
import shapely
import torch
from detectron2.data import transforms
from detectron2.structures import Boxes, Instances, RotatedBoxes

from raydet import InputError
from raydet.data.loader import Augmenting, Request, load_batches
from raydet.data.transforms import geometry
from raydet.data.transforms.augment import Rotate
from raydet.data.transforms.built_in import Context
from raydet.data.transforms.rotated_forms import in_raydets_form
from raydet.run.resolve import Resolver
from raydet.tasks.rotated_boxes import HAS_OBB
from tests.support.bars import CLASSES, polygon, random_bars, true_iou

SIZE = (96, 144)
WAYS = {
    "resize and flip": {},
    "vertical flip": {"augment": [{"target": "RandomFlip", "prob": 1, "horizontal": False, "vertical": True}]},
    "rotate": {"augment": ["rotate"]},
    "detectron2's rotation": {"augment": [{"target": "RandomRotation", "angle": [10, 80]}]},
    "mosaic": {"augment": ["mosaic"]},
    "paste_rare": {"augment": [{"target": "scale_jitter", "scale": [0.45, 0.5]}, "paste_rare"]},
    "tiling": {"tiling": {"size": 88, "whole_image": False}},
    "random_size": {},
    "a project's mapper": {"data.train_mapper": "tests.support.rotated_project:RotatedMapper", "augment": ["rotate"]},
}


def samples_of(tiny, way):
    entry, images = random_bars("train", 6, seed=1, size=SIZE)
    assert sum(name == "square" for objects in images for name, _ in objects) < 18  # so squares are pasted
    settings = {"model.config": "raydet/rotated_r18", "data": {"train": [entry]}}
    resolved = Resolver()(tiny(settings | {"model.overrides.INPUT.MIN_SIZE_TRAIN": [240]} | WAYS[way]))
    augmenter = resolved.builder.augmenter()
    entries, needed = augmenter.everything() if augmenter else ((), 0)
    ways = [Augmenting(entries, [(image + step) % 6 for step in range(needed)]) for image in range(6)]
    request = Request(range(6), range(6), (320, 288) if way == "random_size" else None, ways)
    mapper = resolved.builder.mapper(is_train=True)
    samples = next(load_batches(resolved.datasets.train, mapper, [request], augmenter=augmenter))
    # A project's step gets the kind of boxes that its mapper gave.
    assert isinstance(samples[0]["instances"].gt_boxes, RotatedBoxes) == (way == "a project's mapper")
    return list(map(in_raydets_form, samples))


@pytest.mark.parametrize("way", WAYS)
def test_each_box_fits_the_pixels_of_its_object(tiny, way):
    fits, fits_of_cut_ones = [], []
    for sample in samples_of(tiny, way):
        objects, pixels = sample["instances"], sample["image"].numpy()
        rows, columns = np.mgrid[: pixels.shape[1], : pixels.shape[2]] + 0.5
        frame = shapely.box(0, 0, pixels.shape[2], pixels.shape[1])
        for box, upright, label in zip(objects.gt_obb, objects.gt_boxes, objects.gt_classes, strict=True):
            is_coloured, shape = pixels[label] > 150, polygon(box)
            is_inside = shapely.contains_xy(shape, columns, rows)
            is_object = is_coloured & shapely.contains_xy(shape.buffer(4), columns, rows)
            # An object that an edge cuts at a slant is no rectangle any more, and its box is trimmed.
            width, height = CLASSES[list(CLASSES)[label]][0]
            is_whole = max(box[2:4]) / min(box[2:4]) == pytest.approx(width / height, rel=0.04) and frame.covers(shape)
            is_whole &= way != "mosaic" or is_coloured[is_inside].mean() > 0.95  # a seam may take just a corner
            fit = (is_object & is_inside).sum() / (is_object | is_inside).sum()
            (fits if is_whole else fits_of_cut_ones).append(fit)
            assert upright.tolist() == pytest.approx(shape.envelope.intersection(frame).bounds, abs=0.01)
    assert len(fits) > 6
    assert min(fits) > (0.8 if way == "mosaic" else 0.9)  # there a neighbour may touch it
    assert min(fits_of_cut_ones, default=1) > 0.45
    assert way != "paste_rare" or len(fits) > 6 * 6 + 6  # as drawn, six images have six objects each


def moved(box, transform, has_obb=True):
    objects = Instances(
        (100, 100),
        gt_boxes=Boxes([polygon(box).bounds]),
        gt_obb=torch.tensor([box]),
        **{HAS_OBB: torch.tensor([has_obb])},
    )
    sample = {"image": torch.zeros(3, 100, 100, dtype=torch.uint8), "instances": objects}
    return geometry.transformed(sample, transform)["instances"].gt_obb.tolist()


def test_a_crop_trims_a_box_along_its_own_sides():
    """The crop's edge passes through the centre at 45 degrees, so the far corner is half the height beyond it."""
    (box,) = moved([50.0, 50, 40, 10, math.pi / 4], transforms.CropTransform(0, 0, 50, 100))
    shift = 7.5 / math.sqrt(2)
    assert true_iou(box, [50 - shift, 50 - shift, 25, 10, math.pi / 4]) == pytest.approx(1, abs=1e-4)


def test_a_box_that_was_labelled_past_the_images_edge_stays_whole():
    (box,) = moved([2.0, 50, 40, 10, 0.3], transforms.HFlipTransform(100))
    assert box == pytest.approx([98, 50, 40, 10, -0.3])


def test_what_is_left_of_an_object_goes_by_its_rotated_box():
    """The crop holds 40% of the upright box around it, and only a corner of the object."""
    assert moved([50.0, 50, 100, 4, math.pi / 4], transforms.CropTransform(40, 0, 60, 60)) != []
    assert moved([50.0, 50, 100, 4, math.pi / 4], transforms.CropTransform(44, 0, 56, 56)) == []


def test_an_object_with_only_an_upright_box_gets_no_angle_from_a_rotation():
    (box,) = moved([50.0, 50, 20, 20, 0], transforms.RotationTransform(100, 100, 45, expand=False), has_obb=False)
    assert box == pytest.approx([50, 50, 20 * math.sqrt(2), 20 * math.sqrt(2), 0], abs=1e-3)


def test_rotate_fills_the_corners_with_grey_and_with_no_class(monkeypatch):
    monkeypatch.setattr(np.random, "uniform", lambda low, high: 45)
    sample = {"image": torch.full((3, 40, 40), 200, dtype=torch.uint8), "sem_seg": torch.zeros(40, 40).long()}
    turned = Rotate()(sample, [], Context(ignore_label=255))
    assert [turned["image"][0, place, place].item() for place in (0, 20)] == [114, 200]
    assert [turned["sem_seg"][place, place].item() for place in (0, 20)] == [255, 0]


def test_rotate_leaves_alone_an_image_in_which_an_object_has_no_angle():
    objects = Instances((40, 40), gt_boxes=Boxes([[5, 5, 20, 20]]), **{HAS_OBB: torch.tensor([False])})
    sample = {"image": torch.zeros(3, 40, 40, dtype=torch.uint8), "instances": objects}
    assert Rotate()(sample, [], Context()) is sample


def test_rotate_refuses_more_than_half_a_turn(tiny):
    with pytest.raises(InputError, match="degrees must be above 0, and at most 180"):
        Resolver()(tiny({"augment": [{"target": "rotate", "degrees": 360}]})).builder.augmenter()
