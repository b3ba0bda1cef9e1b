import os
import sys

import torch
from detectron2.engine import defaults
from torch.nn.parallel import DistributedDataParallel

from raydet.data import demo
from tests.support import wandb_files
from tests.support.manual import blocks
from tests.support.ranks import on_ranks


def test_the_manuals_default_trainer_runs_on_two_ranks_without_ray(tmp_path):
    (code,) = blocks("docs/guides/plain-detectron2.md", "python")
    demo.draw_dataset(tmp_path / "datasets/demo", dict.fromkeys(demo.IMAGE_COUNTS, 6))

    def run():
        os.chdir(tmp_path)
        # Stock detectron2 gives DDP a GPU's number, even on CPUs.
        defaults.create_ddp_model = lambda model, **options: DistributedDataParallel(model, **options)
        names = {"__name__": "__main__"}
        exec(code, names)
        storage = names["trainer"].storage
        steps = {name: [at + 1 for _, at in storage.history(name).values()] for name in ("total_val_loss", "bbox/AP")}
        return steps, names["trainer"].loader.size_at(1), "ray" in sys.modules

    assert on_ranks(2, run) == [({"total_val_loss": [5, 10, 15, 20], "bbox/AP": [10, 16, 18, 20]}, (96, 96), False)] * 2
    assert "model" in torch.load("output/model_best.pth")
    logged = wandb_files.history(wandb_files.records("output"))
    assert [row["step"] for row in logged if "bbox/AP" in row] == [10, 16, 18, 20]
