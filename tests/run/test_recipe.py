"""A run goes on with the recipe that it began with, whatever a later release's presets and defaults say."""

import shutil
from pathlib import Path

import pytest
import yaml

import raydet
from raydet.api import folds
from raydet.api.checking import check
from raydet.cluster.tune import outcome
from raydet.cluster.tune.plan import SweepPlan
from raydet.inference.sources import open_model
from raydet.job import jobfile
from raydet.reporting.console import Screen
from raydet.run.earlier import EarlierRun
from raydet.run.resolve import Resolver
from raydet.run.resume import require_same_run
from raydet.run.start import resolve_job
from raydet.store.sweep import SweepResult, Trial
from tests.support import jobs
from tests.support.recipes import LATER_CONFIG, change_the_recipe, without_a_default_scheduler, without_the_section

RELEASED = jobs.ROOT / "tests/store/released"
SHORT = {"training.steps": 4, "training.batch_size": 2, "model.overrides.SOLVER.WEIGHT_DECAY": 0.01}
BACKBONE = "model.overrides.MODEL.BACKBONE.NAME"


def chosen(resolved):
    """All that decides the training, as the workers get it."""
    config = yaml.safe_load(resolved.builder.cfg.dump())
    del config["OUTPUT_DIR"], config["MODEL"]["WEIGHTS"]
    return config, resolved.job.training.model_dump(exclude={"accumulate"}), resolved.eval_steps


@pytest.fixture(scope="module", autouse=True)
def _defaults_that_an_earlier_release_could_have():
    with pytest.MonkeyPatch.context() as patch:
        without_a_default_scheduler(patch)
        yield


@pytest.fixture(scope="module")
def begun(workspace):
    """The folders of a run that was interrupted after two steps, and of the same run unbroken."""
    with workspace() as tiny:
        whole = raydet.train(tiny(SHORT | {"name": "whole"}))
        job = tiny(SHORT | {"hooks": [jobs.hook("Signal", step=2, name="SIGHUP")]})
        with pytest.raises(KeyboardInterrupt):
            raydet.train(job)
    return job.folder, whole.folder


@pytest.fixture(params=["with a recipe", "of an earlier release"])
def run(request, begun, tmp_path):
    """A copy of the interrupted run, in the folder of `tiny`'s jobs."""
    folder = shutil.copytree(begun[0], tmp_path / "runs/run")
    if request.param == "of an earlier release":
        without_the_section(folder)
    return str(folder)


def test_a_resumed_run_is_bit_identical_to_an_unbroken_one(run, begun, tiny, monkeypatch):
    change_the_recipe(monkeypatch)
    assert raydet.train(tiny(SHORT)).step == 4
    assert jobs.differing(run, begun[1]) == []
    assert raydet.train(tiny(SHORT)).status == "finished"


@pytest.mark.parametrize("steps", [5000, None])
def test_a_longer_run_has_the_schedule_that_it_would_have_had(run, tiny, monkeypatch, steps):
    job = tiny(SHORT | {"training.steps": steps})
    expected = chosen(Resolver()(job))
    change_the_recipe(monkeypatch)
    assert chosen(resolve_job(job)) == expected
    assert chosen(resolve_job(raydet.load_job(f"{run}/job.yaml", {"training.steps": steps}))) == expected


def test_what_is_free_on_a_resume_still_follows_the_overrides(run, tiny, monkeypatch):
    change_the_recipe(monkeypatch)
    free = {"training.steps": None, "model.overrides.SOLVER.MAX_ITER": 12, "model.overrides.TEST.EVAL_PERIOD": 5}
    resolved = resolve_job(tiny(SHORT | free))
    require_same_run(EarlierRun.read(run), resolved)
    assert resolved.eval_steps == [5, 10, 12]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"training.lr": 0.5}, "training.lr"),
        ({"training.optimizer": "sgd"}, "training.optimizer"),
        ({"training.ema": 0.5}, "training.ema"),
        ({"training.batch_size": None}, "training.batch_size"),
        ({"model.overrides.SOLVER.WEIGHT_DECAY": 0.02}, "SOLVER.WEIGHT_DECAY"),
        ({"model.overrides.SOLVER.WARMUP_FACTOR": 0.9}, "SOLVER.WARMUP_FACTOR"),
        ({"model.overrides": jobs.TINY_MODEL}, "SOLVER.WEIGHT_DECAY"),
        ({"model.config": "raydet/faster_rcnn_r18"}, ""),
    ],
    ids=str,
)
def test_a_job_that_differs_is_still_refused(run, tiny, monkeypatch, change, named):
    change_the_recipe(monkeypatch)
    with pytest.raises(raydet.InputError, match=f"other settings: {named}"):
        require_same_run(EarlierRun.read(run), resolve_job(tiny(SHORT | change)))


