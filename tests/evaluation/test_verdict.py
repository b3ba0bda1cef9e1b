"""A sweep's ranking, race and verdict, on scores that are written by hand."""

from itertools import islice

import numpy as np
import pytest
from scipy import stats

from raydet.cluster.tune.budget import Budget
from raydet.cluster.tune.confirmation import Confirmer, fresh_seeds
from raydet.evaluation.race import smallest_gain
from raydet.evaluation.standings import Standings
from raydet.evaluation.verdict import gains, image_noise, seed_alpha
from raydet.reporting.conclusion import verdict_of
from raydet.store.sweep import Rung, SweepResult, Trial
from tests.support.simulated_sweeps import SimulatedSweep, World

OWN = 0.003


def run(values, score, status=None, name="trial", **more):
    """One without a score has failed."""
    status = status or ("failed" if score is None else "finished")
    return Trial(name, values, "", status, **{"step": 100, "length": 100, "score": score} | more)


def searched(scores, metric="bbox/AP", mode="max"):
    """`scores` is by learning rate."""
    sweep = SweepResult("runs/a-sweep", metric, mode, {}, own_values={"lr": OWN}, length=100)
    for number, (rate, score) in enumerate(scores.items()):
        sweep.trials.append(run({"lr": rate}, score, name=f"trial-{number:03}", is_own=rate == OWN, seconds=60))
    return sweep


def confirm(sweep, rate, scores, seconds=60):
    for seed, score in enumerate(scores, 1):
        values = {"seed": seed} if rate == OWN else {"lr": rate, "seed": seed}
        sweep.confirmation.append(run(values, score, name=f"confirm-{len(sweep.confirmation):03}", seconds=seconds))


def test_an_interval_is_students_for_two_samples_of_one_spread():
    own, other = [10.0, 12.5, 11.0, 9.0], [13.0, 14.0, 12.0, 15.5]
    (gain,) = gains(dict(enumerate(own)), [dict(enumerate(other))])
    test = stats.ttest_ind(other, own, alternative="greater")
    assert gain.low == pytest.approx(test.confidence_interval(1 - seed_alpha(0, 4)).low)


def test_settings_that_share_their_luck_are_compared_seed_by_seed():
    own, other = [10.0, 20.0, 15.0, 5.0], [10.5, 20.52, 15.49, 5.51]
    (gain,) = gains(dict(enumerate(own)), [dict(enumerate(other))])
    test = stats.ttest_rel(other, own, alternative="greater")
    assert gain.low == pytest.approx(test.confidence_interval(1 - seed_alpha(0, 4) / 10).low)
    assert gain.low > 0.4


def test_quiet_settings_do_not_make_a_noisy_one_a_winner():
    quiet = dict(enumerate([30.0, 30.01, 29.99, 30.0]))
    noisy, *_ = gains(quiet, [dict(enumerate([36.0, 27.0, 38.0])), *[quiet] * 20])
    assert noisy.low < 0


def test_the_variance_over_images_is_the_part_that_all_seeds_share():
    random = np.random.default_rng(0)
    shared, by_seed = random.normal(0, 2, 4000), random.normal(0, 3, (6, 4000))
    assert image_noise(2 * (shared + by_seed), 100).variance == pytest.approx(4, rel=0.15)
    assert image_noise(2 * by_seed, 100).variance == 0
    assert image_noise(2 * by_seed, 3).degrees == 2


def test_a_winner_is_named_with_its_cost_its_weights_and_what_became_of_the_others():
    sweep = searched({OWN: 30, 0.01: 35, 0.1: None, 0.001: 12})
    sweep.trials[0].seconds, sweep.trials[1].seconds, sweep.untried = 60, 90, 2
    sweep.trials[3].status, sweep.trials[3].reason = "stopped", "scheduler"
    confirm(sweep, OWN, [30.2, 29.8, 30])
    confirm(sweep, 0.01, [34.8, 35.2, 35], seconds=90)
    verdict = verdict_of(sweep)
    assert (verdict.outcome, verdict.values, verdict.gain) == ("better", {"lr": 0.01}, pytest.approx(5))
    assert verdict.weights == "runs/a-sweep/trial-001/model_best.pth"
    assert verdict.text == (
        f"lr 0.01 beats your job by 5.0 AP ({verdict.low:.1f} to {verdict.high:.1f}) on these validation images.\n"
        "A training takes 1.50 times as long: 1:30 against 1:00.\n"
        "Of 6 settings: 2 trained to the end, 1 stopped early, 1 failed, 2 untried.\n"
        "Its weights are a-sweep/trial-001/model_best.pth."
    )


