"""Runs that are only watched differently share one training, and each ends as it would have alone."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import raydet
from raydet.engine import session
from raydet.engine.trainer import Trainer
from raydet.job import jobfile
from raydet.run.start import resolve_job, start_run
from raydet.store.checkpoints import Checkpoints
from raydet.store.result import RunResult
from tests.support.jobs import differing, rows, weights
from tests.support.ranks import Link, on_ranks

COMMON = {"training.steps": 10, "training.ema": 0.9, "training.log_every": 5, "loggers": []}
WATCHING = {
    # A rate that is too high makes the score fall far after step 1, so this one runs out of patience. It is the leader.
    "impatient": {"evaluation": {"schedule": {"every": 1}, "best": {"patience": 2}}},
    "sparse": {"evaluation.schedule.every": 10, "checkpoint.every": 7},
    "dense": {"evaluation.schedule.every": 3, "validation_loss.every": 4, "checkpoint.every": 2},
    # This one ends on that fall as well, since whether a later score beats an earlier one differs between CPUs.
    "impatient-too": {
        "evaluation": {"schedule": {"every": 1, "then": [{"at": 2, "every": 2}]}, "best": {"patience": 1}}
    },
}


def jobs_in(scoring, storage):
    shared = COMMON | {"training.lr": 0.003, "storage": storage}
    return [scoring(shared | watching | {"name": name}) for name, watching in WATCHING.items()]


def shared_training(jobs, rungs=()):
    runs = [resolve_job(job) for job in jobs]
    specs = [replace(start_run(run), rungs=rungs) for run in runs]
    spec, datasets = replace(specs[0], companions=tuple(specs[1:])), runs[0].datasets
    return lambda link: session.train(spec, datasets, torch.device("cpu"), link)


def assert_alike(alone, shared, may_have_more_rows=False):
    ours, theirs = RunResult.read(shared), RunResult.read(alone)
    for name in ("status", "reason", "step", "best", "evaluations", "fair_score"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.best.value > 1 and ours.seconds["evaluation"] > 0 < ours.seconds["compute"]
    assert differing(alone, shared) == []
    assert all(map(torch.equal, weights(alone, "best").values(), weights(shared, "best").values()))
    logged, expected = ([row | {"images_per_second": 0} for row in rows(folder)] for folder in (shared, alone))
    assert [row for row in logged if row in expected or not may_have_more_rows] == expected
    assert {"analysis.json", "validation.npz"} <= {file.name for file in Path(shared).iterdir()}


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("one_thread")
def test_each_run_ends_as_it_would_have_alone_also_after_a_kill(scoring, monkeypatch):
    alone = [raydet.train(job) for job in jobs_in(scoring, "alone")]
    assert [result.status for result in alone] == ["stopped", "finished", "finished", "stopped"]
    steps, run_step = [], Trainer.run_step
    monkeypatch.setattr(Trainer, "run_step", lambda trainer: steps.append(trainer.iter + 1) or run_step(trainer))
    jobs = jobs_in(scoring, "shared")
    shared_training(jobs)(Link())
    assert steps == list(range(1, 11))
    for result, job in zip(alone, jobs, strict=True):
        assert_alike(result.folder, job.folder)

    def dies_at_ten(trainer):
        if trainer.iter == 9:
            raise SystemExit  # as after a kill, nothing more is saved
        run_step(trainer)

    jobs = jobs_in(scoring, "killed")[1:3]
    monkeypatch.setattr(Trainer, "run_step", dies_at_ten)
    with pytest.raises(SystemExit):
        shared_training(jobs)(Link())
    assert [Checkpoints(job.folder).newest_step() for job in jobs] == [7, 8]
    monkeypatch.setattr(Trainer, "run_step", run_step)
    shared_training(jobs)(Link())
    for result, job in zip(alone[1:3], jobs, strict=True):
        assert_alike(result.folder, job.folder, may_have_more_rows=True)


class StopsAtTheSecondRung(Link):
    def may_go_on(self, step, scores):
        return step < 8


def test_on_two_ranks_a_schedulers_verdict_ends_all_the_runs(scoring):
    jobs = [jobfile.override(job, {"scaling.workers": 2}) for job in jobs_in(scoring, "shared")[1:3]]
    train = shared_training(jobs, rungs=(4, 8))
    on_ranks(2, lambda: train(StopsAtTheSecondRung()))
    alone = jobfile.override(jobs[1], {"storage": "alone"})
    train = shared_training([alone], rungs=(4, 8))
    on_ranks(2, lambda: train(StopsAtTheSecondRung()))
    assert [(RunResult.read(job.folder).reason, RunResult.read(job.folder).step) for job in jobs] == [
        ("scheduler", 8)
    ] * 2
    assert_alike(alone.folder, jobs[1].folder)
