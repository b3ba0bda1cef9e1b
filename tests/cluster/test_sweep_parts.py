import re
from types import SimpleNamespace

import pytest
from ray import tune
from ray.tune.schedulers import MedianStoppingRule

import raydet
from raydet import InputError
from raydet.cluster import private
from raydet.cluster.tune import scheduler as schedulers
from raydet.cluster.tune import space
from raydet.cluster.tune.plan import SweepPlan
from raydet.cluster.tune.searcher import make_proposer
from raydet.data import datasets
from raydet.job.roles import changes_trial
from raydet.store.sweep import Rung
from tests.support.jobs import hook


def plan_for(tiny, **sweep):
    job = tiny({"scaling.workers": 1, "sweep": {"space": {"seed": [1, 2]}, "rungs": [3, 7], **sweep}})
    return SweepPlan(job, {}, None, False)


@pytest.mark.parametrize("own", [None, MedianStoppingRule("step", grace_period=0, min_samples_required=2)])
def test_a_scheduler_hears_the_scores_from_before_a_resume(tiny, own):
    scheduler, controller = schedulers.make_scheduler(plan_for(tiny), own), SimpleNamespace(get_live_trials=list)
    schedulers.replay(
        scheduler, [Rung("a", 0, 3, 10, True), Rung("b", 0, 3, 50, True), Rung("c", 0, 3, None, False)], 3
    )
    verdicts = []
    for score in (20, 60):
        scheduler.on_trial_add(controller, trial := schedulers._EarlierTrial(str(score)))
        verdicts.append(scheduler.on_trial_result(controller, trial, {"bbox/AP": score, "step": 3, "rung_time": 1}))
    assert verdicts == ["STOP", "CONTINUE"]


def test_a_scheduler_that_could_not_be_fair_or_hear_its_metric_is_refused(tiny):
    plan = plan_for(tiny, scheduler="pbt")
    with pytest.raises(InputError, match="time_total_s"):
        schedulers.make_scheduler(plan, MedianStoppingRule())
    with pytest.raises(InputError, match="pbt has nothing to change"):
        schedulers.make_scheduler(plan, None)
    for metric, message in (
        ("total_val_loss", "add a `validation_loss` section"),
        ("mAP", "'mAP' is not scored"),
        ("num_pos_anchors", "Set its mode"),
    ):
        with pytest.raises(InputError, match=message):
            schedulers.mode_for(MedianStoppingRule("step", metric), plan)


@pytest.mark.parametrize(("metric", "mode"), [("total_loss", "min"), ("loss_cls", "min"), ("bbox/AP50", "max")])
def test_a_scheduler_or_a_searcher_lowers_a_loss(tiny, metric, mode):
    from ray.tune.search.optuna import OptunaSearch

    plan = plan_for(tiny)
    assert private.mode_of(schedulers.make_scheduler(plan, MedianStoppingRule("step", metric))) == mode
    assert schedulers.mode_for(OptunaSearch(metric=metric), plan) == mode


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
            proposer.tell(values, {"score": values["lr"]})

    drawn = list(points())
    assert drawn == list(points())
    assert all(point["a.b"] in choices and 0.001 <= point["lr"] <= 1 and 2 <= point["u"] <= 3 for point in drawn)
    assert {point["n"] for point in drawn} == {0, 1, 2}


