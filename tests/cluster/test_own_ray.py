"""raydet inside a user's own TorchTrainer and Tuner, and what Ray's own callbacks hear."""

import json
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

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
from tests.support.jobs import TOY, column, differing, hook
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


@pytest.fixture(scope="module")
def with_callback(cluster, workspace):
    with workspace() as tiny:
        job = tiny(TOY | SETTINGS | {"scaling.workers": 1, "checkpoint.keep": 9})
        result = raydet.train(job, callbacks=[train_callback(Path("heard").absolute())])
        return SimpleNamespace(result=result, heard=heard("heard"))


def test_a_train_callback_hears_every_evaluation(with_callback):
    losses = column(with_callback.result.folder, "total_val_loss")
    without_checkpoint = [(step, loss) for step, loss, is_there in with_callback.heard if not is_there]
    assert without_checkpoint == [(4, losses[4]), (8, losses[8])]


def test_a_train_callback_is_given_checkpoints_that_exist(with_callback):
    assert {5, 12} <= {step for step, _, is_there in with_callback.heard if is_there} <= {5, 10, 12}


def test_rays_result_has_the_last_metrics(with_callback):
    result = with_callback.result
    assert isinstance(result.ray_result, ray.train.Result)
    assert result.ray_result.metrics == {**result.metrics, "step": 12}


def test_rays_checkpoint_is_the_one_in_the_run_folder(with_callback):
    state = Path(with_callback.result.ray_result.checkpoint.path, "state.pt")
    assert state in Path(with_callback.result.folder).glob("checkpoints/step-00000012-*/state.pt")


def test_ray_keeps_no_index_among_the_checkpoints(with_callback):
    """An outage of the storage while Ray writes one would end the run."""
    assert list(Path(with_callback.result.folder, "checkpoints").glob("*.json")) == []


def test_train_loop_checks_the_job_before_there_is_a_trainer(tiny):
    with pytest.raises(InputError, match=r"absent\.json does not exist"):
        raydet.train_loop(tiny({"data.train.0.path": "absent.json"}))


@pytest.fixture(scope="module")
def retried(cluster, workspace, trained):
    """A user's TorchTrainer, one of whose two workers is killed after step 8."""
    with workspace() as tiny:
        here = Path.cwd()
        kill = hook("Signal", step=8, rank=1, marker=str(here / "killed"))
        job = tiny(SETTINGS | {"model.weights": trained.folder, "training.lr": 0.0005, "hooks": [kill]})
        settings = {"storage_path": str(here / "ray"), "callbacks": [train_callback(here / "heard")]}
        # On the main thread, Ray would leave its Ctrl-C handler behind, and with it its controller.
        result = Background(lambda: own_trainer.fit(job, **settings)).result()
        assert Path("killed").exists()
        return SimpleNamespace(folder=job.folder, ray_result=result, heard=heard("heard"))


def test_a_users_trainer_retries_and_ends_with_the_weights_of_an_unbroken_run(retried, scoring):
    assert differing(retried.folder, train_on_ranks(scoring(SETTINGS), 2)) == []


def test_a_users_trainer_hears_every_evaluation(retried):
    assert {4, 8, 12} <= {step for step, _, _ in retried.heard}


def test_a_users_trainer_returns_the_runs_score(retried):
    assert retried.ray_result.metrics["bbox/AP"] == RunResult.read(retried.folder).metrics["bbox/AP"] > 1


def test_the_checkpoint_of_a_users_trainer_points_to_ours(retried):
    pointer = json.loads(Path(retried.ray_result.checkpoint.path, "checkpoint.json").read_text())
    assert Path(pointer["checkpoint"], "state.pt").exists()


def test_a_users_trainer_leaves_a_report(retried):
    assert Path(retried.folder, "report.html").exists()


@pytest.fixture(scope="module")
def tuned(cluster, workspace):
    """A user's Tuner, whose ASHA tries the rates 0.005 and 1e-7."""
    settings = {
        "scaling.workers": 1,
        "scaling.cpus_per_worker": 2,  # of the cluster's three, so that one trial runs at a time
        "training.steps": 30,
        "validation_loss.every": 30,
        "wandb.mode": "offline",
        "sweep.rungs": [10, 20],
    }
    record = Record()
    with workspace() as tiny:
        run_settings = {"storage_path": os.path.abspath("ray"), "callbacks": [record]}
        grid = own_tuner.fit(tiny(settings), "total_val_loss", "min", **run_settings)
    return SimpleNamespace(grid=grid, heard=record.results, stopped_folder=grid[1].metrics["folder"])


