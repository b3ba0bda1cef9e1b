"""The peak bytes of live tensors in a training step of RetinaNet R50, beside stock detectron2's, in fp32 on a CPU.

`python benchmarks/class_memory.py` also compares the losses and the gradients, and measures the matching alone.
"""

import argparse
import copy

import torch
from common import bccd_job, hardware
from detectron2.utils.events import EventStorage
from live_bytes import NewTensors

from raydet.data.loader import Request, load_batches
from raydet.model.losses import matching
from raydet.model.losses.batch import collate
from raydet.model.losses.boxes import pick
from raydet.model.losses.convert import batched_class
from raydet.model.losses.dense import Assignment
from raydet.run.resolve import Resolver


def models_and_batch(classes, images, side):
    overrides = {"model.overrides.MODEL.RETINANET.NUM_CLASSES": classes}
    resolved = Resolver()(bccd_job("COCO-Detection/retinanet_R_50_FPN_1x.yaml", overrides, side))
    stock, ours = (resolved.builder.build_model(torch.device("cpu")).train() for _ in range(2))
    ours.__class__ = batched_class(ours)
    (batch,) = load_batches(resolved.datasets.train, resolved.builder.mapper(True), [Request(*[range(images)] * 2)])
    return stock, ours, batch


def step(model, batch):
    """The peak in GB with the weights, the losses, and all gradients."""
    with EventStorage(), torch.jit.optimized_execution(False), NewTensors() as new:
        losses = model(copy.deepcopy(batch))
        sum(losses.values()).backward()
    gradients = torch.cat([own.grad.flatten() for own in model.parameters() if own.grad is not None])
    peak = new.bytes.peak + sum(parameter.nbytes for parameter in model.parameters())
    return peak / 1e9, torch.stack(list(losses.values())).detach(), gradients


def compare_matching(side):
    """On 16 sparse images: one has 7 objects, and the others 2."""
    stock, ours, samples = models_and_batch(80, 16, side)
    for number, sample in enumerate(samples):
        sample["instances"] = sample["instances"][: 2 if number else 7]
    batch = collate(samples, ours)
    height, width = batch.images.shape[-2:]
    levels = stock.anchor_generator(
        [torch.empty(0, 0, -(-height // step), -(-width // step)) for step in 2 ** torch.arange(3, 8)]
    )
    anchors = torch.cat([level.tensor for level in levels])
    with NewTensors() as theirs:
        stock.label_anchors(levels, [sample["instances"] for sample in samples])
    with NewTensors() as mine:
        assigned = Assignment.of(batch, anchors, *matching.match_by_iou(ours.anchor_matcher, anchors, batch), 80)
        pick(batch.boxes, assigned.objects)  # stock's also gives each anchor's box
    print(f"Matching takes {mine.bytes.peak / theirs.bytes.peak:.2f} times stock's {theirs.bytes.peak / 1e6:.0f} MB.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--side", type=int, default=480, help="the images' short side")
options = parser.parse_args()
print(f"{hardware()}; two images of {options.side} px")
compare_matching(800)
print("| classes | stock | raydet | share | the losses differ by | the gradients differ by |")
for count in (80, 1203):
    *models, samples = models_and_batch(count, 2, options.side)
    (before, *expected), (after, *found) = (step(model, samples) for model in models)
    errors = [
        f"{(one - other).abs().max() / other.abs().max():.0e} |" for one, other in zip(found, expected, strict=True)
    ]
    print(f"| {count:,} | {before:.2f} GB | {after:.2f} GB | {after / before:.0%} |", *errors, flush=True)