def test_optuna_follows_the_scores_from_before_a_resume():
    proposer = make_proposer("optuna", space.parse({"x": {"uniform": [0, 1]}}), 0, "max")
    for number in range(40):
        proposer.tell({"x": number / 40}, {"score": -abs(number / 40 - 0.8)})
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
    assert len({plan.resolve(values).run.key(changes_trial) for values in space.grid(plan.space)}) == 2 * 2
    assert (len(reads), plan.rung_steps) == (1, (2, 4))


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"space": {"training.lr": [0.1, -1]}}, "at training.lr=-1: training.lr"),
        ({"space": {"training.rl": [0.1]}}, "unknown key 'training.rl'"),
        ({"space": {"training.batch_size": [4, 1]}}, "too small for 2 workers"),
        ({"space": {"model.overrides.MODEL.RETINANET.NORM": ["", "Wrong"]}}, "cannot be built"),
        ({"space": {"training.ema": {"uniform": [0.5, 2]}}}, "at training.ema=2"),
        ({"space": {"training.lr": {"loguniform": [0, 1]}}}, "numbers above 0"),
        ({"space": {"training.lr": {"uniform": [1, 2]}}, "search": "grid"}, "is a range"),
        ({"space": {"seed": [1]}, "rungs": [8]}, "Lower them"),
        ({"space": {"training.steps": [40, 80]}, "budget": 4}, "one trial takes 80. Raise it"),
        ({"space": {"name": ["a"]}}, "cannot be swept"),
        ({"space": {"seed": [1, 2]}, "confirm": 1}, "one seed cannot tell"),
    ],
)
def test_the_whole_space_is_checked_before_ray_starts(tiny, tmp_path, sweep, message):
    with pytest.raises(InputError, match=re.escape(message)):
        raydet.sweep(tiny({"scaling.workers": 2, "sweep": sweep}))
    assert not (tmp_path / "runs").exists()


def test_without_a_space_the_data_gives_one_that_starts_at_the_jobs_own_values(tiny):
    plan = SweepPlan(tiny({"scaling.workers": 1}), {}, None, False)
    choices = {key: domain.categories for key, domain in plan.space.items()}
    assert choices["sampling.balance"] == [False, "equal"]
    assert choices["sampling.repeat_threshold"][0] == 0 < len(choices["sampling.repeat_threshold"]) - 1
    assert len(plan.training_steps) == len(plan.jobs)  # no two points draw the same images
    assert plan.is_own({key: listed[0] for key, listed in choices.items()} | {"seed": 9})


def test_only_trials_that_are_watched_differently_share_a_training(tiny):
    space = {"evaluation.schedule.every": [2, 4], "checkpoint.every": [2, 3], "training.lr": [0.003, 0.1]}
    plan = plan_for(tiny, space=space)
    assert (len(plan.jobs), len(plan.training_steps)) == (8, 2)
    assert plan.share_a_training({"seed": 1}, {"seed": 1, "checkpoint.every": 3, "training.lr": 0.003})
    assert not plan.share_a_training({"seed": 1}, {"seed": 1, "training.lr": 0.1})
    with_hook = {"scaling.workers": 1, "hooks": [hook("Scores", by_step=[])], "sweep.space": space}
    plan = SweepPlan(tiny(with_hook), {}, None, False)
    assert not plan.share_a_training({"checkpoint.every": 2}, {"checkpoint.every": 3})
    assert "a hook of yours could act on its scores" in plan.notes[-1]


def test_a_shorter_trial_can_join_a_sweep(tiny):
    by_epochs = {"scaling.workers": 1, "training.steps": None, "training.epochs": 4}
    jobs = [tiny(by_epochs | {"sweep.space": {"training.batch_size": sizes}}) for sizes in ([2, 4], [2, 4, 8])]
    before, now = (SweepPlan(job, {}, None, False) for job in jobs)
    assert before.identity == now.identity


def test_rungs_in_steps_are_the_longest_trials(tiny):
    assert plan_for(tiny, space={"training.steps": [40, 80]}, rungs=[20]).rungs == (0.25,)


@pytest.mark.parametrize(("key", "trials"), [("evaluation.class_prior", 16), ("training.ema", space.MAX_GRID)])
def test_a_budget_sets_the_number_of_trials_only_if_each_costs_a_training(tiny, key, trials):
    assert plan_for(tiny, space={key: {"uniform": [0.1, 0.9]}}, budget=30).trials == trials
