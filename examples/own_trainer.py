"""A job in your own `TorchTrainer`: `python examples/own_trainer.py JOB.yaml`."""

import sys

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import raydet


def fit(job, **run_settings):
    trainer = TorchTrainer(
        raydet.train_loop(job),
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(failure_config=FailureConfig(max_failures=2), **run_settings),
    )
    return trainer.fit()


if __name__ == "__main__":
    print(fit(raydet.load_job(sys.argv[1], sys.argv[2:])).metrics)
