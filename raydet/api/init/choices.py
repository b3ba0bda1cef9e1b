"""What `raydet init` chooses for a dataset and a number of GPUs, each with its reason."""

import math
from typing import Any

import numpy as np

from raydet.data.long_tail import imbalance, is_long_tailed, rare_classes
from raydet.data.readers.rotated import angle_off_axis, drawn_box
from raydet.data.records import Records

_BATCH = 8  # the smallest
_RATE = 0.005  # for that batch: half of the zoo's
_IMAGES_PER_GPU = 2  # at least, as in the zoo
_MOST_IMAGES_SEEN = 720_000
_OBJECT_PIXELS = 20  # what the smaller objects should measure at the model's input
_LEAST_OBJECT_PIXELS = 10  # below this at the largest input, the images are tiled
_FEW_IMAGES = 2000
_CLEAR_ANGLE, _FAIR_SHARE = math.radians(5), 0.1
_KEEP_BOXES = "    MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE: 0  # an image without keypoints still has boxes\n"
_MOST_CPU_PIXELS = 100_000 * 320**2  # in a run's square inputs, which is about half a day for aligned_r18 on two cores
# By what the objects have: the zoo's config for a GPU, and the preset for a CPU.
_SHAPE_MODELS = {
    "masks": ("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x.yaml", "raydet/mask_rcnn_r18"),
    "keypoints": ("COCO-Keypoints/keypoint_rcnn_R_50_FPN_3x.yaml", "raydet/keypoint_rcnn_r18"),
}


def choose(train: Records, gpus: int) -> tuple[str, int]:
    """The job file from `model` to `tiling`, as YAML with comments, and its steps. With no GPUs it is for a CPU."""
    has_gpu = gpus > 0
    shape = "masks" if _has_masks(train) else "boxes"
    if _has_rotated_boxes(train):
        shape = "rotated boxes"
    if _has_keypoints(train):
        shape = "keypoints"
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
    views = len(train) * (short_side / seen) ** 2
    batch = gpus * max(math.ceil(_BATCH / gpus), _IMAGES_PER_GPU) if has_gpu else _BATCH
    steps = suitable_steps(views, batch, gpus)
    is_from_zoo = has_gpu and shape in _SHAPE_MODELS
    model = _model(shape, has_gpu, steps * batch * side**2)
    rate = f"  lr: {_RATE * batch / _BATCH:g}  # half of the zoo's lr for this batch size, as it is fine-tuning\n"
    warm_up = _warm_up(batch, steps) if is_from_zoo and gpus > 1 else ""
    keypoints = _KEEP_BOXES if shape == "keypoints" and has_gpu else ""
    follows = "the decay follows" if warm_up else "warm-up and decay follow"
    text = f"""\
model:
{model}
  overrides:  # any detectron2 key. At this size the smaller objects are {small_object * side / seen:.0f} pixels wide.
    INPUT.MIN_SIZE_TRAIN: [{side - 32}, {side}, {side + 32}]
    INPUT.MAX_SIZE_TRAIN: {2 * side}
    INPUT.MIN_SIZE_TEST: {side}
    INPUT.MAX_SIZE_TEST: {2 * side}
{keypoints}{warm_up}training:
  steps: {steps}  # {max(round(steps * batch / max(views, 1)), 1)} epochs; {follows}
  batch_size: {batch}
{rate if is_from_zoo else ""}{_class_loss(train, shape)}{_augment(train, shape == "masks", has_gpu)}{tiling}"""
    return text, steps


def suitable_steps(images: float, batch: int, gpus: int) -> int:
    """The length of a run over so many images, in whole hundreds."""
    epochs = 50 if gpus else 25
    return max(math.ceil(min(epochs * images, _MOST_IMAGES_SEEN) / batch / 100) * 100, 400)