def test_a_run_with_a_recipe_knows_that_its_optimizer_was_the_jobs_choice(toy):
    raydet.train(toy({"training.steps": 1, "training.optimizer": "sgd"}))
    with pytest.raises(raydet.InputError, match=r"other settings: training\.optimizer"):
        raydet.train(toy({"training.steps": 2}))


def test_a_fresh_start_takes_todays_recipe(run, tiny, monkeypatch):
    change_the_recipe(monkeypatch)
    training = resolve_job(tiny(SHORT), fresh=True).job.training
    assert (training.lr, training.optimizer.target, training.ema) == (0.0123, "adam", 0.5)


def test_commands_on_the_job_file_use_the_recipe_of_its_run(run, tiny, monkeypatch):
    job = tiny(SHORT)
    mean = Resolver()(job).builder.cfg.MODEL.PIXEL_MEAN
    change_the_recipe(monkeypatch)
    assert mean == open_model(job, None, print).builder.cfg.MODEL.PIXEL_MEAN != LATER_CONFIG["MODEL.PIXEL_MEAN"]
    checked = check(f"{run}/../../job.yaml", SHORT, None)
    assert checked["eval_steps"] == [4]


@pytest.mark.parametrize("form", ["folder", "file", "lone file"])
def test_a_new_run_from_old_weights_has_todays_recipe_and_their_architecture(begun, tiny, monkeypatch, form):
    weights = begun[1] if form == "folder" else f"{begun[1]}/model_final.pth"
    if form == "lone file":
        weights = shutil.copy(weights, "lone.pth")
    before = Resolver()(tiny()).builder.cfg.MODEL
    change_the_recipe(monkeypatch)
    resolved = Resolver()(tiny({"model.weights": weights}))
    model = resolved.builder.cfg.MODEL
    assert (model.PIXEL_MEAN, model.FPN, model.RETINANET) == (before.PIXEL_MEAN, before.FPN, before.RETINANET)
    assert (resolved.job.training.lr, resolved.job.training.ema, model.BACKBONE.FREEZE_AT) == (0.0123, 0.5, 1)


def test_another_preset_takes_only_the_normalisation_and_another_backbone_nothing(begun, tiny, monkeypatch):
    mean = Resolver()(tiny()).builder.cfg.MODEL.PIXEL_MEAN
    change_the_recipe(monkeypatch)
    start = {"model.weights": begun[1]}
    model = Resolver()(tiny(start | {"model.config": "raydet/faster_rcnn_r18"})).builder.cfg.MODEL
    assert (mean, model.FPN.FUSE_TYPE) == (model.PIXEL_MEAN, "avg")
    model = Resolver()(tiny(start | {BACKBONE: "timm/resnet10t"})).builder.cfg.MODEL
    assert model.PIXEL_MEAN == [1, 2, 3]


def test_the_folds_of_an_audit_share_the_recipe_of_the_first(toy, monkeypatch):
    def train_one(job, screen, fresh):
        raydet.train(job)
        raise KeyboardInterrupt

    job = folds.without_validation(toy({"training.steps": 1}))
    folder = str(Path("audit").absolute())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folds, "train_showing", train_one)
        folds.train_folds(job, 2, folder, False, Screen())
    change_the_recipe(monkeypatch)
    first, second = (raydet.load_job(f"{run}/job.yaml") for run in folds.train_folds(job, 2, folder, False, Screen()))
    assert (second.training, second.recipe) == (first.training, first.recipe)


