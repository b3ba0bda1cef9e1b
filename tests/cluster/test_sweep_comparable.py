"""All trials of a sweep are scored on one set and by one formula, or it is refused before Ray starts."""

import pytest
from ray.tune.schedulers import ASHAScheduler

import raydet
from raydet import InputError
from raydet.cluster.tune.plan import SweepPlan

HELD_OUT = {"data.val": [], "data.train.0.holdout": 0.5}
BY_LOSS = {"validation_loss.every": 4, "evaluation.best.metric": "total_val_loss"}
OTHER_DATA = "different validation images or labels"


def sweep_of(tiny, settings, space, **more):
    return tiny({"scaling.workers": 1, **settings, "sweep": {"space": space, **more}})


@pytest.mark.parametrize(
    ("settings", "space", "message"),
    [
        (HELD_OUT, {"data.train.0.holdout": [0.5, 0.2]}, f"holdout=0.5 and at .*holdout=0.2 .*{OTHER_DATA}"),
        (HELD_OUT, {"data.train.0.holdout": {"uniform": [0.2, 0.5]}}, OTHER_DATA),
        ({}, {"data.limit": [2, 40]}, OTHER_DATA),
        ({}, {"data.classes": [["circle"], ["circle", "square"]]}, OTHER_DATA),
        ({}, {"evaluation.max_detections": [5, 100]}, "different limits on their detections"),
        ({"evaluation.best.metric": "bbox/APc"}, {"evaluation.frequency_bounds": [[1, 100], [8, 100]]}, "are rare"),
        (BY_LOSS, {"training.class_loss": ["plain", "balanced"]}, "changes what total_val_loss measures"),
        (BY_LOSS, {"model.overrides.MODEL.RETINANET.FOCAL_LOSS_GAMMA": [1.0, 2.0]}, "FOCAL_LOSS_GAMMA, which"),
        (BY_LOSS, {"validation_loss.max_images": [1, 3]}, "validation_loss.max_images, which"),
        ({"evaluation.best.metric": "total_loss"}, {"augment": [[], ["mosaic"]]}, "augment, which"),
    ],
)
def test_trials_that_do_not_compare_are_refused(tiny, tmp_path, settings, space, message):
    with pytest.raises(InputError, match=message):
        raydet.sweep(sweep_of(tiny, settings, space))
    assert not (tmp_path / "runs").exists()


def test_the_job_must_be_scored_as_the_trials_that_race_it(tiny):
    with pytest.raises(InputError, match="your job's own"):
        raydet.sweep(sweep_of(tiny, {}, {"data.limit": [2], "training.lr": [0.1, 0.01]}, budget=10))


def test_what_trials_train_on_may_differ(tiny, shapes):
    studio, field = ({"path": str(shapes / f"{name}_train.json")} for name in ("studio", "field"))
    plan = SweepPlan(sweep_of(tiny, {}, {"data.train": [[studio], [field, studio]]}), {}, None, False)
    assert len(plan.training_steps) == 2


def test_a_validation_loss_compares_how_the_same_model_is_trained(tiny):
    space = {"augment": [[], ["mosaic"]], "model.overrides.SOLVER.WEIGHT_DECAY": [0.0, 0.1], "training.batch_size": [2]}
    assert len(SweepPlan(sweep_of(tiny, BY_LOSS, space), {}, None, False).training_steps) == 4


def test_a_scheduler_may_not_count_in_steps_where_trials_differ_in_length(tiny):
    job = sweep_of(tiny, {}, {"training.steps": [4, 8]})
    with pytest.raises(InputError, match="at the same share of their training"):
        raydet.sweep(job, scheduler=ASHAScheduler("step"))


def test_a_schedulers_own_metric_must_mean_one_thing_too(tiny):
    job = sweep_of(tiny, {}, {"training.class_loss": ["plain", "balanced"]})
    with pytest.raises(InputError, match="changes what total_loss measures"):
        raydet.sweep(job, scheduler=ASHAScheduler(metric="total_loss"))
