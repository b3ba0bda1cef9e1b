"""Images a second: raydet's engine beside stock detectron2, on the same model, data, batch and cores. Needs no Ray.

`bare` is the limit for a better loop: the stock model's forward and backward pass on one batch, with no loader,
optimizer or gradient exchange.
"""

import argparse
import statistics
import time
import warnings

import common
import torch
from detectron2.data import build_detection_train_loader
from detectron2.engine import AMPTrainer, CallbackHook, SimpleTrainer
from detectron2.utils.events import EventStorage
from torch.nn.parallel import DistributedDataParallel

from raydet.engine import assembly
from raydet.engine.hooks.losses import LossHook
from raydet.engine.spec import RunSpec
from raydet.model import tuning
from raydet.model.build import build_model
from raydet.preflight.resolve import Resolver

MODELS = {
    "raydet/retinanet_r18": 4,  # images for each worker
    "COCO-Detection/retinanet_R_50_FPN_1x.yaml": 2,
    "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml": 2,
}
WARM_UP = 2


def stock_optimizer(recipe, model):
    """The same algorithm as ours, as a user of train_net.py would build it."""
    from detectron2.solver import build_optimizer, get_default_optimizer_params

    if recipe.job.training.optimizer.target == "sgd":
        return build_optimizer(recipe.cfg, model)
    optimizer = torch.optim.AdamW(get_default_optimizer_params(model, weight_decay_norm=0), recipe.job.training.lr)
    optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(model.parameters(), 5) and None)
    return optimizer


def measure(device, job, kind):
    warnings.simplefilter("ignore")
    common.use_fork()
    resolved = Resolver()(job)
    recipe, ends = resolved.recipe, []

    def mark(*_):
        if device.type == "cuda":
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    if kind.startswith("raydet"):
        tuning.keep_freed_memory()
        trainer, _ = assembly.build_trainer(RunSpec(recipe, None), resolved.datasets, device)
        trainer.register_hooks([LossHook(job.training.log_every, lambda step: False)])
    else:
        model = build_model(recipe, device).train()
        loader = build_detection_train_loader(recipe.cfg)
        if kind == "stock":
            shared = DistributedDataParallel(model, broadcast_buffers=False)
            trainer = (AMPTrainer if device.type == "cuda" else SimpleTrainer)(
                shared, loader, stock_optimizer(recipe, model)
            )
    if kind == "bare":
        batch = next(iter(loader))
        with EventStorage():
            for _ in range(resolved.steps):
                model.zero_grad()
                sum(model(batch).values()).backward()
                mark()
    else:
        # Only the two ends are marked, so that a GPU is not made to wait in between.
        edges = (WARM_UP - 1, resolved.steps - 1)
        trainer.register_hooks([CallbackHook(after_step=lambda running: running.iter in edges and mark())])
        trainer.train(0, resolved.steps)
    return (
        (resolved.steps - WARM_UP) * job.training.batch_size / (ends[-1] - ends[WARM_UP - 1 if kind == "bare" else 0])
    )


def main():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--workers", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--side", type=int, default=800 if on_gpu else 240, help="the images' short side")
    parser.add_argument("--steps", type=int, default=50 if on_gpu else 4, help="timed steps of each run")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    automatic = tuning.choose_precision("auto", torch.device("cuda" if on_gpu else "cpu"))
    kinds = ["stock", *(f"raydet {precision}" for precision in dict.fromkeys([automatic, "fp32"])), "bare"]
    print(f"{common.hardware()}; {options.workers} workers, {options.side} px; images a second, median (least to most)")
    for config in options.models:
        training = {"steps": options.steps + WARM_UP, "batch_size": MODELS.get(config, 2) * options.workers, "lr": 1e-7}
        rates = {kind: [] for kind in kinds}
        for _ in range(options.rounds):
            for kind in kinds:
                precision = kind.partition(" ")[2] or "fp32"
                settings = {"training": training | {"precision": precision}, "scaling.workers": options.workers}
                job = common.bccd_job(config, settings, options.side)
                rates[kind].append(common.on_ranks(options.workers, measure, job, kind)[0])
        print(config)
        for kind, own in rates.items():
            print(
                f"  {kind:12} {common.spread(own)}  x{statistics.median(own) / statistics.median(rates['stock']):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
