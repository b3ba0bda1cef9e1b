"""Law 6: a project's step, loop, hooks and loader run as under its own script, or the job is refused."""

from pathlib import Path

import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances

import raydet
from raydet import InputError
from raydet.run.resolve import Resolver
from tests.support import own_trainers
from tests.support.jobs import column, differing, hook, weights
from tests.support.ranks import train_on_ranks

MINE = "tests.support.own_trainers"
TRAINERS = ["OwnStep", "InnerStep", "Copy", "Teacher", "OwnHooks", "Accumulates"]
STOP_AT_3 = {"hooks": [hook("Signal", step=2, name="SIGINT")]}  # it takes effect one step later
LAZY = f"""
from detectron2.config import LazyCall as L
from detectron2.data import build_detection_train_loader
from detectron2.model_zoo import get_config
from {MINE} import Knobs, MixUp, marked

model = L(Knobs)(cfg=None)
train, optimizer = get_config("common/train.py").train, get_config("common/optim.py").SGD
lr_multiplier = get_config("common/coco_schedule.py").lr_multiplier_1x
dataloader = get_config("common/data/coco.py").dataloader
dataloader.train.mapper.augmentations = dataloader.test.mapper.augmentations = []
"""
LAZY_LOADERS = {
    "lazy loader": "dataloader.train._target_ = lambda **settings: MixUp(build_detection_train_loader(**settings))",
    "lazy dataset": "dataloader.train.dataset = L(marked)(records=dataloader.train.dataset)",
}


@pytest.fixture
def job_of(tiny):
    """The job of one of the trainer classes."""
    Path("knobs.yaml").write_text(
        "{MODEL: {META_ARCHITECTURE: Knobs}, INPUT: {MIN_SIZE_TRAIN: [32], MIN_SIZE_TEST: 32},"
        " SOLVER: {BASE_LR: 0.02, MAX_ITER: 6, WARMUP_ITERS: 2, STEPS: [4]}, DATALOADER: {NUM_WORKERS: 0}}"
    )
    own_trainers.SEEN.clear()

    def job(trainer, overrides=None):
        model = {"config": "knobs.yaml", "setup": f"{MINE}:add_config", "trainer": f"{MINE}:{trainer}"}
        return tiny({"model": model, "training": {"batch_size": 4, "log_every": 1}} | (overrides or {}))

    return job


