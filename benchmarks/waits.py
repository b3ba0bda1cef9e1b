"""How often a forward pass would make the host wait for a GPU, and how many operators it runs.

`python benchmarks/waits.py` counts both on a CPU, outside NMS and ROIAlign, for stock detectron2 and for raydet.
"""

import argparse
from contextlib import ExitStack
from unittest import mock

import torch
import torchvision
from detectron2.layers import ROIAlign
from detectron2.utils.events import EventStorage
from torch.utils._python_dispatch import TorchDispatchMode

# Each needs a value from the device: to return it, or to know the shape of its result.
WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "repeat_interleave", "is_nonzero", "equal")


class Counts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = self.operators = self.excluded = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__.partition(".")[0]
        if not self.excluded and name != "nms":
            self.operators += 1
            has_mask = name in ("index", "index_put", "index_put_") and any(
                index is not None and index.dtype == torch.bool for index in args[1]
            )
            # torch turns an assignment of one number through a mask into masked_fill.
            self.waits += name in WAITING or (has_mask and (name == "index" or args[2].numel() > 1))
        return operator(*args, **(kwargs or {}))

    def excluding(self, function):
        def call(*arguments):
            self.excluded += 1
            try:
                return function(*arguments)
            finally:
                self.excluded -= 1

        return call

    def waiting(self, function):
        def call(*arguments):
            self.waits += not self.excluded
            return function(*arguments)

        return call


def count_step(model, batch):
    """The counts of one forward pass in training."""
    counts = Counts()
    replaced = [(module, "forward", counts.excluding) for module in model.modules() if isinstance(module, ROIAlign)]
    replaced += [(torchvision.ops.boxes, "batched_nms", counts.excluding)]
    replaced += [(torch.Tensor, name, counts.waiting) for name in ("cpu", "tolist")]
    with ExitStack() as stack, EventStorage(), torch.no_grad(), torch.jit.optimized_execution(False):
        for owner, name, wrap in replaced:
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        with counts:
            model(batch)
    return counts


def main():
    from common import bccd_job

    from raydet.data.loader import Request, load_batches
    from raydet.job import jobfile
    from raydet.model.losses.convert import use_batched_losses
    from raydet.run.resolve import Resolver

    fcos = {"model.pixel_std": [57.4] * 3, "dataloader.train.mapper.augmentations.0.short_edge_length": [160]}
    print("| model | images | stock: waits | operators | raydet: waits | operators |")
    for name in ("retinanet_R_50_FPN_1x.yaml", "fcos_R_50_FPN_1x.py", "faster_rcnn_R_50_FPN_1x.yaml"):
        job = bccd_job(f"COCO-Detection/{name}", {"training.channels_last": False}, side=160)
        resolved = Resolver()(jobfile.override(job, {"model.overrides": fcos}) if "fcos" in name else job)
        builder, device = resolved.builder, torch.device("cpu")
        stock, ours = builder.build_model(device).train(), builder.ready_model(None, device, "fp32").train()
        use_batched_losses(ours, job.training.batched_losses)
        (batch,) = load_batches(resolved.datasets.train, builder.mapper(True), [Request(range(16), range(16))])
        count_step(ours, batch[:1])
        for images in (2, 16):
            counts = [count_step(model, batch[:images]) for model in (stock, ours)]
            print(f"| {name} | {images} |", *(f"{own.waits} | {own.operators:,} |" for own in counts), flush=True)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