def test_a_lower_loss_is_a_gain():
    sweep = searched({OWN: 3, 0.01: 2}, "total_val_loss", "min")
    confirm(sweep, OWN, [3.02, 2.98, 3])
    confirm(sweep, 0.01, [1.98, 2.02, 2])
    verdict = verdict_of(sweep)
    assert (verdict.outcome, verdict.gain) == ("better", pytest.approx(1))


def test_a_bound_names_the_one_setting_that_it_is_about():
    sweep = searched({OWN: 30, 0.004: 30.1, 0.001: 29})
    confirm(sweep, OWN, [30, 30.2, 29.9])
    confirm(sweep, 0.004, [30.1, 30.1, 30])
    verdict = verdict_of(sweep)
    assert (verdict.outcome, verdict.values) == ("no_difference", {"lr": OWN})
    assert "The best other setting, lr 0.004, differs from it by" in verdict.text
    assert "That interval is for that setting only." in verdict.text
    assert verdict.weights.endswith("trial-000/model_best.pth")


def test_where_nothing_was_learnt_no_gain_is_ruled_out():
    sweep = searched({OWN: 0, 0.01: 0})
    confirm(sweep, OWN, [0, 0])
    confirm(sweep, 0.01, [0, 0])
    verdict = verdict_of(sweep)
    assert (verdict.outcome, verdict.high) == ("no_difference", None)
    assert "every run scored 0 AP" in verdict.text
    assert Confirmer(sweep, 0).propose() is None


def test_a_leader_that_fails_on_a_fresh_seed_gives_way_to_a_real_winner():
    sweep = searched({OWN: 30, 0.1: 36, 0.01: 35})
    confirm(sweep, OWN, [30.1, 29.9, 30])
    confirm(sweep, 0.1, [36, 36.1, None])
    confirm(sweep, 0.01, [34.9, 35.1, 35])
    assert verdict_of(sweep).values == {"lr": 0.01}


def test_a_job_that_only_diverges_is_given_up_and_the_leader_is_named():
    sweep = searched({OWN: None, 0.001: 30, 0.0001: 20})
    confirm(sweep, OWN, [None, None])
    verdict = verdict_of(sweep)
    assert Confirmer(sweep, 0).propose() is None
    assert (verdict.outcome, verdict.values) == ("unconfirmed", {"lr": 0.001})
    assert "Your job has failed with its last 3 seeds" in verdict.text


@pytest.mark.parametrize("ending", [{"score": None}, {"score": 3, "status": "stopped", "reason": "scheduler"}])
def test_a_setting_is_not_ranked_by_its_one_surviving_seed(ending):
    sweep = searched({})
    sweep.trials = [run({"lr": OWN, "seed": seed}, score, is_own=True) for seed, score in enumerate([30, 30.5, 31])]
    sweep.trials += [run({"lr": 0.03, "seed": 0}, 32), *(run({"lr": 0.03, "seed": seed}, **ending) for seed in (1, 2))]
    assert sweep.best.values["lr"] == verdict_of(sweep).values["lr"] == OWN


def test_a_lucky_seed_does_not_win_and_is_not_used_again():
    sweep = searched({})
    scores = {("a", 1): 6.8, ("a", 2): 2.1, ("b", 1): 5.0, ("b", 2): 5.2}
    sweep.trials = [run({"x": setting, "seed": seed}, score) for (setting, seed), score in scores.items()]
    verdict = verdict_of(sweep, command="raydet sweep a.yaml")
    assert (verdict.outcome, verdict.values, sweep.best.values["x"]) == ("unconfirmed", {"x": "b"}, "b")
    assert "`raydet sweep a.yaml sweep.budget=" in verdict.text
    assert (sweep.settings[1].mean, sweep.settings[1].spread) == pytest.approx((4.45, 4.7 / 2**0.5))
    assert list(islice(fresh_seeds(sweep, 0), 2)) == [3, 4]


def test_more_evaluations_are_not_more_luck_whichever_key_gave_them():
    sweep, halved = searched({}), {"half_gaps": [0.1], "image_groups": 50}
    sweep.trials = [
        run({"training.batch_size": 2}, 31, fair_score=29.9, **halved),
        run({"training.batch_size": 8}, 30, fair_score=30, **halved),
    ]
    assert sweep.best is sweep.trials[1]


def test_a_metric_that_cannot_be_halved_is_ranked_by_the_best_of_as_many_evaluations():
    sweep = searched({}, "my_error", "min")
    sweep.trials = [run({"every": 1}, 1, tries=[9, 1, 4, 6, 2, 5]), run({"every": 3}, 3, tries=[3, 7])]
    assert sweep.fair_scores(sweep.trials) == [4, 3]


