"""Sweeps on real Ray Tune."""

import csv
import io
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray._private.state import actors

import raydet
from raydet import InputError, TrainingError
from raydet.job import jobfile
from raydet.store.checkpoints import Checkpoints
from raydet.store.result import RunResult
from raydet.store.sweep import SweepResult
from tests.support import wandb_files
from tests.support.jobs import TOY, column, differing, hook


def leftovers(ray):
    for _ in range(300):
        alive = [actor for actor in actors().values() if actor["State"] != "DEAD"]
        found = [actor["ActorClassName"] for actor in alive if not actor["IsDetached"]]  # Ray's own are meant to stay
        found += [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
        if not found:
            break
        time.sleep(0.2)
    return found


def table_of(folder):
    return list(csv.DictReader(io.StringIO(Path(folder, "trials.csv").read_text())))


def scored(value):
    return [hook("Scores", by_step=[[6, value], [8, value]])]


@pytest.fixture(scope="module")
def asha(cluster, workspace):
    """A grid of four points, of which two repeat no image and so equal the other two. It starts at the good rate."""
    space = {
        "training.lr": [1e-9, 0.005],
        "evaluation.schedule": [{"every": 25}],
        "sampling.repeat_threshold": [0, 0.001],
    }
    settings = {
        "sweep": {"space": space, "rungs": [10, 20], "search": "grid", "concurrency": 1},
        "scaling.workers": 1,
        "training.steps": 30,
        "validation_loss.every": 15,
        "evaluation.best.metric": "total_val_loss",
        "wandb.mode": "offline",
    }
    with workspace(charts=True) as tiny:
        return raydet.sweep(tiny(settings))


def test_a_sweep_that_stopped_a_trial_leaves_nothing_on_the_cluster(asha, cluster):
    assert leftovers(cluster) == []


def test_points_that_come_to_the_same_job_run_once(asha):
    assert sorted(trial.values["training.lr"] for trial in asha.trials) == [1e-9, 0.005]


def test_asha_finishes_the_good_rate_and_stops_the_other(asha):
    endings = [(trial.values["training.lr"], trial.status, trial.step) for trial in asha.ranked]
    assert endings == [(0.005, "finished", 30), (1e-9, "stopped", 10)]
    assert asha.ranked[1].reason == "scheduler"


def test_each_decision_at_a_rung_is_recorded(asha):
    assert [(rung.step, rung.goes_on) for rung in asha.rungs] == [(10, True), (20, True), (10, False)]


def test_the_scores_at_the_rungs_are_not_the_trials_own(asha):
    assert list(column(asha.folder_of(asha.best), "total_val_loss")) == [15, 30]
    assert asha.best.evaluations == 2


def test_a_stopped_trial_has_its_weights_and_its_report(asha):
    assert {"model_best.pth", "model_final.pth", "report.html"} <= set(os.listdir(asha.folder_of(asha.ranked[1])))


@pytest.fixture(scope="module")
def logged_by_the_stopped_trial(asha):
    return wandb_files.records(asha.folder_of(asha.ranked[1]))


def test_a_trials_wandb_run_names_its_sweep_and_its_values(asha, logged_by_the_stopped_trial):
    (run,) = wandb_files.runs(logged_by_the_stopped_trial)
    assert run["run_group"] == "run-sweep"
    assert run["config"]["update"]["swept"] == asha.ranked[1].values


def test_a_stopped_trial_finishes_its_wandb_run(logged_by_the_stopped_trial):
    assert any("exit" in record for record in logged_by_the_stopped_trial)


def test_the_table_lists_the_best_trial_first(asha):
    assert [row["status"] for row in table_of(asha.folder)] == ["finished", "stopped"]
    assert [row["trial"] for row in table_of(asha.folder)] == [trial.name for trial in asha.ranked]


def test_the_report_draws_the_effect_of_a_swept_key(asha):
    assert re.search(r'<img src="data:[^"]+" alt="training\.lr">', Path(asha.folder, "report.html").read_text())


def test_best_yaml_trains_the_best_again(asha):
    again = raydet.train(raydet.load_job(Path(asha.folder, "best.yaml"), ["scaling.workers=0"]))
    assert again.best.value == asha.best.score
    assert differing(again.folder, asha.folder_of(asha.best)) == []


@pytest.fixture(scope="module")
def interrupted(cluster, workspace):
    """Ctrl-C comes in the second of three trials. That one scores less than the first, and the third fails."""
    with workspace() as tiny:
        here = Path.cwd()
        Path("pid").write_text(str(os.getpid()))
        ctrl_c = hook("Signal", step=2, name="SIGINT", pid_file=str(here / "pid"), marker=str(here / "sent"))
        first = scored(9)
        second = [*scored(1), ctrl_c, hook("Dawdle", workers=2)]
        third = [hook("Fail", step=1)]
        settings = {
            "sweep": {"space": {"hooks": [second, third, first]}, "rungs": [6]},  # the grid is shuffled
            "scaling.workers": 2,
            "evaluation.best": {"metric": "score", "mode": "max"},
            "hooks": scored(0),
        }
        job = tiny(TOY | settings)
        with pytest.raises(KeyboardInterrupt):
            raydet.sweep(job)
        return SimpleNamespace(
            workspace=here,
            job=job,
            sweep=SweepResult.read("runs/run-sweep"),
            second_run=RunResult.read("runs/run-sweep/trial-001"),
            first_written=Path("runs/run-sweep/trial-000/result.json").stat().st_mtime_ns,
        )


@pytest.fixture(scope="module")
def resumed(interrupted, workspace):
    with workspace(interrupted.workspace):
        return raydet.sweep(interrupted.job)


def test_ctrl_c_marks_the_running_trial_as_interrupted(interrupted):
    assert interrupted.second_run.status == "interrupted"
    assert interrupted.sweep.trials[1].status == "interrupted"


def test_a_sweep_is_not_resumed_with_another_job(interrupted, workspace):
    with workspace(interrupted.workspace), pytest.raises(InputError, match=r"training\.lr was 0\.003 and is now 0\.5"):
        raydet.sweep(jobfile.override(interrupted.job, {"training.lr": 0.5}))


def test_a_resumed_sweep_stops_a_trial_by_the_scores_from_before(resumed):
    assert [(trial.status, trial.step) for trial in resumed.trials[:2]] == [("finished", 8), ("stopped", 6)]


def test_a_resumed_sweep_leaves_a_finished_trial_alone(interrupted, resumed):
    assert Path(resumed.folder, "trial-000/result.json").stat().st_mtime_ns == interrupted.first_written


def test_a_sweep_outlives_a_failing_trial_and_its_table_has_the_cause(resumed):
    assert [(trial.status, trial.step) for trial in resumed.trials[2:]] == [("failed", 1)]
    assert "a mistake in a hook" in Path(resumed.folder, "trials.csv").read_text()


def test_ctrl_c_and_a_failing_trial_leave_nothing_on_the_cluster(resumed, cluster):
    assert leftovers(cluster) == []


def test_a_sweep_whose_trials_all_fail_fails(cluster, toy):
    sweep = {"space": {"training.lr": {"uniform": [0.1, 0.2]}}, "search": "optuna", "trials": 1}
    with pytest.raises(TrainingError, match="No trial was trained to its end"):
        raydet.sweep(toy({"scaling.workers": 1, "hooks": [hook("Fail", step=1)], "sweep": sweep}))
    assert [row["status"] for row in table_of("runs/run-sweep")] == ["failed"]


def test_an_audits_folds_run_beside_a_sweep_that_has_the_whole_cluster(cluster, toy, tiny):
    """The sweep would go on for hours. Between two trials, its workers make room."""
    whole_cluster = {"workers": 1, "cpus_per_worker": 3}
    endless = {"space": {"seed": {"randint": [0, 10**6]}}, "trials": 10**4, "scheduler": "none"}
    Path("sweep.yaml").write_text(jobfile.dump_job(toy({"scaling": whole_cluster, "sweep": endless, "loggers": []})))
    environment = os.environ | {"RAY_ADDRESS": cluster.get_runtime_context().gcs_address}
    with subprocess.Popen([sys.executable, "-m", "raydet", "sweep", "sweep.yaml"], env=environment) as other:
        try:
            while not Path("runs/run-sweep/trial-000/model_final.pth").exists():
                assert other.poll() is None
                time.sleep(0.2)
            job = tiny({"scaling.workers": 1, "training.steps": 2, "loggers": []})
            folder = Path(raydet.audit(job, folds=2))
            assert other.poll() is None
        finally:
            other.send_signal(signal.SIGINT)
    assert [trial.status for trial in SweepResult.read(str(folder / "2-folds-sweep")).trials] == ["finished"] * 2
    assert "<b>16</b><span>images" in (folder / "audit.html").read_text()
    assert "failed" not in {trial.status for trial in SweepResult.read("runs/run-sweep").trials}


def test_a_trial_whose_node_gets_a_notice_goes_on_with_other_workers(cluster, toy, tmp_path):
    hooks = [hook("SpotNotice", marker=str(tmp_path / "noticed")), hook("Dawdle")]
    settings = {"scaling.workers": 1, "scaling.max_failures": 0, "training.steps": 14, "hooks": hooks}
    result = raydet.sweep(toy(settings | {"sweep": {"space": {"seed": [1]}, "scheduler": "none"}}))
    assert [(trial.status, trial.step) for trial in result.trials] == [("finished", 14)]
    assert len(Checkpoints(result.folder_of(result.trials[0])).names()) == 2  # one is from before it moved
