"""Each searcher and scheduler that Tune ships either works in a sweep, or is refused before Ray starts.

Most searchers need a package of their own. `make test-searchers` installs those.
"""

import json
import os
import random
import signal
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from ray import tune
from ray.tune import schedulers
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, Searcher
from ray.tune.search.optuna import OptunaSearch

import raydet
from raydet import InputError
from raydet.cluster.tune import space as spaces
from raydet.cluster.tune.searcher import make_proposer
from raydet.store.history import read_history
from raydet.store.sweep import SweepResult

PACKAGES = {
    "optuna": "optuna",
    "hyperopt": "hyperopt",
    "bayesopt": "bayes_opt",
    "ax": "ax",
    "hebo": "hebo",
    "nevergrad": "nevergrad",
    "zoopt": "zoopt",
    "bohb": "hpbandster",
}
TAKE_CHOICES = [name for name in PACKAGES if name != "bayesopt"]
SCHEDULES = [{"every": 1}, {"every": 2, "then": [{"at": 4, "every": 1}]}]
SPACE = {
    "sampling.balance": [True, False],
    "training.batch_size": [2, 4, 8],
    "sampling.repeat_threshold": [0, 0.1, 1],
    "evaluation.schedule": SCHEDULES,
    "training.lr": {"uniform": [0.001, 0.01]},
    "training.steps": {"randint": [5, 9]},
}
SQUARE = {"x": {"uniform": [0, 1]}, "y": {"uniform": [0, 1]}}
POINT = {
    "sampling.balance": False,
    "training.batch_size": 2,
    "sampling.repeat_threshold": 1,
    "evaluation.schedule": SCHEDULES[1],
    "training.lr": 0.003,
    "training.steps": 8,
}


def searcher(name, **arguments):
    """One of Tune's searchers, seeded, and with few random trials before it starts to learn."""
    package = pytest.importorskip(PACKAGES[name], reason=f"{PACKAGES[name]} comes with `make test-searchers`")
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    settings = {
        "optuna": {"seed": 0},
        "hyperopt": {"random_state_seed": 0, "n_initial_points": 8},
        "bayesopt": {"random_search_steps": 4},
        "hebo": {"random_state_seed": 0, "max_concurrent": 2},
        "zoopt": {"budget": 40},
        "bohb": {"seed": 0},
    }.get(name, {})
    if name == "nevergrad":
        settings = {"optimizer": package.optimizers.OnePlusOne}
    return tune.create_searcher(name, **settings, **arguments)


def proposer_for(search, space=SPACE, mode="max"):
    return make_proposer(search, spaces.parse(space), 0, mode)


def tried(proposer, trials, score):
    """The values of so many trials, run one at a time. `score` gives None for one that fails."""
    points = []
    for number in range(trials):
        values = proposer.propose()
        assert values is not None, f"the searcher stopped after {number} trials"
        points.append(values)
        value = score(values)
        if value is not None:
            result = {"score": value, "training_iteration": 1, "hyperband_info": {"budget": 1}}
            proposer.follow(str(number), values)
            proposer.on_result(str(number), result)
        proposer.tell(values, None if value is None else {"score": value})
    return points


def as_json(values):
    """Unlike ==, this tells 1 from true and from 1.0, and refuses numpy's integers."""
    return json.dumps(values, sort_keys=True)


@pytest.mark.parametrize("name", [name for name in TAKE_CHOICES if name != "zoopt"])
def test_first_points_are_tried_as_written_and_in_order(name):
    partial = {"sampling.balance": True, "evaluation.schedule": SCHEDULES[0]}
    proposer = proposer_for(searcher(name, points_to_evaluate=[POINT, partial]))
    first, second, third = tried(proposer, 3, lambda values: values["training.lr"])
    assert as_json(first) == as_json(POINT)
    assert as_json(second) == as_json(second | partial)
    for values in (second, third):
        assert values.keys() == SPACE.keys()
        assert all(as_json(values[key]) in map(as_json, SPACE[key]) for key in list(SPACE)[:4])
        assert 0.001 <= values["training.lr"] <= 0.01 and as_json(values["training.steps"]) in ("5", "6", "7", "8")


