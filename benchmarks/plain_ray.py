"""What one writes without raydet: a TorchTrainer around detectron2's SimpleTrainer, and a Tuner around that.

latency.py runs it.
"""

import argparse
import os
import tempfile

os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo", "RAY_USAGE_STATS_ENABLED": "0"}

import ray
from ray import train, tune
from ray.train.torch import TorchTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mode", choices=["train", "sweep"])
parser.add_argument("config", help="a run's config.yaml")
parser.add_argument("clock", help="the file that gets the time of each step")
options = parser.parse_args()
BCCD = os.path.join(os.environ["RAYDET_DATA"], "bccd")


def loop():
    import time

    import torch
    from detectron2.config import get_cfg
    from detectron2.data import DatasetMapper, build_detection_train_loader
    from detectron2.engine import CallbackHook, SimpleTrainer
    from detectron2.modeling import build_model

    import raydet.model  # noqa: F401  the backbone
    from raydet.data import readers
    from raydet.job.schema import Dataset

    def note(trainer):
        if torch.distributed.get_rank() == 0:
            with open(options.clock, "a") as log:
                print(trainer.iter + 1, time.time(), file=log)

    cfg = get_cfg()
    cfg.merge_from_file(options.config)
    records = list(readers.read(Dataset(path=BCCD, split="train"), "bccd").records)
    loader = build_detection_train_loader(
        records, mapper=DatasetMapper(cfg, True), total_batch_size=cfg.SOLVER.IMS_PER_BATCH, num_workers=1
    )
    model = torch.nn.parallel.DistributedDataParallel(build_model(cfg), broadcast_buffers=False)
    trainer = SimpleTrainer(model, loader, torch.optim.AdamW(model.parameters()))
    trainer.register_hooks([CallbackHook(after_step=note)])
    trainer.train(0, cfg.SOLVER.MAX_ITER)


def fit(config=None):
    storage = train.RunConfig(storage_path=tempfile.mkdtemp())
    TorchTrainer(loop, scaling_config=train.ScalingConfig(num_workers=2), run_config=storage).fit()


ray.init()
if options.mode == "train":
    fit()
else:
    tune.Tuner(
        tune.with_resources(fit, {"memory": 2**20}),
        param_space={"seed": tune.grid_search([0, 1, 2])},
        tune_config=tune.TuneConfig(max_concurrent_trials=1),
        run_config=tune.RunConfig(storage_path=tempfile.mkdtemp()),
    ).fit()