@pytest.mark.parametrize(
    ("own_watched_closely", "expected"), [(30, [(1, 400), (2, 400)]), (30.5, [(1, 400), (0, 100), (2, 400)])]
)
def test_the_schedules_of_one_training_take_one_place(own_watched_closely, expected):
    scores = {(0, 400): 30, (0, 100): own_watched_closely, (1, 400): 31, (1, 100): 31, (2, 400): 29, (2, 100): 29}
    sweep = searched({})
    for (threshold, every), score in scores.items():
        more = {"is_own": (threshold, every) == (0, 400), "training": str(threshold), "evaluations": 400 // every}
        sweep.trials.append(run({"threshold": threshold, "every": every}, score, **more))
    assert [tuple(item.values.values()) for item in Standings.of(sweep).contenders] == expected


def test_with_confirm_the_two_leaders_and_the_job_get_its_seeds_unless_one_cannot_win():
    sweep = SimulatedSweep(World([30, 35, 0, -5]), np.random.default_rng(0))
    sweep.run(confirm=8)
    rates = [trial.values.get("training.lr") for trial in sweep.state.confirmation]
    assert (rates.count(None), rates.count(1)) == (8, 8)
    assert 2 <= rates.count(2) <= 3
    assert 3 not in rates


def test_the_job_takes_part_where_the_search_has_left_it_out():
    assert Confirmer(searched({0.01: 30, 0.1: 31}), 7).propose() == {"seed": 8}


def test_a_stopped_setting_gets_a_seed_once_the_leader_has_fallen_behind_it():
    sweep = searched({OWN: 30, 0.01: 31, 0.001: 9.9})
    sweep.trials[2].status, sweep.trials[2].reason = "stopped", "scheduler"
    sweep.rungs = [
        Rung(trial.name, 0, 25, score, True) for trial, score in zip(sweep.trials, (10, 10, 9.9), strict=True)
    ]
    assert Confirmer(sweep, 0).propose() == {"lr": 0.01, "seed": 1}
    confirm(sweep, 0.01, [28])
    assert Confirmer(sweep, 0).propose() == {"lr": 0.001, "seed": 1}


def test_a_score_that_rests_on_anothers_weights_is_no_evidence_for_its_values():
    sweep = searched({OWN: 30, 0.01: 40})
    sweep.trials[1].has_taken_over = True
    confirm(sweep, OWN, [30.1, 29.9, 30])
    confirm(sweep, 0.01, [32.9, 33.1, 33])
    verdict = verdict_of(sweep)
    assert (verdict.outcome, verdict.weights) == ("better", "runs/a-sweep/confirm-003/model_best.pth")


def test_a_larger_budget_can_show_a_smaller_gain():
    sweep = searched({OWN: 30, 0.01: 31})
    assert smallest_gain(Standings.of(sweep), 10) is None
    confirm(sweep, OWN, [29, 31])
    confirm(sweep, 0.01, [32, 30])
    # Eleven more runs give each 8 seeds, and the spread of 1 then has 15 degrees of freedom.
    assert smallest_gain(Standings.of(sweep), 11) == pytest.approx(stats.t.isf(seed_alpha(0, 8), 15) * (2 / 8) ** 0.5)
    assert smallest_gain(Standings.of(sweep), 2) > 2 * smallest_gain(Standings.of(sweep), 11)


def test_a_stopped_trial_and_a_shared_training_leave_their_steps_to_others():
    sweep, budget = searched({OWN: 30, 0.01: 31}), Budget(100, 6, search_share=0.5)
    sweep.trials += [run({"lr": 0.1}, None, "running", "third", step=10), run({}, 30, trained_with="trial-000")]
    shorter = run({"lr": 1}, None, "interrupted", "next", step=0, length=75)
    assert not budget.can_search(sweep, shorter)
    sweep.trials[2].status, sweep.trials[2].step = "stopped", 25
    assert budget.can_search(sweep, shorter)


def test_half_of_the_minutes_are_kept_for_fresh_seeds_and_no_run_starts_that_cannot_end():
    sweep, budget = searched({OWN: 30, 0.01: 31}), Budget(100, seconds=600, search_share=0.5)
    trial = run({"lr": 1}, None, "interrupted", "next", step=0)
    sweep.seconds = sweep.search_seconds = 301
    assert (budget.can_search(sweep, trial), budget.can_pay(sweep, trial)) == (False, True)
    sweep.seconds = 545
    assert not budget.can_pay(sweep, trial)


def test_where_every_confirmation_fails_the_best_trial_leads_and_not_one_that_was_never_retried():
    sweep = searched({0.001: 30, 0.002: 29, 0.02: 0})
    for rate in (OWN, 0.001, 0.002):
        confirm(sweep, rate, [None])
    verdict = verdict_of(sweep)
    assert (verdict.outcome, verdict.values) == ("unconfirmed", {"lr": 0.001})
    assert "every run with a new seed has failed" in verdict.text