def test_bayesopt_tries_its_first_point_and_refuses_choices():
    assert proposer_for(searcher("bayesopt", points_to_evaluate=[{"x": 0.25}]), SQUARE).propose()["x"] == 0.25
    with pytest.raises(InputError, match=r"BayesOptSearch cannot search sampling\.balance"):
        proposer_for(searcher("bayesopt"))


def test_zoopt_tries_one_first_point_and_refuses_a_second_or_a_logarithmic_range():
    assert as_json(proposer_for(searcher("zoopt", points_to_evaluate=[POINT])).propose()) == as_json(POINT)
    with pytest.raises(InputError, match="Give it only one"):
        proposer_for(searcher("zoopt", points_to_evaluate=[POINT, {"training.steps": 5}]))
    with pytest.raises(InputError, match=r"ZOOptSearch cannot search training\.lr"):
        proposer_for(searcher("zoopt"), {"training.lr": {"loguniform": [0.001, 1]}})


@pytest.mark.parametrize("name", TAKE_CHOICES)
def test_a_searcher_keeps_to_the_steps_of_a_range_and_to_a_lone_choice(name):
    space = {"n": tune.qrandint(8, 64, 8), "x": tune.quniform(0.1, 0.9, 0.1), "lone": ["equal"]}
    for values in tried(proposer_for(searcher(name), space), 3, lambda values: values["x"]):
        assert values["n"] in range(8, 65, 8) and values["lone"] == "equal"
        assert values["x"] in [tenths / 10 for tenths in range(1, 10)]


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("name", PACKAGES)
def test_a_searcher_lowers_a_loss_and_raises_a_score(name, mode):
    """Random trials lie about 0.29 from the best point, and a search the wrong way ends 0.38 or more from it."""

    def distance(values):
        return statistics.mean(abs(value - 0.3) for value in values.values())

    is_slow = name in ("ax", "hebo", "bayesopt")  # they fit a costly model, so they get a short search of one key
    trials, space = (9, {"x": SQUARE["x"]}) if is_slow else (60, SQUARE)
    proposer = proposer_for(searcher(name), space, mode)
    points = tried(proposer, trials, lambda values: distance(values) if mode == "min" else -distance(values))
    assert statistics.median(map(distance, points[-trials // 3 :])) < 0.23


@pytest.mark.parametrize("name", PACKAGES)
def test_a_searcher_goes_on_after_a_resume_and_after_failed_trials(name):
    proposer = proposer_for(searcher(name), SQUARE)
    proposer.tell({"x": 0.5, "y": 0.5}, {"score": 0.5})
    proposer.tell({"x": 7, "y": 0.5}, {"score": 0.7})  # from a range that has since been narrowed
    scores = iter([None, 0.2, 0.4, None, 0.1, 0.3, 0.6, 0.5])
    assert len({as_json(values) for values in tried(proposer, 8, lambda values: next(scores))}) > 4


@pytest.mark.parametrize(
    ("point", "message"),
    [
        ({"training.batch_size": 1}, r"training\.batch_size is 1, and its choices are 2, 4, 8"),
        ({"sampling.balance": 0}, r"sampling\.balance is 0, and its choices are true, false"),
        ({"evaluation.schedule": {"every": 3}}, r'evaluation\.schedule is \{"every": 3\}'),
        ({"training.lr": 0.5}, r"training\.lr is 0\.5, and its range is 0\.001 to 0\.01"),
        ({"training.lr": "0.003"}, r'training\.lr is "0\.003"'),
        ({"training.steps": 9}, r"training\.steps is 9, and its range is 5 to 8"),
        ({"training.steps": 6.5}, r"training\.steps is 6\.5"),
        ({"training.rl": 0.003}, r"training\.rl is not searched\. Did you mean 'training\.lr'"),
        ([False, 2], "Give a list of dicts"),
    ],
)
def test_a_first_point_outside_the_space_is_refused(point, message):
    with pytest.raises(InputError, match=rf"OptunaSearch's points_to_evaluate\[1\].*{message}"):
        proposer_for(ConcurrencyLimiter(OptunaSearch(points_to_evaluate=[POINT, point]), 1))


def test_a_partial_point_is_filled_alike_on_a_resume():
    first, again = (proposer_for(OptunaSearch(points_to_evaluate=[{"training.steps": 5}])).propose() for _ in "12")
    assert first == again


def test_points_with_rewards_are_learnt_from_and_must_be_whole():
    points = [{"evaluation.schedule": SCHEDULES[number % 2]} for number in range(30)]
    search = OptunaSearch(points_to_evaluate=points, evaluated_rewards=[0, 1] * 15, seed=0)
    assert proposer_for(search, {"evaluation.schedule": SCHEDULES}).propose() == points[1]
    with pytest.raises(InputError, match=r"has a reward, but no sampling\.balance"):
        proposer_for(OptunaSearch(points_to_evaluate=points[:1], evaluated_rewards=[1]))


def test_a_searcher_serves_one_sweep():
    proposer_for(search := OptunaSearch(points_to_evaluate=[POINT]))
    with pytest.raises(InputError, match="OptunaSearch already has a space"):
        proposer_for(search)


def test_a_limited_searcher_waits_for_a_score():
    proposer = proposer_for(ConcurrencyLimiter(OptunaSearch(points_to_evaluate=[POINT]), 1))
    assert [proposer.propose(), proposer.propose(), proposer.is_exhausted] == [POINT, None, False]
    proposer.tell(POINT, None)
    assert proposer.propose()


class Listed(Searcher):
    """Proposes the given points and then nothing, and keeps what it is told."""

    def __init__(self, points, **arguments):
        super().__init__(**arguments)
        self.points, self.proposed, self.news, self.scores = list(points), [], [], []

    def set_search_properties(self, metric, mode, config, **spec):
        self._metric, self._mode = metric, mode
        return True

    def suggest(self, trial_id):
        if point := self.points.pop(0) if self.points else None:
            self.proposed.append(trial_id)
            self._note("proposed", trial_id)
        return point

    def _note(self, what, trial_id):
        self.news.append((what, self.proposed.index(trial_id)))

    def on_trial_result(self, trial_id, result):
        self._note(f"budget {result.get('hyperband_info', {}).get('budget')}", trial_id)

    def on_pause(self, trial_id):
        self._note("paused", trial_id)

    def on_unpause(self, trial_id):
        self._note("unpaused", trial_id)

    def on_trial_complete(self, trial_id, result=None, error=False):
        self._note("failed" if error else "ended", trial_id)
        self.scores.append(result and result[self.metric])


def test_a_searcher_that_waits_for_nothing_is_asked_again_and_then_given_up():
    proposer = proposer_for(Listed([None, None, {"x": 1}]), {"x": [1, 2]})
    assert tried(proposer, 1, lambda values: 0) == [{"x": 1}]
    assert proposer.propose() is None and proposer.is_exhausted


def test_a_repeater_tries_a_point_with_each_seed():
    search = ConcurrencyLimiter(Repeater(OptunaSearch(points_to_evaluate=[POINT]), repeat=2), 2)
    points = tried(proposer_for(search, SPACE | {"seed": [7, 9]}), 4, lambda values: 0)
    assert points == [point | {"seed": seed} for point in (POINT, points[2]) for seed in (7, 9)]


def test_the_searcher_in_a_repeater_hears_the_mean_over_the_seeds():
    proposer = proposer_for(Repeater(inner := Listed([{"x": 1}]), repeat=2), {"x": [1, 2], "seed": [7, 9]})
    tried(proposer, 2, lambda values: values["seed"])
    assert inner.scores == [8]


def pbt(mutations, **arguments):
    return schedulers.PopulationBasedTraining(
        "training_iteration", perturbation_interval=1, hyperparam_mutations=mutations, synch=True, **arguments
    )


def replayed():
    Path("policy.txt").write_text(json.dumps(["0", "1", 1, 1, {"training.lr": 0.1}, {"training.lr": 0.2}]))
    return schedulers.PopulationBasedTrainingReplay("policy.txt")


REFUSED = {
    "ResourceChangingScheduler cannot resize": lambda: {"scheduler": schedulers.ResourceChangingScheduler()},
    "PopulationBasedTrainingReplay trains one trial": lambda: {"scheduler": replayed()},
    "MedianStoppingRule's time_attr": lambda: {"scheduler": schedulers.MedianStoppingRule()},
    "changes lr, which is not in the space": lambda: {"scheduler": pbt({"lr": [0.1, 0.2]})},
    "changes seed, which cannot change": lambda: {"scheduler": pbt({"seed": [1, 2]}), "space": {"seed": [1, 2]}},
    "scheduler must be one of": lambda: {"scheduler": "asha"},
    "searcher must be a": lambda: {"searcher": OptunaSearch},
    "does BasicVariantGenerator's work": lambda: {"searcher": BasicVariantGenerator()},
    "Repeater tries each point 3 times": lambda: {"searcher": Repeater(OptunaSearch(), repeat=3)},
    "a list of metrics": lambda: {"searcher": OptunaSearch(metric=["bbox/AP", "total_loss"], mode=["max", "min"])},
    "its choices are 0.1, 0.2": lambda: {"searcher": OptunaSearch(points_to_evaluate=[{"training.lr": 0}])},
    "TuneBOHB learns only from its own scheduler": lambda: {"searcher": ConcurrencyLimiter(searcher("bohb"), 2)},
    "which Repeater holds back": lambda: {
        "searcher": Repeater(searcher("bohb")),
        "scheduler": schedulers.HyperBandForBOHB(),
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused_before_ray_starts(toy, monkeypatch, message):
    monkeypatch.setattr("raydet.cluster.connect.connected", lambda: pytest.fail("it went on to start Ray"))
    job = toy({"scaling.workers": 1, "sweep.space": {"training.lr": [0.1, 0.2]}})
    with pytest.raises(InputError, match=message):
        raydet.sweep(job, **REFUSED[message]())


# Real sweeps. In the toy model, a higher rate of these gives a lower loss at every step.
RATES = [0.02, 0.04, 0.01]


def job_for(toy, overrides=None, **sweep):
    settings = {
        "scaling.workers": 1,
        "loggers": [],
        "validation_loss.every": 8,
        "evaluation.best.metric": "total_val_loss",
        "sweep": {"space": {"training.lr": RATES}, "rungs": [3, 6], "concurrency": 1, **sweep},
    }
    return toy(settings | (overrides or {}))


def in_order(rates=RATES):
    return Listed({"training.lr": rate} for rate in rates)


def endings(result):
    return {trial.values["training.lr"]: (trial.status, trial.step) for trial in result.trials}


def bohb(**arguments):
    """Its first bracket takes three trials, and keeps one of them at the first rung."""
    return schedulers.HyperBandForBOHB(max_t=3, stop_last_trials=False, **arguments)


@pytest.mark.on_each_ray
def test_bohb_keeps_the_lowest_loss_and_its_searcher_hears_of_each_pause(cluster, toy):
    search = in_order()
    result = raydet.sweep(job_for(toy), searcher=search, scheduler=bohb())
    assert endings(result) == {0.02: ("stopped", 3), 0.04: ("finished", 8), 0.01: ("stopped", 3)}
    of_the_best = [what for what, number in search.news if number == 1]
    assert of_the_best == ["proposed", "paused", "budget 1", "unpaused", "budget None", "ended"]
    assert search.news.index(("budget 1", 0)) < search.news.index(("proposed", 2))


@pytest.mark.slow
def test_bohb_without_a_searcher_keeps_the_highest_score_of_a_bracket_that_is_not_full(cluster, toy):
    job = job_for(toy, {"evaluation.best.mode": "max"}, space={"training.lr": [0.01, 0.04]})
    assert endings(raydet.sweep(job, scheduler=bohb())) == {0.01: ("finished", 8), 0.04: ("stopped", 3)}


@pytest.mark.slow
def test_tunebohb_learns_from_the_rungs(cluster, toy):
    search = searcher("bohb", points_to_evaluate=[{"training.lr": 0.04}], max_concurrent=2)
    job = job_for(toy, space={"training.lr": {"loguniform": [0.001, 0.04]}}, trials=4)
    result = raydet.sweep(job, searcher=search, scheduler=bohb())
    assert (result.best.name, result.best.values) == ("trial-000", {"training.lr": 0.04})
    assert len(result.trials) == 4 and all(trial.is_over for trial in result.trials)
    assert search.bohber.losses[1][:2] == [rung.score for rung in result.rungs[:2]]
    assert not search.running and not search.paused


@pytest.mark.slow
def test_hyperband_goes_on_when_a_rung_lies_past_several_halvings(cluster, toy):
    """The last two trials are to be halved at step 2 and stopped at step 4, and the first rung is at step 6."""
    rates = [0.001, 0.002, 0.003, 0.004, 0.005]
    scheduler = schedulers.HyperBandScheduler("step", max_t=4, reduction_factor=2)
    with pytest.raises(raydet.TrainingError, match="No trial was trained to its end"):
        raydet.sweep(job_for(toy, space={"training.lr": rates}, rungs=[6]), scheduler=scheduler)
    assert set(endings(SweepResult.read("runs/run-sweep")).values()) == {("stopped", 6)}


class CtrlC(tune.Callback):
    """Interrupts the sweep when its third trial starts."""

    def on_trial_start(self, iteration, trials, trial, **info):
        if trial.trial_id == "002":
            os.kill(os.getpid(), signal.SIGINT)


STOPPERS = {
    "fifo": schedulers.FIFOScheduler,
    "asha": lambda: schedulers.ASHAScheduler(reduction_factor=2),
    "median": lambda: schedulers.MedianStoppingRule("step", grace_period=0, min_samples_required=2),
    "hyperband": lambda: schedulers.HyperBandScheduler(max_t=2, reduction_factor=2, stop_last_trials=False),
    "bohb": bohb,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STOPPERS)
def test_a_scheduler_finds_the_lowest_loss_across_a_resume(cluster, toy, name):
    rates = [0.02, 0.03, 0.04, 0.01]
    job = job_for(toy, space={"training.lr": rates})
    with pytest.raises(KeyboardInterrupt):
        raydet.sweep(job, searcher=in_order(rates), scheduler=STOPPERS[name](), callbacks=[CtrlC()])
    assert not SweepResult.read("runs/run-sweep").trials[2].is_over
    result = raydet.sweep(job, searcher=in_order(rates), scheduler=STOPPERS[name]())
    assert [trial.values["training.lr"] for trial in result.trials] == rates
    assert all(trial.is_over for trial in result.trials) and result.best.values == {"training.lr": 0.04}
    # The two trials that are left fill HyperBand's first bracket, which stops nobody.
    assert result.trials[3].status == ("finished" if name in ("fifo", "hyperband") else "stopped")


def pb2():
    pytest.importorskip("sklearn", reason="scikit-learn comes with `make test-searchers`")
    bounds = {"training.lr": [0.01, 0.04]}
    return tune.create_scheduler(
        "pb2", time_attr="training_iteration", perturbation_interval=1, hyperparam_bounds=bounds, synch=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: pbt({"training.lr": tune.uniform(0.01, 0.04)}), pb2], ids=["pbt", "pb2"])
def test_the_worse_of_a_population_takes_over_from_the_better_across_a_resume(cluster, toy, make):
    """The third trial is proposed only once the searcher has both earlier scores, though their values changed."""
    job = job_for(toy, space={"training.lr": {"uniform": [0.01, 0.04]}}, rungs=[2, 4, 6])
    search = in_order()
    with pytest.raises(KeyboardInterrupt):
        raydet.sweep(job, searcher=ConcurrencyLimiter(search, 2, batch=True), scheduler=make(), callbacks=[CtrlC()])
    assert {("ended", 0), ("ended", 1)} <= set(search.news)
    result = raydet.sweep(job, searcher=in_order(), scheduler=make())
    assert [(trial.status, trial.step) for trial in result.trials] == [("finished", 8)] * 3
    takeover = read_history(result.folder_of(result.trials[0]))[0]
    assert (takeover["step"], takeover["took_over"]) == (2, "trial-001")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PACKAGES if name != "bohb"])
def test_a_sweep_starts_at_a_searchers_first_point_and_can_be_extended(cluster, toy, name):
    for trials in (1, 3):
        job = job_for(toy, space={"training.lr": {"uniform": [0.001, 0.05]}}, scheduler="none", trials=trials)
        result = raydet.sweep(job, searcher=searcher(name, points_to_evaluate=[{"training.lr": 0.02}]))
    rates = [trial.values["training.lr"] for trial in result.trials if trial.status == "finished"]
    assert rates[0] == 0.02 and len(set(rates)) == 3
    assert result.best.values == {"training.lr": max(rates)}
