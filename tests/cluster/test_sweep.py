"""Sweeps on real Ray Tune."""

import csv
import html
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from ray._private.state import actors

import raydet
from raydet import InputError, TrainingError
from raydet.job import jobfile
from raydet.store.checkpoints import Checkpoints
from raydet.store.result import RunResult
from raydet.store.sweep import SweepResult
from tests.support import wandb_files
from tests.support.jobs import column, differing, hook


def leftovers(ray):
    for _ in range(300):
        alive = [actor for actor in actors().values() if actor["State"] != "DEAD"]
        found = [actor["ActorClassName"] for actor in alive if not actor["IsDetached"]]  # Ray's own are meant to stay
        found += [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
        if not found:
            break
        time.sleep(0.2)
    return found


def scored(value):
    return [hook("Scores", by_step=[[6, value], [8, value]])]


@pytest.mark.charts
def test_asha_stops_trials_fairly_and_best_yaml_trains_the_best_again(cluster, tiny):
    # Four points, of which two repeat no image and so equal the other two. The shuffled grid starts at the good rate.
    space = {
        "training.lr": [1e-9, 0.005],
        "evaluation.schedule": [{"every": 25}],
        "sampling.repeat_threshold": [0, 0.001],
    }
    sweep = {"space": space, "rungs": [10, 20], "search": "grid", "concurrency": 1}
    overrides = {"scaling.workers": 1, "training.steps": 30, "wandb.mode": "offline", "sweep": sweep}
    result = raydet.sweep(tiny({**overrides, "validation_loss.every": 15, "evaluation.best.metric": "total_val_loss"}))
    assert leftovers(cluster) == []
    best, stopped = result.ranked
    assert (best.values["training.lr"], best.status, best.step, best.evaluations) == (0.005, "finished", 30, 2)
    assert (stopped.status, stopped.reason, stopped.step) == ("stopped", "scheduler", 10)
    assert [(rung.step, rung.goes_on) for rung in result.rungs] == [(10, True), (20, True), (10, False)]
    folder = Path(result.folder)
    assert list(column(folder / best.name, "total_val_loss")) == [15, 30]  # the rungs' scores are not the trial's

    assert {"model_best.pth", "model_final.pth", "report.html"} <= set(os.listdir(folder / stopped.name))
    logged = wandb_files.records(folder / stopped.name)
    (run,) = wandb_files.runs(logged)
    assert run["run_group"] == "run-sweep"
    assert run["config"]["update"]["swept"] == stopped.values
    assert any("exit" in record for record in logged)
    assert [row["trial"] for row in csv.DictReader((folder / "trials.csv").open())] == [best.name, stopped.name]
    assert "Each setting" in (folder / "report.html").read_text()

    again = raydet.train(raydet.load_job(folder / "best.yaml", ["scaling.workers=0"]))
    assert again.best.value == best.score
    assert differing(again.folder, folder / best.name) == []


def test_an_interrupted_sweep_resumes_with_its_scores_and_outlives_a_failing_trial(cluster, toy, tmp_path):
    Path("pid").write_text(str(os.getpid()))
    ctrl_c = hook("Signal", step=2, name="SIGINT", pid_file=str(tmp_path / "pid"), marker=str(tmp_path / "sent"))
    in_order = [scored(9), [*scored(1), ctrl_c, hook("Dawdle", workers=2)], [hook("Fail", step=1)]]
    sweep = {"space": {"hooks": [in_order[1], in_order[2], in_order[0]]}, "rungs": [6]}
    job = toy(
        {
            "scaling.workers": 2,
            "evaluation.best": {"metric": "score", "mode": "max"},
            "sweep": sweep,
            "hooks": scored(0),
        }
    )
    with pytest.raises(KeyboardInterrupt):
        raydet.sweep(job)
    finished = Path("runs/run-sweep/trial-000/result.json")
    written = finished.stat().st_mtime_ns
    assert RunResult.read("runs/run-sweep/trial-001").status == "interrupted"
    assert SweepResult.read("runs/run-sweep").trials[1].status == "interrupted"
    with pytest.raises(InputError, match=r"training\.lr was None and is now 0\.5"):
        raydet.sweep(jobfile.override(job, {"training.lr": 0.5}))

    result = raydet.sweep(job)
    assert [(trial.status, trial.step) for trial in result.trials] == [
        ("finished", 8),
        ("stopped", 6),
        ("failed", 1),
    ]
    assert "a mistake in a hook" in Path(result.folder, "trials.csv").read_text()
    assert finished.stat().st_mtime_ns == written
    assert leftovers(cluster) == []


def test_a_sweep_whose_trials_all_fail_fails(cluster, toy):
    sweep = {"space": {"training.lr": {"uniform": [0.1, 0.2]}}, "search": "optuna", "trials": 1}
    with pytest.raises(TrainingError, match="No trial was trained to its end"):
        raydet.sweep(toy({"scaling.workers": 1, "hooks": [hook("Fail", step=1)], "sweep": sweep}))
    assert Path("runs/run-sweep/trials.csv").read_text().count("failed,") == 1


@pytest.mark.on_each_ray
def test_schedules_share_a_training_and_confirmation_is_added_later(cluster, scoring, capsys):
    schedules = [{"every": 8}, {"every": 3}]
    sweep = {"space": {"evaluation.schedule": schedules, "training.lr": [0.0005, 0.3]}, "scheduler": "none"}
    settings = {"scaling.workers": 1, "sweep": sweep | {"concurrency": 1}, "loggers": []}
    with pytest.raises(TrainingError, match="No trial"):
        raydet.sweep(scoring(settings | {"sweep.time_budget_minutes": 1e-9}))
    before = set(actors())
    result = raydet.sweep(scoring(settings), command="raydet sweep job.yaml")
    started = [actor["ActorClassName"] for key, actor in actors().items() if key not in before]
    assert started.count("RayTrainWorker") == 1
    assert ([trial.step for trial in result.trials], result.steps_trained) == ([8] * 4, 16)
    assert (result.verdict.outcome, result.best.values["training.lr"]) == ("unconfirmed", 0.0005)
    assert "`raydet sweep job.yaml sweep.confirm=3`" in capsys.readouterr().out
    follower = next(trial for trial in result.ranked if trial.trained_with)
    alone = raydet.train(scoring(follower.values))
    assert differing(alone.folder, Path(result.folder, follower.name)) == []
    assert (alone.best.value, alone.evaluations) == (follower.score, follower.evaluations)
    assert follower.score > 1

    result = raydet.sweep(scoring(settings | {"sweep.confirm": 2, "wandb.mode": "offline"}))
    assert len(result.trials) == 4
    assert sorted({trial.values["seed"] for trial in result.confirmation}) == [1, 2]
    assert 0.3 in [trial.values.get("training.lr") for trial in result.confirmation]
    # The denser schedule is confirmed only if it gained, and then it shares the training of the job's own values.
    assert any(trial.trained_with for trial in result.confirmation) == (not result.best.is_own)
    assert (result.verdict.outcome, result.verdict) == ("no_difference", SweepResult.read(result.folder).verdict)
    best = raydet.load_job(Path(result.folder, "best.yaml"))
    assert (best.training.lr, best.evaluation.schedule.every, best.seed) == (0.0005, 250, 0)
    assert result.verdict.text in str(wandb_files.records(result.folder))
    assert result.verdict.text in html.unescape(Path(result.folder, "report.html").read_text())
    assert leftovers(cluster) == []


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