def test_a_users_tuner_hears_each_rung_until_it_stops_the_trial(tuned):
    assert tuned.heard == [(0.005, 1, 10), (0.005, 2, 20), (0.005, 3, 30), (1e-7, 1, 10)]


def test_a_users_tuner_finds_the_good_rate(tuned):
    assert tuned.grid.get_best_result().config == {"training.lr": 0.005}


def test_a_trial_that_a_users_tuner_stops_finishes_its_folder(tuned):
    assert RunResult.read(tuned.stopped_folder).reason == "scheduler"
    assert {"model_final.pth", "report.html"} <= set(os.listdir(tuned.stopped_folder))


def test_a_trial_that_a_users_tuner_stops_finishes_its_wandb_run(tuned):
    assert any("exit" in record for record in wandb_files.records(tuned.stopped_folder))


def test_a_users_tuner_leaves_nothing_on_the_cluster(tuned, cluster):
    assert leftovers(cluster) == []


UNLABELLED = {"data.train.1.unlabelled": ["cross"]}


@pytest.fixture(scope="module")
def hyperband(cluster, workspace):
    """Its first bracket lets two trials finish. The second pauses the other two at the first rung, and halves them."""
    settings = {
        "sweep": {"space": {"training.lr": [0.001, 0.002, 0.003, 0.004]}, "rungs": [3, 6], "concurrency": 1},
        "scaling.workers": 1,
        "validation_loss.every": 8,
        # The job wants the opposite of what the scheduler wants, so that it shows which of them is heeded where.
        "evaluation.best": {"metric": "val_loss_cls", "mode": "max"},
    }
    scheduler = HyperBandScheduler(
        metric="total_val_loss", mode="min", max_t=2, reduction_factor=2, stop_last_trials=False
    )
    record = Record()
    with workspace() as tiny:
        result = raydet.sweep(tiny(settings | UNLABELLED), scheduler=scheduler, callbacks=[record])
    losses = {rung.trial: rung.heard for rung in result.rungs if rung.step == 3}
    better, worse = sorted(result.trials[2:], key=lambda trial: losses[trial.name])
    return SimpleNamespace(result=result, heard=record.results, better=better, worse=worse)


@pytest.mark.on_each_ray
def test_hyperband_stops_the_trial_that_is_worse_by_its_own_metric(hyperband):
    trials = [*hyperband.result.trials[:2], hyperband.better, hyperband.worse]
    assert [(trial.status, trial.step) for trial in trials] == [("finished", 8)] * 3 + [("stopped", 3)]


@pytest.mark.on_each_ray
def test_a_tune_callback_hears_each_rung_once_although_trials_are_paused(hyperband):
    assert Counter(step for _, _, step in hyperband.heard) == {3: 4, 6: 3, 8: 3}


@pytest.mark.on_each_ray
def test_tunes_results_are_ranked_by_the_jobs_metric(hyperband):
    result = hyperband.result
    highest = max(result.trials, key=lambda trial: [*column(result.folder_of(trial), "val_loss_cls").values()][-1])
    assert isinstance(result.ray_results, tune.ResultGrid)
    assert result.ray_results.get_best_result().config["training.lr"] == highest.values["training.lr"]


@pytest.mark.on_each_ray
def test_pausing_changes_no_weight(hyperband, tiny):
    for trial in (hyperband.result.trials[0], hyperband.better):
        alone = raydet.train(tiny({"name": trial.name} | UNLABELLED | trial.values))
        assert differing(alone.folder, hyperband.result.folder_of(trial)) == []


@pytest.mark.on_each_ray
def test_trials_heed_the_classes_that_a_set_leaves_unlabelled(hyperband, tiny):
    all_labelled = raydet.train(tiny(hyperband.better.values))
    assert differing(all_labelled.folder, hyperband.result.folder_of(hyperband.better))


@pytest.mark.on_each_ray
def test_paused_trials_leave_nothing_on_the_cluster(hyperband, cluster):
    assert leftovers(cluster) == []


def test_synchronous_pbt_goes_on_when_the_trial_that_it_waits_for_fails(toy):
    sweep = {"space": {"hooks": [[], [hook("Fail", step=1)]]}, "rungs": [4], "concurrency": 1}
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=1, custom_explore_fn=dict, synch=True, log_config=False
    )
    result = raydet.sweep(toy({"scaling.workers": 1, "sweep": sweep}), scheduler=scheduler)
    assert [(trial.status, trial.step) for trial in result.trials] == [("finished", 8), ("failed", 1)]
