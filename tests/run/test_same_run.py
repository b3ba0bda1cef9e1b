"""One comparison says whether two runs are the same, for a resume, for a sweep and for a prediction."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raydet
from raydet.job import keys, roles
from raydet.job.jobfile import override
from raydet.run.resolve import Resolver
from raydet.store.run import ResolvedRun, differences

CONCERNS = {
    "resume": roles.blocks_resume,
    "scores": roles.changes_scores,
    "training": roles.changes_training,
    "trial": roles.changes_trial,
}
LEAST = raydet.Job(model={"config": "any"})


def described(job):
    return ResolvedRun(keys.fixed_settings(job), keys.free_settings(job), {}, "config.yaml")


@pytest.mark.parametrize(
    ("change", "differs_for"),
    [
        ({"training.lr": 0.5}, {"resume", "scores", "training", "trial"}),
        ({"model.overrides.INPUT.MIN_SIZE_TRAIN": 80}, {"resume", "scores", "training", "trial"}),
        ({"model.overrides.TEST.DETECTIONS_PER_IMAGE": 7}, {"scores", "training", "trial"}),
        ({"data.limit": 5}, {"resume", "scores", "training", "trial"}),
        ({"training.steps": 99}, {"scores", "training", "trial"}),
        ({"evaluation.schedule.every": 1}, {"scores", "trial"}),
        ({"evaluation.schedule.every": 1000}, {"scores"}),  # only the last step is scored, as before
        ({"sampling.repeat_threshold": 1e-6}, {"resume", "scores"}),  # it repeats no image
        ({"training.accumulate": 2}, {"training", "trial"}),
        ({"checkpoint.every": 3}, {"trial"}),
        ({"name": "other"}, set()),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_what_a_change_to_the_job_matters_for(toy, change, differs_for):
    job = toy({"evaluation.schedule.every": 100, "sampling.repeat_threshold": 0})
    before = Resolver()(job).run
    now = Resolver()(override(job, change)).run
    assert {name for name, concern in CONCERNS.items() if differences(before, now, concern)} == differs_for


@pytest.mark.parametrize("concern", CONCERNS)
def test_a_stored_run_is_the_run_that_its_job_resolves_to(toy, concern):
    job = toy({"scaling.cpus_per_worker": 1, "scaling.gpus_per_worker": 0})
    stored = ResolvedRun.read(raydet.train(job).folder)
    assert differences(stored, Resolver()(job).run, CONCERNS[concern]) == {}


def test_starting_weights_of_one_name_in_two_folders_are_two_trials():
    one, other = (described(override(LEAST, {"model.weights": f"/{folder}/model_best.pth"})) for folder in "ab")
    assert one.key(roles.changes_trial) != other.key(roles.changes_trial)


def test_a_config_key_on_one_side_alone_differs_unless_a_library_added_it():
    before = described(LEAST)
    now = replace(before, identity=before.identity | {"MODEL.MINE": 1, "MODEL.NEWER": 1})
    found = differences(before, now, roles.blocks_resume, is_library_key=lambda key: key == "MODEL.NEWER")
    assert list(found) == ["MODEL.MINE"]


CHOICES = {"seed": [0, 1], "training.steps": [5, 6], "training.log_every": [1, 2], "sampling.balance": [False, True]}
JOBS = st.fixed_dictionaries({key: st.sampled_from(values) for key, values in CHOICES.items()})


@settings(max_examples=40, deadline=None, derandomize=True)
@given(JOBS, JOBS, st.sampled_from(list(CONCERNS.values())))
def test_two_runs_share_a_key_just_when_nothing_differs(one, other, concern):
    one, other = (described(override(LEAST, values)) for values in (one, other))
    assert (one.key(concern) == other.key(concern)) == (not differences(one, other, concern))
