"""Sweeps with a budget, on real Ray Tune. The toy model's loss falls faster with a higher rate."""

import io
import shutil
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest

import raydet
from raydet.data.demo import draw_dataset
from raydet.job import jobfile
from raydet.store.sweep import SweepResult
from tests.cluster.test_sweep_resume import kill_when
from tests.support.jobs import TOY, differing

BY_LOSS = {
    "validation_loss": {"every": 8, "batch_size": 1},
    "evaluation.best.metric": "total_val_loss",
    "scaling.workers": 1,
    "loggers": [],
}


@pytest.fixture(scope="module")
def raced(cluster, workspace):
    """It is killed in its search and again in its race. The grid lacks the job's own rate."""
    with workspace() as tiny:
        sweep = {"space": {"training.lr": [0.001, 0.01, 0.05]}, "budget": 20, "concurrency": 1}
        draw_dataset(Path("more"), {("studio", "train"): 16, ("studio", "val"): 40})  # a verdict needs many images
        sets = {role: [{"path": f"more/studio_{role}.json"}] for role in ("train", "val")}
        job = tiny(TOY | BY_LOSS | {"data": sets, "sweep": sweep})
        Path("sweep.yaml").write_text(jobfile.dump_job(job))
        kill_when(Path("runs/run-sweep/trial-001/run.json").exists, cluster)
        kill_when(Path("runs/run-sweep/confirm-001/run.json").exists, cluster)
        killed = SweepResult.read("runs/run-sweep")
        with redirect_stdout(io.StringIO()) as printed:
            result = raydet.sweep(job)
        printed = " ".join(printed.getvalue().split())
        return SimpleNamespace(workspace=Path.cwd(), job=job, killed=killed, result=result, printed=printed)


def test_a_sweep_that_was_killed_in_each_phase_names_the_best_rate(raced):
    assert raced.killed.verdict is None
    assert (raced.result.verdict.outcome, raced.result.verdict.values) == ("better", {"training.lr": 0.05})


def test_a_resumed_race_repeats_no_run(raced):
    assert raced.result.trials == raced.killed.trials
    values = [repr(trial.values) for trial in raced.result.runs]
    assert len(set(values)) == len(values)
    assert {trial.status for trial in raced.result.runs} == {"finished"}


def test_a_grid_that_the_budget_pays_for_is_trained_in_full(raced):
    assert [trial.step for trial in raced.result.trials] == [8, 8, 8]


def test_the_race_stops_once_the_answer_is_known(raced):
    assert raced.result.steps_trained <= 12 * 8
    assert {trial.values.get("training.lr") for trial in raced.result.confirmation} == {None, 0.05}


def test_the_verdict_counts_the_variance_over_images(raced):
    assert "on these validation images" not in raced.result.verdict.text


def test_the_sweep_prints_its_cost_and_the_smallest_gain_that_it_can_show(raced):
    assert "at most 20 trainings of 8 steps, 160 steps in all. So far it has taken" in raced.printed
    assert "This budget can detect a gain of" in raced.printed


def test_the_verdict_names_the_weights_that_best_yaml_trains(raced, workspace):
    with workspace(raced.workspace):
        again = raydet.train(raydet.load_job("runs/run-sweep/best.yaml", ["scaling.workers=0"]))
    assert Path(raced.result.verdict.weights).is_file()
    assert differing(again.folder, Path(raced.result.verdict.weights).parent) == []


def test_the_weights_are_found_in_a_sweep_that_has_moved(raced, tmp_path):
    moved = shutil.copytree(raced.result.folder, tmp_path / "moved")
    assert Path(SweepResult.read(str(moved)).verdict.weights).parent.parent == moved


@pytest.mark.parametrize(
    "method",
    [
        {"search": "random"},
        *(pytest.param(m, marks=pytest.mark.slow) for m in ({"search": "optuna"}, {"scheduler": "pbt"})),
    ],
    ids=["random", "optuna", "pbt"],
)
def test_a_larger_budget_goes_on_with_the_search_and_with_the_race(cluster, toy, method):
    sweep = {"space": {"training.lr": {"loguniform": [0.02, 0.05]}}, "concurrency": 1, "scheduler": "none"} | method
    job = toy(BY_LOSS | {"sweep": sweep})
    small = raydet.sweep(jobfile.override(job, {"sweep.budget": 2}))
    assert [trial.is_own for trial in small.runs] == [False, True]
    assert small.verdict.outcome == "unconfirmed"
    larger = raydet.sweep(jobfile.override(job, {"sweep.budget": 5}))
    assert (len(larger.trials), len(larger.confirmation), larger.steps_trained) == (2, 3, 5 * 8)
    assert (larger.trials[0], larger.confirmation[0]) == (small.trials[0], small.confirmation[0])


def test_a_rung_is_a_share_of_each_trials_own_length(cluster, toy):
    sweep = {"space": {"training.batch_size": [2, 8]}, "rungs": [0.5], "concurrency": 1}
    result = raydet.sweep(toy(BY_LOSS | {"training.steps": None, "training.epochs": 2, "sweep": sweep}))
    batch_of = {trial.name: trial.values["training.batch_size"] for trial in result.trials}
    assert {batch_of[rung.trial]: (rung.number, rung.step) for rung in result.rungs} == {2: (0, 8), 8: (0, 2)}


def test_trials_that_share_a_training_each_have_their_own_score_at_a_rung(cluster, scoring, losing_triangles):
    sweep = {"space": {"evaluation.class_prior": [0, 1]}, "rungs": [4]}
    settings = {"scaling.workers": 1, "evaluation.schedule.every": 4, "loggers": [], "sweep": sweep}
    result = raydet.sweep(scoring(settings | losing_triangles))
    assert result.steps_trained == 8
    assert [rung.score for rung in result.rungs] == [trial.tries[0] for trial in result.trials]
    assert result.rungs[0].score != result.rungs[1].score


@pytest.mark.slow
def test_what_the_race_leaves_goes_to_the_rest_of_the_grid(cluster, toy):
    """Every rate is far worse than the job's, so the race is short. Half of the budget pays for 14 of the 15."""
    rates = [number * 1e-5 for number in range(1, 16)]
    sweep = {"space": {"training.lr": rates}, "budget": 29, "scheduler": "none", "concurrency": 1}
    result = raydet.sweep(toy(BY_LOSS | {"training.lr": 0.05, "sweep": sweep}))
    assert (len(result.trials), result.untried, result.verdict.outcome) == (15, 0, "no_difference")
