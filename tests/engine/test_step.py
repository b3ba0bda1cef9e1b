"""A step of the user's own gets all that the plain one does: accumulation, several workers and exact resumes."""

from pathlib import Path

import pytest
import torch

import raydet
from tests.support.jobs import differing, rows, weights
from tests.support.ranks import train_on_ranks

STEPS = "tests.support.steps"
SGD = {"training.optimizer": "sgd", "training.clip_norm": 0, "training.lr": 0.05}


def with_step(toy, name, overrides=None):
    return toy({"name": name, "training.step": f"{STEPS}:{name}", **SGD, **(overrides or {})})


def test_the_base_class_gives_the_weights_of_no_step_at_all(toy):
    plain = raydet.train(toy(SGD))
    own = raydet.train(toy(SGD | {"name": "own", "training.step": "raydet:Step"}))
    assert differing(plain.folder, own.folder) == []


def test_twice_the_loss_is_twice_the_rate(toy):
    no_decay = {"model.overrides.SOLVER.WEIGHT_DECAY": 0.0}
    faster = raydet.train(toy(SGD | no_decay | {"training.lr": 0.1}))
    doubled = raydet.train(with_step(toy, "Doubled", no_decay))
    assert not torch.equal(weights(doubled.folder)["scale"], torch.ones(3))
    torch.testing.assert_close(weights(doubled.folder), weights(faster.folder))


@pytest.mark.parametrize(("workers", "accumulate"), [(1, 2), (2, 1), (2, 2)])
def test_two_backward_passes_are_averaged_over_workers_and_micro_batches(toy, workers, accumulate):
    alone = raydet.train(with_step(toy, "Doubled", {"training.batch_size": 4}))
    twice = with_step(toy, "TwoPasses", {"training.batch_size": 4, "training.accumulate": accumulate})
    torch.testing.assert_close(weights(train_on_ranks(twice, workers)), weights(alone.folder))


def test_each_workers_state_comes_back_on_a_resume(toy):
    whole = train_on_ranks(with_step(toy, "Remembering"), 2)
    job = with_step(toy, "Remembering", {"name": "resumed"})
    train_on_ranks(job, 2, stop_at=2)
    assert differing(whole, train_on_ranks(job, 2)) == []


def test_its_losses_are_logged_and_the_validation_loss_stays_the_models_own(toy):
    last = rows(raydet.train(with_step(toy, "Doubled", {"validation_loss.every": 2})).folder)[-1]
    assert [name for name in last if "loss" in name] == [
        "loss",
        "loss_again",
        "total_loss",
        "val_loss",
        "total_val_loss",
    ]


def test_a_failure_inside_it_leaves_no_trace_in_its_state(toy):
    whole = raydet.train(with_step(toy, "FailsOnce", {"name": "whole"}))
    Path("fail").touch()
    with pytest.raises(Exception, match="just once"):
        raydet.train(with_step(toy, "FailsOnce"))
    assert differing(whole.folder, raydet.train(with_step(toy, "FailsOnce")).folder) == []


def test_a_row_has_every_loss_of_its_steps(toy):
    row = rows(raydet.train(with_step(toy, "Alternating")).folder)[0]
    assert row["loss_odd"] + row["loss_even"] + row["loss_off"] == pytest.approx(row["total_loss"])


def test_a_resume_refuses_another_step(toy):
    raydet.train(with_step(toy, "Doubled", {"name": "run"}))
    with pytest.raises(raydet.InputError, match=r"training\.step was"):
        raydet.train(with_step(toy, "TwoPasses", {"name": "run", "training.steps": 9}))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("NotAStep", "does not give a raydet.Step"),
        ("OwnBackward", "must call the `backward` that it is given"),
        ("ReturnsNothing", "must return its losses as a dict"),
        ("Raises", r"no teacher \(.*steps\.py, line"),
        ("KeepsAnObject", "state_dict of KeepsAnObject"),
        ("SharesAnObject", "state_dict of SharesAnObject"),
        ("AddsALayer", r"changes the model's weights \(adapter\.bias"),
    ],
)
def test_a_mistake_in_it_is_named_before_the_first_step(toy, name, message):
    job = with_step(toy, name)
    with pytest.raises(raydet.RaydetError, match=message):
        raydet.train(job)
    assert not getattr(raydet.RunResult.read(job.folder), "step", 0)
