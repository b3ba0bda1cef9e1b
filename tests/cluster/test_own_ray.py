"""raydet inside a user's own TorchTrainer and Tuner, and what Ray's own callbacks hear."""

import json
import os
from pathlib import Path

import pytest
import ray.train
from ray import tune
from ray.tune.logger import LoggerCallback
from ray.tune.schedulers import HyperBandScheduler, PopulationBasedTraining

import raydet
from examples import own_trainer, own_tuner
from raydet import InputError
from raydet.store.result import RunResult
from raydet.utils.background import Background
from tests.cluster.test_sweep import leftovers
from tests.support import wandb_files
from tests.support.jobs import column, differing, hook
from tests.support.ranks import train_on_ranks

pytestmark = pytest.mark.usefixtures("cluster")


def train_callback(file):
    class Record(ray.train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            with open(file, "a") as lines:
                is_there = checkpoint and bool(os.listdir(checkpoint.path))
                print(json.dumps([metrics[0]["step"], metrics[0].get("total_val_loss"), is_there]), file=lines)

    return Record()


def heard(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


class Record(LoggerCallback):
    def __init__(self):
        self.results = []

    def log_trial_result(self, iteration, trial, result):
        self.results.append((trial.config["training.lr"], result["training_iteration"], result["step"]))


SETTINGS = {"training.steps": 12, "evaluation.schedule.every": 4, "validation_loss.every": 4, "checkpoint.every": 5}


def test_a_train_callback_hears_every_evaluation_and_the_checkpoints(toy, tmp_path):
    job = toy(SETTINGS | {"scaling.workers": 1, "checkpoint.keep": 9})
    result = raydet.train(job, callbacks=[train_callback(tmp_path / "heard")])
    losses = column(result.folder, "total_val_loss")
    assert [line for line in heard("heard") if not line[2]] == [[4, losses[4], None], [8, losses[8], None]]
    assert {5, 12} <= {step for step, _, is_there in heard("heard") if is_there} <= {5, 10, 12}
    assert isinstance(result.ray_result, ray.train.Result)
    assert result.ray_result.metrics == {**result.metrics, "step": 12}
    assert Path(result.ray_result.checkpoint.path, "state.pt").is_relative_to(result.folder)
    assert list(Path(result.folder, "checkpoints").glob("*.json")) == []  # an index, which an outage would make fatal


def test_a_users_trainer_retries_from_our_checkpoint_and_ends_as_our_own_does(scoring, tmp_path):
    with pytest.raises(InputError, match=r"absent\.json does not exist"):
        raydet.train_loop(scoring({"data.train.0.path": "absent.json"}))
    job = scoring(SETTINGS | {"hooks": [hook("Signal", step=8, rank=1, marker=str(tmp_path / "killed"))]})
    settings = {"storage_path": str(tmp_path / "ray"), "callbacks": [train_callback(tmp_path / "heard")]}
    # On the main thread, Ray would leave its Ctrl-C handler behind, and with it its controller.
    result = Background(lambda: own_trainer.fit(job, **settings)).result()
    assert Path("killed").exists()
    assert differing(job.folder, train_on_ranks(scoring(SETTINGS | {"name": "whole"}), 2)) == []
    assert {4, 8, 12} <= {line[0] for line in heard("heard")}
    assert result.metrics["bbox/AP"] == RunResult.read(job.folder).metrics["bbox/AP"] > 1
    assert Path(
        json.loads(Path(result.checkpoint.path, "checkpoint.json").read_text())["checkpoint"], "state.pt"
    ).exists()
    assert Path(job.folder, "report.html").exists()


def test_a_users_tuner_stops_a_trial_at_a_rung_and_leaves_it_whole(tiny, tmp_path, cluster):
    # Two of the cluster's three CPUs, so that one trial runs at a time.
    settings = {
        "scaling.workers": 1,
        "scaling.cpus_per_worker": 2,
        "training.steps": 30,
        "validation_loss.every": 30,
        "wandb.mode": "offline",
    }
    job, record = tiny(settings | {"sweep.rungs": [10, 20]}), Record()
    results = own_tuner.fit(job, "total_val_loss", "min", storage_path=str(tmp_path / "ray"), callbacks=[record])
    assert record.results == [(0.005, 1, 10), (0.005, 2, 20), (0.005, 3, 30), (1e-7, 1, 10)]
    assert results.get_best_result().config == {"training.lr": 0.005}
    stopped = results[1].metrics["folder"]
    assert RunResult.read(stopped).reason == "scheduler"
    assert {"model_final.pth", "report.html"} <= set(os.listdir(stopped))
    assert any("exit" in line for line in wandb_files.records(stopped))
    assert leftovers(cluster) == []


@pytest.mark.on_each_ray
def test_hyperband_pauses_trials_hears_its_own_metric_and_changes_no_weight(tiny, cluster):
    # Its first bracket lets two trials finish. The second halves the other two at the first rung.
    settings = {"scaling.workers": 1, "validation_loss.every": 8, "sweep.concurrency": 1, "sweep.rungs": [3, 6]}
    unlabelled = {"data.train.1.unlabelled": ["cross"]}
    job = tiny(settings | unlabelled | {"sweep.space": {"training.lr": [0.001, 0.002, 0.003, 0.004]}})
    scheduler = HyperBandScheduler(
        metric="total_val_loss", mode="min", max_t=2, reduction_factor=2, stop_last_trials=False
    )
    result = raydet.sweep(job, scheduler=scheduler, callbacks=[record := Record()])
    losses = {rung.trial: rung.heard for rung in result.rungs if rung.step == 3}
    better, worse = sorted(result.trials[2:], key=lambda trial: losses[trial.name])
    assert [trial.status for trial in (*result.trials[:2], better, worse)] == ["finished"] * 3 + ["stopped"]
    assert (worse.step, len(record.results)) == (3, 3 * 3 + 1)
    assert isinstance(result.ray_results, tune.ResultGrid)
    assert result.ray_results.get_best_result().config["training.lr"] in (0.001, 0.002, 0.003, 0.004)
    for trial in (result.trials[0], better):
        alone = raydet.train(tiny({"name": trial.name, **unlabelled, **trial.values}))
        assert differing(alone.folder, Path(result.folder, trial.name)) == []
    assert differing(raydet.train(tiny(better.values)).folder, alone.folder)  # so the trials did heed `unlabelled`
    assert leftovers(cluster) == []


def test_synchronous_pbt_goes_on_when_the_trial_that_it_waits_for_fails(toy):
    sweep = {"space": {"hooks": [[], [hook("Fail", step=1)]]}, "rungs": [4], "concurrency": 1}
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=1, custom_explore_fn=dict, synch=True, log_config=False
    )
    result = raydet.sweep(toy({"scaling.workers": 1, "sweep": sweep}), scheduler=scheduler)
    assert [(trial.status, trial.step) for trial in result.trials] == [("finished", 8), ("failed", 1)]
