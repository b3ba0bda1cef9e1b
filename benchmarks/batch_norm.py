"""What it costs on BCCD when BatchNorm sees few images at a time: `python benchmarks/batch_norm.py`. Needs no Ray."""

import argparse
from unittest import mock

import common
import torch

from raydet.engine import session
from raydet.preflight import run_folder
from raydet.preflight.resolve import Resolver
from raydet.preflight.try_out import try_out
from raydet.store.result import RunResult

# The workers, and whether they may share their statistics. Each step has 8 images.
SETTINGS = {"1 worker": (1, True), "2 workers": (2, True), "8 workers": (8, True), "8 workers, not shared": (8, False)}


def train(device, spec, datasets, shares):
    torch.set_num_threads(1)
    with mock.patch("raydet.model.shared_norm.FEWEST_IMAGES", 4 if shares else 1):
        session.train(spec, datasets, device, common.NoLink())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=list(SETTINGS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=120)
    options = parser.parse_args()
    print(common.hardware())
    for name in options.settings:
        (workers, shares), scores = SETTINGS[name], []
        for seed in options.seeds:
            model = common.preset_at("aligned_r18", 128)
            model["overrides"]["DATALOADER.NUM_WORKERS"] = 0
            settings = {"model": model, "seed": seed, "scaling.workers": workers}
            job = common.bccd_job(model["config"], settings | {"training": {"steps": options.steps, "batch_size": 8}})
            resolved = Resolver()(job)
            spec = run_folder.open_run(resolved, try_out(resolved, lambda note: None))
            common.on_ranks(workers, train, spec, resolved.datasets, shares)
            scores.append(RunResult.read(job.folder).best.value)
        print(f"| {name} | {8 // workers} | {common.mean_and_range(scores)} |", flush=True)


if __name__ == "__main__":
    main()
