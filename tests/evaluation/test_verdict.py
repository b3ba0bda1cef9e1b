"""The verdict of a sweep, on simulated scores. The search and the confirmation are the real ones, without Ray."""

import numpy as np
import pytest
from scipy import stats

from raydet.cluster.tune.confirmation import Confirmer, fresh_seeds
from raydet.evaluation.verdict import gains
from raydet.reporting.conclusion import confirmed_gains, leaders, verdict_of
from raydet.store.sweep import SweepResult, Trial


def finished(values, score, **more):
    return Trial("trial", values, "", "finished", step=100, score=score, **more)


def confirmed_sweep(random, means, seeds, mode="max", metric="bbox/AP"):
    """Setting 0 is the job's own. Every run has its own noise, with a standard deviation of 1."""
    sweep = SweepResult("", metric, mode, {}, own_values={"training.lr": 0})
    sweep.trials = [
        finished({"training.lr": number}, mean + random.normal(), is_own=not number)
        for number, mean in enumerate(means)
    ]
    confirmer = Confirmer(sweep, fresh_seeds(sweep, 0, seeds))
    while (values := confirmer.propose()) is not None:
        sweep.confirmation.append(finished(values, means[values.get("training.lr", 0)] + random.normal()))
    return sweep


def test_twelve_equal_settings_seldom_have_a_winner():
    random = np.random.default_rng(0)
    outcomes = [verdict_of(confirmed_sweep(random, [30] * 12, 3), 3).outcome for _ in range(2000)]
    print(f"better in {outcomes.count('better') / 2000:.1%}")
    assert outcomes.count("better") <= 0.05 * 2000
    assert "unconfirmed" not in outcomes


def test_a_setting_three_standard_deviations_ahead_is_named():
    random = np.random.default_rng(1)
    verdicts = [verdict_of(confirmed_sweep(random, [30] * 11 + [33], 5), 5) for _ in range(500)]
    named = np.mean([(verdict.outcome, verdict.values) == ("better", {"training.lr": 11}) for verdict in verdicts])
    print(f"named in {named:.1%}")
    assert named >= 0.8


def test_one_leaders_interval_is_the_paired_t_tests():
    own, leader = [10.0, 12.5, 11.0, 9.0], [11.5, 13.0, 13.5, 10.0]
    (gain,) = gains(dict(enumerate(own)), [dict(enumerate(leader))])
    assert (gain.low, gain.high) == pytest.approx(tuple(stats.ttest_rel(leader, own).confidence_interval()))


def test_a_leader_that_cannot_win_gets_no_more_seeds():
    sweep = confirmed_sweep(np.random.default_rng(0), [30, 35, 0], 8)
    runs = [trial.values.get("training.lr") for trial in sweep.confirmation]
    assert (runs.count(None), runs.count(1), runs.count(2)) == (8, 8, 2)
    verdict = verdict_of(sweep, 8)
    assert verdict.text == f"lr 1 beats your job by {verdict.gain:.1f} AP ({verdict.low:.1f} to {verdict.high:.1f})."


def test_a_lower_loss_is_a_gain():
    verdict = verdict_of(confirmed_sweep(np.random.default_rng(0), [30, 20, 31], 4, "min", "total_val_loss"), 4)
    assert (verdict.outcome, verdict.values, verdict.gain) == ("better", {"training.lr": 1}, pytest.approx(10, abs=2))


def test_a_lucky_seed_does_not_win_and_is_not_used_again():
    sweep = SweepResult("", "bbox/AP", "max", {})
    scores = {("a", 1): 6.8, ("a", 2): 2.1, ("b", 1): 5.0, ("b", 2): 5.2}
    sweep.trials = [finished({"x": setting, "seed": seed}, score) for (setting, seed), score in scores.items()]
    verdict = verdict_of(sweep, command="raydet sweep a.yaml")
    assert (verdict.outcome, verdict.values, sweep.best.values["x"]) == ("unconfirmed", {"x": "b"}, "b")
    assert "`raydet sweep a.yaml sweep.confirm=3`: at most 9 more runs of 100 steps" in verdict.text
    assert (sweep.settings[1].mean, sweep.settings[1].spread) == pytest.approx((4.45, 4.7 / 2**0.5))
    assert fresh_seeds(sweep, 0, 2) == [3, 4]


def test_a_denser_schedule_does_not_lead_by_its_luck():
    sweep = SweepResult("", "bbox/AP", "max", {})
    sweep.trials = [
        finished({"evaluation.schedule.every": 1}, 31.0, fair_score=29.9),
        finished({"evaluation.schedule.every": 100}, 30.0, fair_score=30.0),
    ]
    assert sweep.best is sweep.trials[1]


def sweep_of_schedules(scores):
    """`scores` is by (threshold, every). The job's own are (0, 400), and a threshold is a training."""
    keys = ("sampling.repeat_threshold", "evaluation.schedule.every")
    sweep = SweepResult("", "bbox/AP", "max", {}, own_values=dict(zip(keys, (0, 400), strict=True)))
    for point, score in scores.items():
        values = dict(zip(keys, point, strict=True))
        more = {"is_own": point == (0, 400), "training": str(point[0]), "evaluations": 400 // point[1]}
        sweep.trials.append(finished(values, score, **more))
    return sweep


@pytest.mark.parametrize(
    ("own_watched_closely", "expected"), [(30, [(1, 400), (2, 400)]), (30.5, [(1, 400), (0, 100)])]
)
def test_the_schedules_of_one_training_take_one_leaders_place(own_watched_closely, expected):
    scores = {(0, 400): 30, (0, 100): own_watched_closely, (1, 400): 31, (1, 100): 31, (2, 400): 29, (2, 100): 29}
    assert [tuple(leader.values.values()) for leader in leaders(sweep_of_schedules(scores))] == expected


def test_a_leader_that_shares_the_jobs_training_does_not_narrow_the_others_interval():
    sweep = sweep_of_schedules({(0, 400): 30, (0, 100): 30.5, (1, 400): 31})
    own, other = [14.5, 13.4, 14.0], [14.4, 14.3, 14.9]
    first, second = (leader.values for leader in leaders(sweep))
    for seed in range(3):
        for values, score, training in (({}, own, "own"), (second, own, "own"), (first, other, "other")):
            sweep.confirmation.append(finished(values | {"seed": seed}, score[seed], training=f"{training}-{seed}"))
    real, shared = confirmed_gains(sweep)
    assert (real.low, real.high) == pytest.approx(tuple(stats.ttest_rel(other, own).confidence_interval(0.975)))
    assert (shared.low, shared.high) == pytest.approx((0, 0), abs=1e-6)


def test_a_leader_that_follows_the_jobs_luck_closely_seldom_makes_another_a_winner():
    random, wins = np.random.default_rng(2), 0
    for own, other, wobble in random.normal(size=(2000, 3, 3)):
        _, gain = gains(dict(enumerate(own)), [dict(enumerate(own + wobble / 100)), dict(enumerate(other))])
        wins += gain.low > 0
    print(f"better in {wins / 2000:.1%}")
    assert wins <= 0.05 * 2000
