"""A job in your own `Tuner`, with ASHA: `python examples/own_tuner.py JOB.yaml`."""

import sys

from ray import tune
from ray.tune.schedulers import ASHAScheduler

import raydet


def fit(job, metric="bbox/AP", mode="max", **run_settings):
    scheduler = ASHAScheduler(reduction_factor=2)  # it counts training_iteration, which is the rung's number
    tuner = tune.Tuner(
        raydet.trainable(job),
        param_space={"training.lr": tune.grid_search([0.005, 1e-7])},
        tune_config=tune.TuneConfig(metric=metric, mode=mode, scheduler=scheduler, reuse_actors=True),
        run_config=tune.RunConfig(**run_settings),
    )
    return tuner.fit()


if __name__ == "__main__":
    print(fit(raydet.load_job(sys.argv[1], sys.argv[2:])).get_best_result().config)
