"""What `raydet init` chooses for a dataset and a machine, each with its reason."""

import math
from dataclasses import dataclass

import numpy as np

from raydet.data.datasets import Datasets
from raydet.data.records import Records

BATCH = 8
_OBJECT_PIXELS = 20  # what the smaller objects should measure at the model's input
_LEAST_OBJECT_PIXELS = 10  # below this at the largest input, the images are tiled
_FEW_IMAGES = 2000


@dataclass(frozen=True)
class Choices:
    """The parts of a job file, as YAML text with comments."""

    model: str
    side: int
    size_reason: str
    steps: int
    epochs: int
    lr: str
    augment: str
    tiling: str


def choose(datasets: Datasets, has_gpu: bool) -> Choices:
    train, has_masks = datasets.train, _has_masks(datasets.train)
    least, most = (480, 800) if has_gpu else (256, 640)
    short_side, small_object = _typical_sizes(train)
    is_tiled = small_object * most / short_side < _LEAST_OBJECT_PIXELS and short_side > 1.5 * most
    seen = short_side  # the pixels of an image that go into the model at once
    tiling = ""
    if is_tiled:
        seen = int(np.clip(round(most * small_object / _OBJECT_PIXELS / 32) * 32, 320, short_side // 1.5))
        shrunk = small_object * most / short_side
        tiling = (
            f"tiling: {{size: {seen}}}  # in a whole image, the smaller objects would shrink to {shrunk:.0f} pixels\n"
        )
    side = int(np.clip(round(_OBJECT_PIXELS * seen / small_object / 32) * 32, least, most))
    epochs = 50 if has_gpu else 25
    views = len(train) * (short_side / seen) ** 2
    steps = min(max(math.ceil(epochs * views / BATCH / 100) * 100, 400), 90_000)
    return Choices(
        model=_model(has_masks, has_gpu),
        side=side,
        size_reason=f"At this size the smaller objects are {small_object * side / seen:.0f} pixels wide.",
        steps=steps,
        epochs=max(round(steps * BATCH / max(views, 1)), 1),
        lr="  lr: 0.005  # half of the zoo's rate for this batch size, as it is fine-tuning\n" * has_gpu,
        augment=_augment(len(train), has_masks, has_gpu),
        tiling=tiling,
    )


def _model(has_masks: bool, has_gpu: bool) -> str:
    shapes = "the objects have masks" if has_masks else "the objects have boxes"
    if has_gpu:
        config = "COCO-InstanceSegmentation/mask_rcnn" if has_masks else "COCO-Detection/faster_rcnn"
        return (
            f"  config: {config}_R_50_FPN_3x.yaml  # {shapes}, and this machine has a GPU\n"
            "  weights: zoo  # already trained for detection, on COCO"
        )
    return f"  config: raydet/{'mask_rcnn' if has_masks else 'aligned'}_r18  # {shapes}, and a small model suits a CPU"


def _augment(images: int, has_masks: bool, has_gpu: bool) -> str:
    if images >= _FEW_IMAGES:
        return "augment: []  # with so many images, flips and resizing are enough to begin with\n"
    if not has_gpu:
        return "augment: [color_jitter]  # there are few images, and mosaic gains little in so short a run\n"
    mixing = "copy_paste" if has_masks else "mosaic"
    entries = f"{{target: {mixing}, chance: 0.5, until: 0.9}}, scale_jitter, color_jitter"
    return f"augment: [{entries}]  # there are few images\n"


def _has_masks(train: Records) -> bool:
    """Nearly all objects have one, and not just their box again, as some exporters write."""
    rows = np.linspace(0, len(train.objects.label) - 1, min(200, len(train.objects.label))).astype(int)
    masks = [train.annotation(row).get("segmentation") for row in rows]
    shaped = [mask for mask in masks if isinstance(mask, dict) or (mask and len(mask[0]) > 10)]
    return bool(shaped) and masks.count(None) <= len(masks) // 20


def _typical_sizes(train: Records) -> tuple[float, float]:
    """The median short side of an image, and in such an image the side that a tenth of the objects are below."""
    sides = train.images.size.min(1)[train.objects.image]
    if not sides.any():
        return 320, _OBJECT_PIXELS
    shares = np.sqrt(train.objects.box[:, 2:].prod(1))[sides > 0] / sides[sides > 0]
    short_side = float(np.median(sides[sides > 0]))
    return short_side, max(float(np.quantile(shares, 0.1)) * short_side, 1)
