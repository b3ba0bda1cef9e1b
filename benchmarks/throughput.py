"""Images a second: raydet's engine beside stock detectron2, on the same model, data, batch and cores. Needs no Ray.

`bare` is the limit for a better loop: the stock model's forward and backward pass on one batch, with no loader,
optimizer or gradient exchange.
"""

import argparse
import json
import statistics
import time
import warnings
from pathlib import Path
from resource import RUSAGE_SELF, getrusage

import common
import numpy as np
import torch
from detectron2.data import build_detection_train_loader
from detectron2.engine import AMPTrainer, CallbackHook, SimpleTrainer
from detectron2.utils.events import EventStorage
from torch.nn.parallel import DistributedDataParallel

from raydet.data import datasets
from raydet.data.requirements import DataRequirements
from raydet.engine import assembly
from raydet.engine.hooks.losses import LossHook
from raydet.engine.spec import RunSpec
from raydet.evaluation.truth import coco_annotations
from raydet.job import jobfile
from raydet.model.speed import tuning
from raydet.run.resolve import Resolver
from raydet.utils import private

MODELS = {
    "raydet/retinanet_r18": 4,  # images for each worker
    "raydet/aligned_r18": 4,
    "COCO-Detection/retinanet_R_50_FPN_1x.yaml": 2,
    "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml": 2,
    "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml": 2,
}
WARM_UP = 10 if torch.cuda.is_available() else 2
VARIANTS = {
    "raydet-fp32": {"precision": "fp32"},
    "raydet-compiled": {"compile": True},
}


def stock_optimizer(job, cfg, model):
    """What a user of train_net.py would build: the config's SGD, or AdamW for a preset, as detectron2 has no Muon."""
    from detectron2.solver import build_optimizer, get_default_optimizer_params

    if job.training.optimizer.target == "sgd":
        return build_optimizer(cfg, model)
    optimizer = torch.optim.AdamW(get_default_optimizer_params(model, weight_decay_norm=0), job.training.lr)
    optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(model.parameters(), 5) and None)
    return optimizer


def measure(device, job, kind):
    warnings.simplefilter("ignore")
    common.use_fork()
    resolved = Resolver()(job)
    builder, ends = resolved.builder, []

    def mark(*_):
        if device.type == "cuda":
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    if kind.startswith("raydet"):
        tuning.keep_freed_memory()
        trainer, _ = assembly.build_trainer(
            RunSpec(resolved.job, resolved.builder, resolved.traits), resolved.datasets, device
        )
        trainer.register_hooks([LossHook(job.training.log_every, lambda step: False)])
    else:
        model = builder.build_model(device).train()
        loader = build_detection_train_loader(builder.cfg)
        if kind == "stock":
            shared = DistributedDataParallel(model, broadcast_buffers=False)
            trainer = (AMPTrainer if device.type == "cuda" else SimpleTrainer)(
                shared, loader, stock_optimizer(resolved.job, builder.cfg, model)
            )
    if kind == "bare":
        batch = next(iter(loader))
        with EventStorage():
            for _ in range(resolved.steps):
                model.zero_grad()
                with torch.autocast("cuda", enabled=device.type == "cuda"):
                    losses = model(batch)
                sum(losses.values()).backward()
                mark()
    else:
        # Only the two ends are marked, so that a GPU is not made to wait in between.
        edges = (WARM_UP - 1, resolved.steps - 1)
        trainer.register_hooks([CallbackHook(after_step=lambda running: running.iter in edges and mark())])
        trainer.train(0, resolved.steps)
    seconds = ends[-1] - ends[WARM_UP - 1 if kind == "bare" else 0]
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else 1024 * getrusage(RUSAGE_SELF).ru_maxrss
    return (resolved.steps - WARM_UP) * job.training.batch_size / seconds, peak / 2**30


def with_masks(job):
    """BCCD has boxes alone, so each cell's mask is the ellipse in its box."""
    records = datasets.load(job.data, DataRequirements()).train
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    circle = (np.stack([np.cos(angles), np.sin(angles)], 1) + 1) / 2
    annotations = [
        own | {"segmentation": [(circle * own["bbox"][2:] + own["bbox"][:2]).ravel().tolist()]}
        for own in coco_annotations(records, shapes=False)
    ]
    sizes = enumerate(records.images.size.tolist())
    images = [
        {"id": index, "file_name": records.file(index), "height": size[0], "width": size[1]} for index, size in sizes
    ]
    categories = [{"id": label, "name": name} for label, name in enumerate(records.classes)]
    file = Path(job.storage, "masks.json")
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return jobfile.override(job, {"data": {"train": [{"path": str(file)}]}})


def main():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--workers", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--side", type=int, default=800 if on_gpu else 240, help="the images' short side")
    parser.add_argument("--steps", type=int, default=40 if on_gpu else 4, help="timed steps of each run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--images", type=int, default=8 if on_gpu else None, help="for each worker")
    parser.add_argument("--classes", type=int, help="of a one-stage model, such as LVIS's 1203; BCCD has three")
    parser.add_argument("--kinds", nargs="+", choices=["stock", "raydet", *VARIANTS, "bare"])
    options = parser.parse_args()
    kinds = options.kinds or ["stock", "raydet", *["raydet-fp32"] * (not on_gpu and private.cpu_has_bf16()), "bare"]
    print(f"{common.hardware()}; {options.workers} workers, {options.side} px; images a second, median (least to most)")
    for config in options.models:
        batch_size = (options.images or MODELS.get(config, 2)) * options.workers
        training = {"steps": options.steps + WARM_UP, "batch_size": batch_size, "lr": 1e-7}
        results = {kind: [] for kind in kinds}
        for _ in range(options.rounds):
            for kind in kinds:
                settings = {"training": training | VARIANTS.get(kind, {}), "scaling.workers": options.workers}
                if options.classes:
                    settings["model.overrides.MODEL.RETINANET.NUM_CLASSES"] = options.classes
                job = common.bccd_job(config, settings, options.side)
                job = with_masks(job) if "mask" in config else job
                results[kind].append(common.on_ranks(options.workers, measure, job, kind)[0])
        print(config)
        first = statistics.median(rate for rate, _ in results[kinds[0]])
        for kind, own in results.items():
            rates, peaks = zip(*own, strict=True)
            ratio = statistics.median(rates) / first
            print(f"  {kind:17} {common.spread(rates)}  x{ratio:.2f}  peak {max(peaks):.1f} GiB", flush=True)


if __name__ == "__main__":
    main()