def _warm_up(batch: int, steps: int) -> str:
    """A tenth of the run, and longer for the high rate of a large batch. The zoo's 1,000 steps are the most."""
    length = min(max(steps // 10, 5 * batch), steps // 3, 1000)
    return f"    SOLVER.WARMUP_ITERS: {length}  # a larger batch needs a longer warm-up\n"


def _model(shape: str, has_gpu: bool, pixels: int) -> str:
    if shape == "rotated boxes":
        return "  config: raydet/rotated_r18  # many of the boxes are rotated; aligned_r18 would learn the upright ones"
    return _shape_model(shape, has_gpu) if shape in _SHAPE_MODELS else _box_model(has_gpu, pixels)


def _box_model(has_gpu: bool, pixels: int) -> str:
    """One of the aligned presets. `pixels` are those of all the run's inputs."""
    if has_gpu:
        preset, reason = "large", "a GPU can train the most accurate preset; aligned_r18 predicts faster"
    elif pixels > _MOST_CPU_PIXELS:
        preset, reason = "nano", "a CPU needs the fastest preset for so long a run; aligned_r18 is more accurate"
    else:
        preset, reason = "r18", "a small model suits a CPU; aligned_nano is faster, and aligned_large more accurate"
    return f"  config: raydet/aligned_{preset}  # the objects have boxes, and {reason}"


def _shape_model(shape: str, has_gpu: bool) -> str:
    from_zoo, preset = _SHAPE_MODELS[shape]
    if has_gpu:
        return (
            f"  config: {from_zoo}  # the objects have {shape}, and a GPU can train a large model\n"
            f"  weights: zoo  # it has learnt {shape} on COCO, and {preset} has not. The two have not been compared."
        )
    return f"  config: {preset}  # the objects have {shape}, and a small model suits a CPU"


def _class_loss(train: Records, shape: str) -> str:
    if not is_long_tailed(train) or shape == "keypoints":  # a keypoint head has no batched losses
        return ""
    return f"  class_loss: balanced  # one class has {imbalance(train):,.0f} times as many objects as another\n"


def _augment(train: Records, has_masks: bool, has_gpu: bool) -> str:
    if len(train) >= _FEW_IMAGES:
        entries, reason = [], "with so many images, flips and resizing give enough variety"
    elif not has_gpu:
        entries, reason = ["color_jitter"], "there are few images, and mosaic gains little in so short a run"
    else:
        mixing = "copy_paste" if has_masks else "mosaic"
        entries = [f"{{target: {mixing}, chance: 0.5, until: 0.9}}", "scale_jitter", "color_jitter"]
        reason = "there are few images"
    if rare := rare_classes(train):
        entries.insert(0, "paste_rare")
        reason += f"\n# paste_rare shows the rare classes ({len(rare):,} of {len(train.classes):,}) more often"
    return f"# {reason}\naugment: [{', '.join(entries)}]\n"


def _some_rows(train: Records) -> list[int]:
    """Up to 200, spread over the set. Crowds and regions to ignore need have no shape, so they are left out."""
    rows = np.flatnonzero(train.objects.is_single())
    return [int(rows[place]) for place in np.linspace(0, len(rows) - 1, min(200, len(rows))).astype(int)]


def _some_objects(train: Records) -> list[dict[str, Any]]:
    return list(map(train.annotation, _some_rows(train)))


def _has_rotated_boxes(train: Records) -> bool:
    """A fair share of the objects is clearly rotated, and hardly any has an outline that is no box."""
    rows = _some_rows(train)
    boxes = [drawn_box(train, row) for row in rows]
    rotated = sum(angle_off_axis(box) >= _CLEAR_ANGLE for box in boxes if box)
    outlined = sum(not box and "segmentation" in train.annotation(row) for row, box in zip(rows, boxes, strict=True))
    return rotated > _FAIR_SHARE * len(rows) and outlined <= len(rows) // 20


def _has_keypoints(train: Records) -> bool:
    """Nearly all objects have a list of them, and some are marked."""
    points = [np.ravel(item.get("keypoints") or ()) for item in _some_objects(train)]
    lacking = sum(not len(listed) for listed in points)
    return any(listed[2::3].any() for listed in points) and lacking <= len(points) // 20


def _has_masks(train: Records) -> bool:
    """Nearly all objects have one, and not just their box again, as some exporters write."""
    masks = [item.get("segmentation") for item in _some_objects(train)]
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
