"""One sweep of two schedules and two rates, which first runs out of time, then searches, and is then confirmed."""

import html
import io
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray._private.state import actors

import raydet
from raydet import TrainingError
from raydet.job import jobfile
from raydet.store.sweep import SweepResult
from tests.cluster.test_sweep import leftovers
from tests.support import wandb_files
from tests.support.jobs import differing

pytestmark = pytest.mark.on_each_ray

OWN_RATE = 0.0005
RUINOUS_RATE = 0.3


@pytest.fixture(scope="module")
def out_of_time(cluster, workspace, trained):
    space = {"evaluation.schedule": [{"every": 8}, {"every": 3}], "training.lr": [OWN_RATE, RUINOUS_RATE]}
    settings = {
        "sweep": {"space": space, "scheduler": "none", "concurrency": 1},
        "model.weights": trained.folder,
        "training.lr": OWN_RATE,
        "scaling.workers": 1,
        "loggers": [],
    }
    with workspace() as tiny:
        job = tiny(settings)
        with pytest.raises(TrainingError, match="No trial"):
            raydet.sweep(jobfile.override(job, {"sweep.time_budget_minutes": 1e-9}))
        return SimpleNamespace(workspace=Path.cwd(), job=job, result=SweepResult.read("runs/run-sweep"))


@pytest.fixture(scope="module")
def searched(out_of_time, workspace):
    before = set(actors())
    with workspace(out_of_time.workspace), redirect_stdout(io.StringIO()) as printed:
        result = raydet.sweep(out_of_time.job, command="raydet sweep job.yaml")
    started = [actor["ActorClassName"] for key, actor in actors().items() if key not in before]
    return SimpleNamespace(result=result, printed=printed.getvalue(), actors_started=started)


@pytest.fixture(scope="module")
def confirmed(out_of_time, searched, workspace):
    with workspace(out_of_time.workspace):
        return raydet.sweep(jobfile.override(out_of_time.job, {"sweep.confirm": 2, "wandb.mode": "offline"}))


def test_a_sweep_with_no_time_left_trains_nothing(out_of_time):
    assert out_of_time.result.steps_trained == 0


def test_the_trials_use_one_worker_in_turn(searched):
    assert searched.actors_started.count("RayTrainWorker") == 1


def test_schedules_share_a_training(searched):
    assert [trial.step for trial in searched.result.trials] == [8, 8, 8, 8]
    assert searched.result.steps_trained == 2 * 8


def test_a_trial_that_shared_a_training_ends_as_it_would_have_alone(searched, scoring):
    follower = next(trial for trial in searched.result.ranked if trial.trained_with)
    alone = raydet.train(scoring(follower.values))
    assert differing(alone.folder, searched.result.folder_of(follower)) == []
    assert follower.score == alone.best.value > 1
    assert follower.evaluations == alone.evaluations


def test_the_leader_of_a_search_is_unconfirmed(searched):
    assert searched.result.best.values["training.lr"] == OWN_RATE
    assert searched.result.verdict.outcome == "unconfirmed"


def test_a_search_prints_the_command_that_confirms_it(searched):
    assert "`raydet sweep job.yaml sweep.budget=18`" in searched.printed


def test_confirming_later_keeps_the_trials_of_the_search(searched, confirmed):
    scores = {trial.name: trial.score for trial in searched.result.trials}
    assert {trial.name: trial.score for trial in confirmed.trials} == scores


def test_confirmation_uses_fresh_seeds(confirmed):
    assert {trial.values["seed"] for trial in confirmed.confirmation} == {1, 2}


def test_the_second_leader_is_another_training_and_not_another_schedule(confirmed):
    assert RUINOUS_RATE in [trial.values.get("training.lr") for trial in confirmed.confirmation]


def test_a_schedule_that_leads_is_confirmed_on_the_training_of_the_jobs_own_values(confirmed):
    is_shared = any(trial.trained_with for trial in confirmed.confirmation)
    assert is_shared == (not confirmed.best.is_own)


def test_where_no_leader_is_better_best_yaml_has_the_jobs_own_values(confirmed):
    best = raydet.load_job(Path(confirmed.folder, "best.yaml"))
    assert confirmed.verdict.outcome == "no_difference"
    assert (best.training.lr, best.evaluation.schedule.every, best.seed) == (OWN_RATE, 250, 0)


def test_the_verdict_is_stored(confirmed):
    assert SweepResult.read(confirmed.folder).verdict == confirmed.verdict


def test_the_verdict_is_in_wandb(confirmed):
    summaries = [record["summary"]["update"] for record in wandb_files.records(confirmed.folder) if "summary" in record]
    assert confirmed.verdict.text in [summary.get("verdict") for summary in summaries]


def test_the_verdict_is_in_the_report(confirmed):
    assert confirmed.verdict.text in html.unescape(Path(confirmed.folder, "report.html").read_text())


def test_a_confirmed_sweep_leaves_nothing_on_the_cluster(confirmed, cluster):
    assert leftovers(cluster) == []
