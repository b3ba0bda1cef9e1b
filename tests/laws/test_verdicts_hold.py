"""What is compared is comparable, and a verdict is seldom false. `benchmarks/verdicts.py` runs more of these sweeps.

There are few here, so a test fails only where its count would be unlikely if the promised share were true.
"""

import numpy as np
import pytest
from scipy.stats import binom

from tests.support.simulated_sweeps import KEY, NO_WINNER, ONE_AHEAD, SimulatedSweep, World, outcomes


def test_a_setting_two_standard_deviations_ahead_is_named_in_four_of_five_sweeps():
    found = outcomes(ONE_AHEAD, 600)
    assert found["best named"] * 600 >= binom.ppf(0.05, 600, 0.8)
    assert found["trainings"] < 24.5
    assert found["false bound"] <= 0.05


@pytest.mark.parametrize("name", NO_WINNER)
def test_equal_settings_seldom_have_a_winner_or_a_false_bound(name):
    world, options = NO_WINNER[name]
    found = outcomes(world, 150, **options)
    most = binom.ppf(0.95, 150, 0.05) / 150
    assert found["false winner"] <= most
    assert found["false bound"] <= most


def test_those_sweeps_would_find_false_winners_without_the_variance_over_images(monkeypatch):
    monkeypatch.setattr("raydet.evaluation.verdict.image_margin", lambda images, settings: 0)
    assert outcomes(World([30] * 12, image_luck=1), 60)["false winner"] > 0.2


def test_those_sweeps_would_find_false_winners_by_the_best_of_all_evaluations(monkeypatch):
    monkeypatch.setattr("raydet.store.sweep.SweepResult.fair_scores", lambda _, trials: [one.score for one in trials])
    assert outcomes(World([30] * 12, evaluations=[2] + [20] * 11), 60)["false winner"] > 0.2


def test_of_two_settings_that_beat_the_job_the_better_is_named():
    assert outcomes(World([30] * 10 + [36, 38]), 100)["best named"] >= 0.9


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize("budget", [1, 2.5, 7, 30])
def test_no_sweep_takes_more_than_its_budget(budget, concurrency):
    for seed in range(5):
        found = outcomes(World([30] * 12, diverges=0.1), 1, [budget], seed, concurrency=concurrency)
        assert 0 < found["trainings"] <= budget


def test_a_clear_answer_leaves_most_of_the_budget():
    assert outcomes(World([30] * 3 + [40]), 20, [100])["trainings"] < 12
    assert outcomes(World([40] + [30] * 3), 20, [100])["trainings"] < 12


@pytest.mark.parametrize("has_job_in_space", [True, False])
@pytest.mark.parametrize(("budget", "outcome"), [(4, "unconfirmed"), (30, "no_difference")])
def test_a_job_that_beats_every_setting_is_the_one_to_go_on_with(budget, outcome, has_job_in_space):
    world, random = World([40] + [30] * 11, has_job_in_space=has_job_in_space), np.random.default_rng(0)
    for _ in range(20):
        verdict = SimulatedSweep(world, random).run(budget)
        assert (verdict.outcome, verdict.values) == (outcome, {KEY: 0})


def test_what_a_short_race_leaves_goes_to_the_untried_settings():
    """Half of the budget pays for 20 of the 22."""
    assert outcomes(World([30] * 20 + [38, 44]), 30, [40])["best named"] == 1