def as_its_script_trains(job):
    """The trainer, after the three lines that end a `train_net.py`."""
    cfg = Resolver()(job).builder.cfg.clone()
    cfg.merge_from_list(["OUTPUT_DIR", ".", "MODEL.WEIGHTS", "", "DATASETS.TEST", ()])
    trainer = getattr(own_trainers, job.model.trainer.target.partition(":")[2])(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()
    return trainer


def reported_by(trainer):
    return (getattr(trainer, "teacher", None) or trainer.model).state_dict()


def interrupt(job):
    with pytest.raises(KeyboardInterrupt):
        raydet.train(job)


def images_seen(batches):
    return [Path(sample["file_name"]).name for batch in batches for sample in batch]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_losses_rates_and_weights_are_those_of_the_projects_script_also_after_a_resume(job_of, trainer):
    script = as_its_script_trains(job_of(trainer))
    interrupt(job_of(trainer, STOP_AT_3))
    folder = raydet.train(job_of(trainer)).folder
    for name in ("total_loss", "loss_first", "lr"):
        theirs = {step + 1: value for value, step in script.storage.history(name).values()}
        assert len(theirs) == 6 and column(folder, name) == pytest.approx(theirs, rel=1e-5), name
    torch.testing.assert_close(dict(weights(folder)), dict(reported_by(script)))


@pytest.mark.parametrize("trainer", ["OwnStep", "Copy", "Teacher", "OwnHooks"])
def test_two_ranks_that_are_stopped_and_resumed_give_the_weights_of_the_script(job_of, trainer):
    script = as_its_script_trains(job_of(trainer))
    train_on_ranks(job_of(trainer), 2, stop_at=3)
    torch.testing.assert_close(dict(weights(train_on_ranks(job_of(trainer), 2))), dict(reported_by(script)))


def test_a_hook_that_exchanges_messages_runs_at_the_same_point_on_all_ranks(job_of):
    assert column(train_on_ranks(job_of("InsertsAHook"), 2), "ranks") == dict.fromkeys(range(1, 7), 2)


def test_a_projects_schedule_keeps_all_its_milestones(job_of):
    Path("knobs.yaml").write_text(Path("knobs.yaml").read_text().replace("STEPS: [4]", "STEPS: [2, 3, 6]"))
    folder = raydet.train(job_of("FactorForEachMilestone", {"training.steps": 3})).folder
    assert list(column(folder, "lr").values()) == [0.02, 0.01, 0.005]


def test_a_loader_that_does_not_shuffle_keeps_its_order(job_of):
    raydet.train(job_of("InOrder"))
    files = [Path(file).name for file in Resolver()(job_of("InOrder")).datasets.train.files()]
    assert images_seen(own_trainers.SEEN[-6:]) == [*files, *files[:8]]


def test_weights_of_a_teacher_and_a_student_in_one_file_are_named_as_such(job_of):
    torch.save({"model": {f"{half}.first": torch.ones(2) for half in ("teacher", "student")}}, "both.pth")
    with pytest.raises(InputError, match=r"It holds such a model under 'teacher.', 'student.'"):
        raydet.train(job_of("Teacher", {"model.weights": "both.pth"}))


def test_a_run_that_is_made_longer_follows_the_longer_schedule(job_of):
    raydet.train(job_of("OwnStep"))
    rates = column(raydet.train(job_of("OwnStep", {"training.steps": 12})).folder, "lr")
    assert [rates[step] for step in range(6, 11)] == pytest.approx([0.002, 0.02, 0.02, 0.002, 0.002])


def test_an_own_step_gets_raydets_batches_and_goes_on_with_them_after_a_resume(job_of):
    sampling = {"sampling": {"repeat_threshold": 0.9, "balance": "equal"}}
    raydet.train(job_of("PartsOnly", sampling | {"name": "plain", "training.steps": 12}))
    plain = images_seen(own_trainers.SEEN[-12:])
    interrupt(job_of("OwnStep", sampling | STOP_AT_3))
    raydet.train(job_of("OwnStep", sampling))
    assert images_seen(own_trainers.SEEN[-6:]) == plain[24:]


def test_an_own_step_starts_from_the_jobs_weights_and_is_clipped_as_the_job_says(job_of):
    torch.save({"model": {"first": torch.full((2,), 5.0)}}, "start.pth")
    settings = {"model.weights": "start.pth", "training.clip_norm": 0.5, "training.steps": 1}
    folder = raydet.train(job_of("Copy", settings | {"model.overrides.SOLVER.WEIGHT_DECAY": 0.0})).folder
    assert weights(folder)["first"].tolist() == pytest.approx([5 - 0.02 * 0.5 / 2**0.5] * 2)


@pytest.mark.parametrize(
    ("trainer", "reported"),
    [
        ("ReportsItsMean", "mean"),
        ("SwapsItsMeanIn", "mean"),
        ("ScoresItsMeanAtTheEnd", "mean"),
        ("OnlyPrintsItsMean", "model"),
    ],
)
def test_the_saved_weights_are_those_whose_scores_the_script_reports(job_of, trainer, reported):
    script = as_its_script_trains(job_of(trainer))
    assert not torch.equal(script.mean.module.first, script.model.first)
    folder = raydet.train(job_of(trainer, {"evaluation.schedule.every": 2})).folder
    wanted = script.mean.module if reported == "mean" else script.model
    torch.testing.assert_close(dict(weights(folder)), dict(wanted.state_dict()))


def test_an_evaluation_hook_acts_once_on_each_real_score(job_of):
    settings = {"evaluation.schedule.every": 2, "validation_loss.every": 1, "model.overrides.SOLVER.WARMUP_ITERS": 0}
    folder = raydet.train(job_of("CutsTheRate", settings)).folder
    assert list(column(folder, "lr").values()) == [0.02, 0.02, 0.01, 0.01, 0.005, 0.005]
    assert column(folder, "seen/AP") == {step: score + 1 for step, score in column(folder, "bbox/AP").items()}


def test_a_hook_may_exit_and_a_best_checkpointer_names_the_metric(job_of):
    result = raydet.train(job_of("StopsEarly"))
    assert (result.status, result.step, result.best.metric, result.best.step) == ("stopped", 4, "distance", 2)


def test_a_hook_that_is_registered_outside_the_class_is_refused_until_it_is_waived(job_of):
    Path("hooked_script.py").write_text(
        f"from {MINE} import PartsOnly\n"
        "class Trainer(PartsOnly): pass\n"
        "def main(cfg):\n"
        "    Trainer(cfg).register_hooks([MovingAverage()])\n"
    )
    settings = {"python_path": [str(Path.cwd())], "model.trainer": "hooked_script:Trainer"}
    with pytest.raises(InputError, match=r"hooked_script.py, line 4, registers a hook outside"):
        raydet.train(job_of("", settings))
    assert raydet.train(job_of("", settings | {"model.waive": "register_hooks"})).step == 6


def test_a_trainer_that_changes_its_mapper_keeps_its_loader(job_of):
    raydet.train(job_of("ClosesItsAugmentation"))
    assert [batch[0]["strong"] for batch in own_trainers.SEEN[-6:]] == [True] * 4 + [False] * 2


def test_a_loader_finds_each_training_set_under_a_name_of_its_own(job_of):
    raydet.train(job_of("OneOfEachSet"))
    assert [name.partition("_")[0] for name in images_seen(own_trainers.SEEN[-6:])] == ["studio", "field"] * 6


def test_a_training_set_that_is_looked_up_by_its_registered_name_has_no_held_out_image(job_of, shapes, monkeypatch):
    for catalog in (DatasetCatalog, MetadataCatalog):
        monkeypatch.setattr(catalog, "data", dict(catalog.data))
    register_coco_instances("studio", {}, str(shapes / "studio_train.json"), str(shapes))
    data = {"data": {"train": [{"catalog": "studio", "holdout": 0.25}]}, "training.steps": 12}
    job = job_of("OneOfEachSet", data | {"model.overrides.MINE.MORE_SETS": ["studio"]})
    raydet.train(job)
    assert set(images_seen(own_trainers.SEEN)) <= {Path(file).name for file in Resolver()(job).datasets.train.files()}
    assert len(DatasetCatalog.get("studio")) > len(Resolver()(job).datasets.train)


def test_own_hooks_leave_the_step_to_raydet(job_of):
    whole = raydet.train(job_of("OwnHooks", {"name": "whole"}))
    assert differing(whole.folder, raydet.train(job_of("OwnHooks", {"training.accumulate": 2})).folder) == []
    assert len(own_trainers.SEEN[-1]) == 2


def test_a_hook_after_the_evaluation_sees_its_scores_and_cannot_replace_the_runs_files(job_of):
    folder = raydet.train(job_of("AfterScoring", {"evaluation.schedule.every": 2})).folder
    assert column(folder, "scored_at") == {2: 2, 4: 4, 6: 6}
    assert torch.load(Path(folder, "project/model_best.pth"))["scores"]["bbox"]["AP"] == column(folder, "bbox/AP")[6]
    assert "raydet" in torch.load(Path(folder, "model_best.pth"))


@pytest.mark.parametrize("trainer", ["EditsBatches", "WrapsItsLoader", "Relabels", *LAZY_LOADERS])
def test_the_model_gets_the_batches_of_the_projects_loader(job_of, trainer, capsys):
    Path("lazy.py").write_text(LAZY + LAZY_LOADERS.get(trainer, ""))
    lazy = {"model": {"config": "lazy.py", "weights": "none"}, "training.steps": 6} if trainer in LAZY_LOADERS else {}
    raydet.train(job_of(trainer, lazy))
    assert [[sample["mixed"] for sample in batch] for batch in own_trainers.SEEN[-6:]] == [[True] * 4] * 6
    assert "gives up a bit-identical resume, `accumulate`" in " ".join(capsys.readouterr().out.split())


def test_a_resumed_loader_keeps_its_choice_of_images_and_draws_them_in_another_order(job_of):
    interrupt(job_of("RandomHalf", STOP_AT_3))
    before = images_seen(own_trainers.SEEN[-3:])
    raydet.train(job_of("RandomHalf"))
    after = images_seen(own_trainers.SEEN[-3:])
    assert len(set(before)) == 8 and set(after) == set(before) and after != before


def test_a_loader_that_reads_the_validation_images_by_another_name_is_refused(job_of, monkeypatch):
    records = list(Resolver()(job_of("PartsOnly")).datasets.val[0].records)
    monkeypatch.setitem(DatasetCatalog.data, "everything", lambda: records)
    monkeypatch.delitem(MetadataCatalog.data, "everything", raising=False)
    with pytest.raises(InputError, match=r"studio_val_\d+.png, which is a validation image"):
        raydet.train(job_of("Teacher", {"model.overrides.MINE.LABELLED": ["everything"]}))
    assert not Path("runs/run").exists()


@pytest.mark.parametrize(
    ("trainer", "overrides", "message"),
    [
        ("OwnLoop", {}, r"train\(\) is a loop that raydet cannot pause.*\n.*\n.*model.waive: \[train\]"),
        ("NoTrainerBase", {}, "list these in model.waive: train"),
        ("Copy", {"model.waive": ["__init__"]}, "list these in model.waive: resume_or_load, train, run_step"),
        ("CountsEpochs", {}, "makes the run 40 steps long, and the job has 6. Set training.steps: 40"),
        ("Copy", {"model.waive": ["run_step"]}, "Waive `train` too"),
        ("ChangesItsModel", {}, r"in model.overrides too: MODEL.PIXEL_MEAN: \[1.0, 2.0, 3.0\]"),
        ("OwnStep", {"training.accumulate": 2}, r"training.accumulate cannot work.*\n.*waive: \[run_step\]"),
        ("InnerStep", {"training.precision": "bf16"}, "training.precision cannot work with your project's own step"),
        ("Copy", {"training.scheduler": "tests.support.project:falling"}, "training.scheduler cannot work"),
        ("EditsBatches", {"sampling.balance": "equal"}, r"sampling.balance cannot work.*\n.*\[build_train_loader\]"),
        ("Relabels", {"augment": ["mosaic"], "random_size": {}}, "augment and random_size cannot work"),
        ("Teacher", {"scaling.workers": 3}, "batch_size 4 cannot be divided among 3"),
        ("ReadsAFolder", {"model.overrides.MINE.LABELLED": ["studio_val*"]}, "which is a validation image"),
        ("ReadsAFolder", {"model.overrides.MINE.LABELLED": ["field_val*"]}, "which is not in data.train"),
        ("BrokenStep", {}, r"no such branch.*own_trainers.py, line \d+\)\nWhat may explain it:\n  The run uses your"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(job_of, trainer, overrides, message):
    with pytest.raises(InputError, match=message):
        raydet.train(job_of(trainer, overrides))
    assert not Path("runs/run").exists()


@pytest.mark.parametrize(
    ("trainer", "waived"),
    [
        ("OwnLoop", ["train"]),
        ("NoTrainerBase", ["train"]),
        ("InnerStep", ["run_step"]),
        ("OwnHooks", ["build_hooks"]),
        ("Teacher", ["train", "build_train_loader"]),
    ],
)
def test_what_the_job_waives_gives_way_to_raydets_own(job_of, trainer, waived):
    plain = raydet.train(job_of("PartsOnly", {"name": "plain"}))
    batches = images_seen(own_trainers.SEEN[-6:])
    folder = raydet.train(job_of(trainer, {"model.waive": waived})).folder
    torch.testing.assert_close(weights(folder), weights(plain.folder))
    assert images_seen(own_trainers.SEEN[-6:]) == batches


def test_the_schedule_goes_on_without_the_step_that_stepped_it(job_of):
    folder = raydet.train(job_of("Copy", {"model.waive": ["train", "run_step"]})).folder
    assert list(column(folder, "lr").values()) == pytest.approx([0.02, 0.02, 0.01, 0.01, 0.005, 0.005])


def test_a_run_does_not_go_on_by_another_method_than_it_began_with(job_of):
    waived = {"model.waive": ["run_step"]}
    interrupt(job_of("OwnStep", waived | STOP_AT_3))
    with pytest.raises(InputError, match=r"own code that is run was unset and is now \['step'\]"):
        raydet.train(job_of("OwnStep"))
    assert raydet.train(job_of("OwnStep", waived)).step == 6
