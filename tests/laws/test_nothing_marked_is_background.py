"""Each object in a file is a target, or is left out of the loss, or the job is refused."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, pairwise_ioa
from detectron2.utils.events import EventStorage
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import ndimage

from raydet.data.loader import Augmenting, Request, load_batches
from raydet.model.losses.convert import use_batched_losses
from raydet.run.resolve import Resolver
from tests.laws.formats import TASKS_AND_FORMATS, WITH_ROTATED_BOXES
from tests.laws.made_up import CROWDED, OBJECTS, PLANS, Plan, made_up_job
from tests.model.test_batched import FCOS
from tests.model.test_families import SMALL
from tests.support.drawn import photo, write_set
from tests.support.jobs import TINY_MODEL

WITH_OBJECTS = [pair for pair in TASKS_AND_FORMATS if pair[0] != "semantic"] + WITH_ROTATED_BOXES
MOVES = {"none": [], "mosaic": ["mosaic"], "paste": ["paste_rare"], "flip": [{"target": "RandomFlip", "prob": 1}]}


def samples_of(resolved, size=None):
    """Each training image, as the model gets it."""
    train, augmenter = resolved.datasets.train, resolved.builder.augmenter()
    images, (entries, needed) = list(range(len(train))), augmenter.everything() if augmenter else ((), 0)
    ways = [Augmenting(entries, [(image + step) % len(train) for step in range(needed)]) for image in images]
    request = Request(images, images, size, ways)
    return next(load_batches(train, resolved.builder.mapper(is_train=True), [request], augmenter=augmenter))


def largest_part_taught_as_background(sample):
    """In pixels, of the marks that the image shows."""
    is_bare = sample["image"][2].numpy() == 255
    for boxes in (sample["instances"].gt_boxes, sample.get("ignored_regions", ())):
        for left, top, right, bottom in (box.tolist() for box in boxes):
            is_bare[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))] = False
    # Two slivers may touch at a seam of a mosaic, but come from different places. Either may have been flipped.
    (rows, columns), (red, green) = np.nonzero(is_bare), sample["image"][:2].numpy().astype(int)[:, is_bare]
    part = ndimage.label(is_bare)[0][is_bare]
    by_origin = (Counter(zip(part, green - rows, red + sense * columns, strict=True)) for sense in (-1, 1))
    return max((count for counts in by_origin for count in counts.values()), default=0)


@pytest.mark.parametrize(("task", "form"), WITH_OBJECTS)
@settings(max_examples=4)
@given(plan=PLANS, moves=st.sampled_from(list(MOVES)), has_empty_set=st.booleans())
@example(plan=CROWDED, moves="larger", has_empty_set=True)
@example(plan=Plan(1, 16, 2, False), moves="mosaic", has_empty_set=False)
def test_every_mark_is_a_target_or_an_ignored_region(task, form, plan, moves, has_empty_set):
    plan = replace(plan, has_empty_set=has_empty_set and task != "panoptic")  # whose config drops empty images
    with made_up_job(task, form, plan, is_scored=False, augment=MOVES.get(moves, [])) as (resolved, marks):
        samples = samples_of(resolved, (128, 128) if moves == "larger" else None)
    train = resolved.datasets.train
    expected = Counter(mark.name for own in marks for mark in own if mark.kind in OBJECTS)
    assert dict(zip(train.classes, train.boxes_per_class().tolist(), strict=True)) == expected
    assert not train.unlabelled().any()  # so an empty image does teach the background
    # A crop may leave a sliver of an object, under a quarter of it, which is not that object any more.
    is_cropped = plan.is_tiled or moves in ("mosaic", "paste")
    sliver = 0.25 * plan.side**2 * (1.25**2 if moves == "paste" else 1) if is_cropped else 1
    assert max(map(largest_part_taught_as_background, samples)) < sliver


def test_a_tile_inside_a_large_object_is_not_background(tiny):
    entry = write_set("set", {"0.png": photo(0, 256)}, objects=[[("bolt", (0, 0, 256, 256))]])
    resolved = Resolver()(tiny({"data": {"train": [entry]}, "tiling": {"size": 64, "whole_image": False}}))
    (sample,) = samples_of(resolved)
    assert (len(sample["instances"]), sample["ignored_regions"].tensor.tolist()) == (0, [[0, 0, 96, 96]])


def losses_and_gradients(model, samples, *layers):
    """The losses of a step, and for each layer the gradients of its outputs, call by call."""
    calls = [[] for _ in layers]

    def keep(own):
        return lambda layer, inputs, output: (output.retain_grad(), own.append(output))[0]

    hooks = [layer.register_forward_hook(keep(own)) for layer, own in zip(layers, calls, strict=True)]
    torch.manual_seed(0)
    with EventStorage():
        losses = model(samples)
        sum(losses.values()).backward()
    for hook in hooks:
        hook.remove()
    return {name: loss.item() for name, loss in losses.items()}, [[output.grad for output in own] for own in calls]


def model_for(tiny, config, overrides, batched="auto"):
    model = {"config": config, "weights": "none", "overrides": overrides}
    built = Resolver()(tiny({"model": model})).builder.build_model(torch.device("cpu")).train()
    use_batched_losses(built, batched)
    return built


TWO_STAGE = TINY_MODEL | {"MODEL.RPN.BATCH_SIZE_PER_IMAGE": 10_000, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 512}
MODELS = {
    "retinanet": ("raydet/retinanet_r18", TINY_MODEL),
    "aligned": ("raydet/aligned_r18", TINY_MODEL),
    "rotated": ("raydet/rotated_r18", TINY_MODEL),
    "fcos": ("COCO-Detection/fcos_R_50_FPN_1x.py", FCOS),
    "faster": ("raydet/faster_rcnn_r18", TWO_STAGE),
    "masks": ("raydet/mask_rcnn_r18", TWO_STAGE),
    "cascade": ("raydet/faster_rcnn_r18", TWO_STAGE | {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_no_model_learns_that_a_crowd_or_an_ignored_region_is_background(tiny, name):
    model = model_for(tiny, *MODELS[name])
    task = "rotated" if name == "rotated" else "masks"
    with made_up_job(task, "coco", Plan(3, 9, 1, False), is_scored=False) as (resolved, marks):
        samples = [sample for sample in samples_of(resolved) if sample["image_id"] == 1]
    # A flip may have moved the marks. The red channel tells each pixel's column in the file.
    is_flipped = samples[0]["image"][0, 0, 0] > 0
    regions = Boxes([mark.corners for mark in marks[1] if mark.kind not in OBJECTS])
    if is_flipped:
        regions = Boxes(regions.tensor[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1]) + torch.tensor([96, 0, 96, 0]))
    is_two_stage, pooled = hasattr(model, "roi_heads"), []
    layer = model.proposal_generator.rpn_head.objectness_logits if is_two_stage else model.head.cls_score
    for pooler in model.roi_heads.box_pooler.level_poolers if is_two_stage else ():
        pooler.register_forward_hook(lambda layer, inputs, output: pooled.append(inputs[1][:, 1:]))
    _, (gradients,) = losses_and_gradients(model, samples * 2, layer)

    finest = gradients[0][0]  # (anchor and class, row, column)
    stride = 4 if name in ("aligned", "rotated") else 8
    for left, top, right, bottom in (regions.tensor / stride).tolist():
        inside = finest[:, int(np.ceil(top)) : int(bottom), int(np.ceil(left)) : int(right)]
        assert inside.numel()
        assert (inside <= 0).all()  # a positive gradient would lower the score
    assert (finest > 0).float().mean() > 0.3
    if is_two_stage:
        first_stage = torch.cat(pooled[: len(model.roi_heads.box_pooler.level_poolers)])
        assert len(first_stage) > 50
        assert pairwise_ioa(regions, Boxes(first_stage)).max() <= 0.5


@pytest.mark.parametrize(
    ("task", "config", "overrides", "batched"),
    [
        ("masks", "raydet/mask_rcnn_r18", TINY_MODEL, "auto"),
        ("masks", "raydet/mask_rcnn_r18", TINY_MODEL, False),
        ("masks", "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml", SMALL, "auto"),
        ("keypoints", None, None, "auto"),
    ],
)
def test_an_object_with_only_a_box_trains_the_box_head_alone(tiny, task, config, overrides, batched):
    with made_up_job(task, "labelme" if config else "catalog", Plan(3, 9, 1, False), is_scored=False) as (
        resolved,
        marks,
    ):
        (sample,) = [sample for sample in samples_of(resolved) if sample["file_name"].endswith("/1.png")]
        model = (
            model_for(tiny, config, overrides, batched) if config else resolved.builder.build_model(torch.device("cpu"))
        )
    objects = sample["instances"]
    assert len(objects) == sum(mark.kind in OBJECTS for mark in marks[1])
    shape_loss = "loss_mask" if task == "masks" else "loss_keypoint"
    by_corner = {(mark.left, mark.top): mark for mark in marks[1]}
    for row, (left, top, right, _) in enumerate(objects.gt_boxes.tensor.int().tolist()):
        mark = by_corner[int(sample["image"][0, top, left:right].min()), top]  # it may have been flipped
        losses, _ = losses_and_gradients(model.train(), [sample | {"instances": objects[row]}] * 2)
        assert sum(value for name, value in losses.items() if name.startswith("loss_box_reg")) > 0
        assert (losses[shape_loss] == 0) == (mark.kind == "only a box")