def plan_of(job, space, fresh=False):
    return SweepPlan(jobfile.override(job, {"sweep": {"space": space}}), {}, None, False, fresh)


@pytest.fixture
def released_sweep(shapes):
    """The job of a sweep of format 5, whose one trial has a rate of 0.01."""
    shutil.copytree(RELEASED / "sweep-5", "runs/run-sweep")
    shutil.copytree(shapes, "data")
    return jobfile.make_absolute(
        raydet.Job(
            imports=["tests.support.toy"],
            python_path=[str(jobs.ROOT)],
            model={
                "config": "raydet/retinanet_r18",
                "weights": "none",
                "overrides": {"MODEL.META_ARCHITECTURE": "Toy"},
            },
            training={"steps": 4, "batch_size": 2},
            data={"train": [{"path": "data/studio_train.json"}], "val": [{"path": "data/studio_val.json"}]},
            validation_loss={"every": 2},
            evaluation={"best": {"metric": "total_val_loss"}},
            scaling={"workers": 1},
        )
    )


def test_new_trials_fresh_seeds_and_best_yaml_keep_a_released_sweeps_recipe(released_sweep, monkeypatch):
    change_the_recipe(monkeypatch)
    plan = plan_of(released_sweep, {"training.lr": [0.01, 0.1]})
    state = SweepResult.read(plan.folder)
    plan.require_same_sweep(state)
    outcome.write_best_job(plan, state)
    best = Resolver()(raydet.load_job(f"{plan.folder}/best.yaml"))
    for resolved, lr in [(plan.resolve({"training.lr": 0.1}), 0.1), (plan.resolve({"seed": 5}), 0.003), (best, 0.01)]:
        training, solver = resolved.job.training, resolved.builder.cfg.SOLVER
        assert (training.lr, training.optimizer.target, training.ema) == (lr, "adamw", None)
        assert solver.LR_SCHEDULER_NAME == "WarmupCosineLR"
    assert plan_of(released_sweep, {"training.lr": [0.01]}, fresh=True).first.job.training.ema == 0.5


def begin_sweep(job, space, keeps_recipes=True):
    """Trains the first trial in this process."""
    plan = plan_of(job, space)
    values = {key: choices[0] for key, choices in space.items()}
    folder = raydet.train(jobfile.override(plan.maker.job_at(values, "trial-000"), {"scaling.workers": 0})).folder
    trial = Trial("trial-000", values, "", "finished", step=1)
    state = SweepResult(plan.folder, plan.metric, plan.mode, plan.identity, trials=[trial], recipes=plan.recipes)
    if not keeps_recipes:
        without_the_section(folder)
        state.recipes = []
    state.write()
    return plan


@pytest.mark.parametrize(
    ("key", "choices", "keeps_recipes"),
    [
        ("model.config", ["raydet/retinanet_r18", "raydet/aligned_r18"], True),
        ("model.overrides.SOLVER.BASE_LR", [0.1, 0.2], True),
        (BACKBONE, ["timm/test_resnet", "timm/resnet10t"], True),
        (BACKBONE, ["timm/test_resnet", "timm/resnet10t"], False),
    ],
)
def test_a_trial_that_had_not_begun_gets_the_recipe_that_it_would_have_had(
    toy, monkeypatch, key, choices, keeps_recipes
):
    job = toy({"training.steps": 1, "scaling.workers": 1})
    expected = chosen(begin_sweep(job, {key: choices}, keeps_recipes).resolve({key: choices[1]}))
    change_the_recipe(monkeypatch)
    assert chosen(plan_of(job, {key: choices}).resolve({key: choices[1]})) == expected


def test_a_sweep_takes_another_model_only_while_its_recipe_is_todays(toy, monkeypatch):
    job = toy({"training.steps": 1, "scaling.workers": 1})
    begin_sweep(job, {"model.config": ["raydet/retinanet_r18"]})
    more = {"model.config": ["raydet/retinanet_r18", "raydet/aligned_r18"]}
    assert len(plan_of(job, more).points) == 2
    change_the_recipe(monkeypatch)
    with pytest.raises(raydet.InputError, match=r"at model\.config=raydet/aligned_r18: .* has none for this model"):
        plan_of(job, more)
