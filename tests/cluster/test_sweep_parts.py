import math
import re

import pytest
from ray import tune
from ray.tune.schedulers import MedianStoppingRule, PopulationBasedTraining

import raydet
from raydet import InputError
from raydet.cluster.sweep import space
from raydet.cluster.sweep.plan import SweepPlan, job_key
from raydet.cluster.sweep.referee import Referee
from raydet.cluster.sweep.search import make_proposer
from raydet.data import datasets


def verdicts(referee, step, scores):
    return [referee.decide(name, step, score).goes_on for name, score in scores.items()]


def test_asha_compares_trials_at_equal_steps_and_stops_a_nan():
    referee = Referee(None, [7, 100], 2, "max")
    assert verdicts(referee, 7, {"a": 10, "b": 5, "c": 20, "d": math.nan, "e": 10}) == [True, False, True, False, True]
    assert verdicts(referee, 100, {"a": 1, "c": 0, "e": 2}) == [True, False, True]
    assert verdicts(Referee(None, [7], 2, "min"), 7, {"a": 10, "b": 5, "c": 20}) == [True, True, False]


def test_a_restored_scheduler_knows_the_scores_so_far_and_repeats_its_answers():
    first, restored = Referee(None, [5], 3, "max"), Referee(None, [5], 3, "max")
    restored.replay([first.decide("a", 5, 10), first.decide("b", 5, 50)])
    assert verdicts(restored, 5, {"c": 20, "a": 10}) == [False, True]


def test_tunes_own_schedulers_are_accepted_unless_they_cannot_be_fair():
    median = MedianStoppingRule("step", grace_period=0, min_samples_required=2)
    assert verdicts(Referee(median, [5], 3, "max"), 5, {"a": 10, "b": 20, "c": 1, "d": 30}) == [True, True, False, True]
    with pytest.raises(InputError, match="time_total_s"):
        Referee(MedianStoppingRule(), [5], 3, "max")
    with pytest.raises(InputError, match="pauses trials"):
        Referee(PopulationBasedTraining(hyperparam_mutations={"a": [1]}), [5], 3, "max")


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_a_search_is_seeded_and_stays_in_its_space(search):
    choices = [{"every": 1}, {"every": 2, "then": [{"at": 4, "every": 1}]}]
    domains = space.parse(
        {"a.b": choices, "lr": {"loguniform": [0.001, 1]}, "n": {"randint": [0, 3]}, "u": tune.uniform(2, 3)}
    )

    def points():
        proposer = make_proposer(search, domains, 7, "max")
        for _ in range(14):
            yield (values := proposer.propose())
            proposer.tell(values, values["lr"])

    drawn = list(points())
    assert drawn == list(points())
    assert all(point["a.b"] in choices and 0.001 <= point["lr"] <= 1 and 2 <= point["u"] <= 3 for point in drawn)
    assert {point["n"] for point in drawn} == {0, 1, 2}


def test_optuna_follows_the_scores_from_before_a_resume():
    proposer = make_proposer("optuna", space.parse({"x": {"uniform": [0, 1]}}), 0, "max")
    for number in range(40):
        proposer.tell({"x": number / 40}, -abs(number / 40 - 0.8))
    assert sorted(proposer.propose()["x"] for _ in range(9))[4] == pytest.approx(0.8, abs=0.1)


def test_equal_jobs_share_a_key_and_the_annotations_are_read_once(tiny, monkeypatch):
    reads, load = [], datasets.load
    monkeypatch.setattr(datasets, "load", lambda *arguments: reads.append(1) or load(*arguments))
    schedules = [{"every": 4}, {"unit": "epoch", "every": 1}, {"every": 3}]
    job = tiny(
        {
            "scaling.workers": 1,
            "sweep.space": {"sampling.repeat_threshold": [0, 0.001, 0.9], "evaluation.schedule": schedules},
        }
    )
    plan = SweepPlan(job, {}, None, False)
    assert len({job_key(plan.resolve(values), values) for values in space.grid(plan.space)}) == 2 * 2
    assert (len(reads), plan.rungs) == (1, (2, 4))


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"space": {"training.lr": [0.1, -1]}}, "at training.lr=-1: training.lr"),
        ({"space": {"training.rl": [0.1]}}, "unknown key 'training.rl'"),
        ({"space": {"training.batch_size": [4, 5]}}, "does not divide"),
        ({"space": {"model.overrides.MODEL.RETINANET.NORM": ["", "Wrong"]}}, "cannot be built"),
        ({"space": {"training.ema": {"uniform": [0.5, 2]}}}, "at training.ema=2"),
        ({"space": {"training.lr": {"loguniform": [0, 1]}}}, "numbers above 0"),
        ({"space": {"training.lr": {"uniform": [1, 2]}}, "search": "grid"}, "is a range"),
        ({"space": {"seed": [1]}, "rungs": [8]}, "Lower them"),
        ({"space": {"name": ["a"]}}, "cannot be swept"),
        ({}, "has no sweep.space"),
    ],
)
def test_the_whole_space_is_checked_before_ray_starts(tiny, tmp_path, sweep, message):
    with pytest.raises(InputError, match=re.escape(message)):
        raydet.sweep(tiny({"scaling.workers": 2, "sweep": sweep}))
    assert not (tmp_path / "runs").exists()
