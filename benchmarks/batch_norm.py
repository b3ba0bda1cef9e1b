"""What it costs on BCCD when BatchNorm sees few images at a time: `python benchmarks/batch_norm.py`. Needs no Ray."""

import argparse

import common
import torch

from raydet.engine import session
from raydet.engine.control import Link
from raydet.run.resolve import Resolver
from raydet.run.start import start_run
from raydet.store.result import RunResult

# The workers and their passes, for a step of 8 images. One worker's 8 passes are what 8 workers would see unshared.
SETTINGS = {"1 worker": (1, 1), "2 workers": (2, 1), "8 workers": (8, 1), "not shared": (1, 8)}


def train(device, spec, datasets):
    torch.set_num_threads(1)
    session.train(spec, datasets, device, Link())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=list(SETTINGS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=120)
    options = parser.parse_args()
    print(common.hardware())
    for name in options.settings:
        (workers, passes), scores = SETTINGS[name], []
        for seed in options.seeds:
            model = common.preset_at("aligned_r18", 128)
            model["overrides"]["DATALOADER.NUM_WORKERS"] = 0
            settings = {"model": model, "seed": seed, "scaling.workers": workers}
            job = common.bccd_job(
                model["config"],
                settings | {"training": {"steps": options.steps, "batch_size": 8, "accumulate": passes}},
            )
            resolved = Resolver()(job)
            spec = start_run(resolved)
            common.on_ranks(workers, train, spec, resolved.datasets)
            scores.append(RunResult.read(job.folder).best.value)
        print(f"| {name} | {8 // (workers * passes)} | {common.mean_and_range(scores)} |", flush=True)


if __name__ == "__main__":
    main()
