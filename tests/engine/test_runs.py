"""What happens to a run, in this process unless it takes two ranks to show."""

import errno
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch

import raydet
from raydet import InputError, TrainingError
from raydet.store.checkpoints import Checkpoints
from raydet.store.result import RunResult
from tests.support.hooks import images_by_step
from tests.support.jobs import column, differing, edit_json, hook, rows, weights
from tests.support.ranks import train_on_ranks

DEFORMABLE = {
    "config": "Misc/mask_rcnn_R_50_FPN_1x_dconv_c3-c5.yaml",
    "weights": "none",
    "overrides": {"INPUT.MIN_SIZE_TRAIN": 64, "INPUT.MIN_SIZE_TEST": 64},
}


def scored_by(*pairs, **best):
    return {
        "hooks": [hook("Scores", by_step=[list(pair) for pair in pairs])],
        "evaluation.best": {"metric": "score", "mode": "max", **best},
    }


@pytest.fixture
def result_json(trained):
    return json.loads(Path(trained.folder, "result.json").read_text())


def test_the_result_says_how_the_run_ended(result_json):
    assert (result_json["version"], result_json["status"], result_json["step"]) == (1, "finished", 60)


def test_the_result_and_the_weights_name_the_classes(trained, result_json):
    classes = ["circle", "square", "triangle", "cross"]
    assert result_json["classes"] == classes
    assert torch.load(Path(trained.folder, "model_best.pth"))["raydet"]["classes"] == classes


def test_the_results_best_is_the_highest_score(trained, result_json):
    assert result_json["best"]["value"] == max(column(trained.folder, "bbox/AP").values()) > 5


def test_the_result_says_where_the_time_went(result_json):
    assert {"data", "compute", "validation", "evaluation", "checkpoints"} <= set(result_json["seconds"])


def test_the_metrics_have_the_names_that_the_manual_gives(trained):
    of_training = {"total_loss", "lr", "size", "images_per_second"}
    of_validation = {"total_val_loss", "val_loss_cls", "bbox/AP50", "bbox/AP-circle"}
    assert of_training | of_validation <= set(rows(trained.folder)[-1])


def test_the_score_is_the_mean_over_the_validation_sets(trained):
    last = rows(trained.folder)[-1]
    assert last["bbox/AP"] == pytest.approx((last["studio/bbox/AP"] + last["field/bbox/AP"]) / 2)


def test_the_total_validation_loss_is_the_sum_of_its_parts(trained):
    last = rows(trained.folder)[-1]
    assert last["total_val_loss"] == pytest.approx(last["val_loss_cls"] + last["val_loss_box_reg"])


def test_the_stored_job_trains_the_same_weights_again(tiny):
    first = raydet.train(tiny({"training": {"epochs": 1.5, "batch_size": 3}}))
    again = raydet.train(raydet.load_job(f"{first.folder}/job.yaml", ["name=again"]))
    assert first.step == 9  # 16 images in batches of 3 are an epoch of 6 steps
    assert differing(first.folder, again.folder) == []


def test_a_finished_run_is_left_alone(toy, capsys):
    first = raydet.train(toy())
    written = Path(first.folder, "model_final.pth").stat().st_mtime_ns
    assert raydet.train(toy()) == first
    assert Path(first.folder, "model_final.pth").stat().st_mtime_ns == written
    assert "already finished" in capsys.readouterr().out


def test_more_steps_extend_a_finished_run(toy):
    raydet.train(toy())
    longer = raydet.train(toy({"training.steps": 12, "hooks": [hook("Watch", folder="seen")]}))
    assert list(images_by_step("seen")) == [9, 10, 11, 12]
    assert [row["step"] for row in rows(longer.folder)] == [2, 4, 6, 8, 10, 12]


def test_fresh_sets_a_finished_run_aside(toy):
    raydet.train(toy())
    assert raydet.train(toy({"training.lr": 0.01, "training.steps": 2}), fresh=True).step == 2
    (old,) = Path("runs").glob("run.old-*")
    assert RunResult.read(str(old)).step == 8


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"training.lr": 0.1}, "training.lr was 0.003 and is now 0.1"),
        ({"data.limit": 3}, "the training data was '16 images"),
        ({"data.classes": ["square", "circle"]}, "the classes was"),
        ({"model.overrides.SOLVER.WEIGHT_DECAY": 0.5}, "SOLVER.WEIGHT_DECAY was 0.05 and is now 0.5"),
        ({"random_size": {"interval": 3}}, "random_size was None"),
        ({"training.steps": 1}, "already at step 2"),
    ],
)
def test_a_resume_with_other_settings_is_refused_with_the_difference(toy, change, shown):
    before = raydet.train(toy({"training.steps": 2}))
    with pytest.raises(InputError, match=re.escape(shown)):
        raydet.train(toy(change))
    assert RunResult.read(before.folder) == before


def test_a_folder_of_someone_elses_files_is_not_written_to(toy):
    Path("runs/run").mkdir(parents=True)
    Path("runs/run/config.yaml").write_text("mine")
    with pytest.raises(InputError, match="raydet did not write"):
        raydet.train(toy())
    assert {file.name: file.read_text() for file in Path("runs/run").iterdir()} == {"config.yaml": "mine"}


def test_the_best_survives_a_resume_and_zero_is_a_score_and_nan_is_not(toy):
    scores = scored_by((1, "nan"), (2, 0), (3, -5), (4, "nan"), (6, -1), (8, 0))
    raydet.train(toy({**scores, "training.steps": 4}))
    result = raydet.train(toy(scores))
    assert (result.best.step, result.best.value) == (2, 0)
    assert torch.load(f"{result.folder}/model_best.pth")["raydet"]["step"] == 2


def test_patience_ends_a_run_with_a_complete_folder(toy):
    job = toy(scored_by((1, 5), (2, 4), (3, 4.5), (4, 4), (5, 3), mode="min", patience=2))
    result = raydet.train(job)
    assert (result.status, result.reason, result.step, result.best.step) == ("stopped", "patience", 4, 2)
    assert all(Path(result.folder, name).exists() for name in ("model_final.pth", "report.html"))
    assert raydet.train(job) == result


def test_the_best_can_be_the_lowest_validation_loss(toy):
    result = raydet.train(toy({"validation_loss.every": 2, "evaluation.best.metric": "total_val_loss"}))
    assert result.best.value == min(column(result.folder, "total_val_loss").values())


def test_scores_use_an_edited_validation_file(tiny, shapes, tmp_path):
    shutil.copy(shapes / "studio_val.json", "val.json")
    val = {"data.val": [{"path": "val.json", "images": str(shapes)}]}
    raydet.train(tiny({**val, "training.steps": 2}))
    edit_json(
        "val.json",
        lambda content: content.update(annotations=[a for a in content["annotations"] if a["category_id"] == 1]),
    )
    result = raydet.train(tiny({**val, "training.steps": 4}))
    assert [name for name in result.metrics if "AP-" in name] == ["bbox/AP-circle"]
    assert result.best.step == 4


def test_nan_on_one_rank_stops_all_before_the_next_checkpoint_and_names_its_step(tiny):
    job = tiny({"hooks": [hook("SpoilLoss", step=4, rank=1)], "checkpoint.every": 3, "training.log_every": 100})
    with pytest.raises(TrainingError, match="loss_cls is nan at step 4, on rank 1"):
        train_on_ranks(job, 2)
    assert Checkpoints(job.folder).newest_step() == 3


def test_nan_inside_faster_rcnns_forward_pass_names_the_first_bad_step(tiny):
    job = tiny(
        {"model.config": "raydet/faster_rcnn_r18", "hooks": [hook("SpoilLoss", step=3)], "training.log_every": 100}
    )
    with pytest.raises(TrainingError, match="loss_cls is nan at step 3"):
        raydet.train(job)
    assert RunResult.read(job.folder).status == "failed"


def test_a_validation_loss_that_is_not_finite_names_the_loss_and_the_images(tiny):
    job = tiny({"validation_loss.every": 2, "hooks": [hook("SpoilLoss", step=2, training=False)]})
    with pytest.raises(TrainingError, match=r"val_loss_cls is nan at step 2, on .*studio_val_000\.png"):
        raydet.train(job)


def test_a_truncated_image_stops_every_rank_with_its_name(toy, shapes, tmp_path):
    shutil.copytree(shapes, "data")
    image = Path("data/images/field_train_001.png")
    image.write_bytes(image.read_bytes()[:2000])
    job = toy({"data.train": [{"path": "data/field_train.json"}], "training.batch_size": 2})
    with pytest.raises(InputError, match=r"field_train_001\.png cannot be read"):
        train_on_ranks(job, 2)


def test_ctrl_c_saves_and_the_same_call_resumes(toy):
    whole = raydet.train(toy({"name": "whole"}))
    job = toy({"hooks": [hook("Signal", step=4, name="SIGINT")]})
    with pytest.raises(KeyboardInterrupt):
        raydet.train(job)
    assert (RunResult.read(job.folder).status, Checkpoints(job.folder).newest_step()) == ("interrupted", 5)
    assert differing(whole.folder, raydet.train(job).folder) == []


def test_a_full_disk_says_so_and_leaves_the_previous_checkpoint_usable(toy, monkeypatch):
    whole = raydet.train(toy({"name": "whole"}))
    job, fsync = toy({"checkpoint.every": 2, "checkpoint.keep": 1}), os.fsync

    def fill_up(descriptor):
        if "step-00000004" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match=r"checkpoint of step 4 .*No space left"):
        patch.setattr(os, "fsync", fill_up)
        raydet.train(job)
    assert [name[:13] for name in os.listdir(f"{job.folder}/checkpoints")] == ["step-00000002"]
    assert differing(whole.folder, raydet.train(job).folder) == []


def test_a_damaged_newest_checkpoint_is_trained_over_from_the_one_before(toy, capsys):
    whole = raydet.train(toy({"name": "whole"}))
    job = toy({"checkpoint.every": 3, "hooks": [hook("Signal", step=4, name="SIGTERM", marker="sent")]})
    with pytest.raises(KeyboardInterrupt):
        raydet.train(job)
    next(Path(job.folder).glob("checkpoints/step-00000005-*/state.pt")).write_bytes(b"damaged")
    assert differing(whole.folder, raydet.train(job).folder) == []
    assert re.search("step-00000005-.* is damaged.*Resuming from step 3", capsys.readouterr().out, re.DOTALL)


def test_checkpoints_also_come_by_the_clock(toy):
    job = toy({"checkpoint": {"every_minutes": 1e-9, "keep": 20}, "training.steps": 3})
    assert len(Checkpoints(raydet.train(job).folder).names()) == 3


def test_a_hook_state_that_needs_pickle_fails_before_the_first_step(toy):
    with pytest.raises(TrainingError, match="UnsafeState"):
        raydet.train(toy({"hooks": [hook("UnsafeState"), hook("Fail", step=1)]}))


def test_the_moving_average_is_what_is_exported(tiny):
    def scale(steps, **training):
        overrides = {"imports": ["tests.support.toy"], "model.overrides.MODEL.META_ARCHITECTURE": "Toy", "data.val": []}
        overrides["model.overrides.SOLVER"] = {"LR_SCHEDULER_NAME": "WarmupMultiStepLR", "WARMUP_ITERS": 0}
        job = tiny({**overrides, "training": {"steps": steps, "batch_size": 2, "lr": 0.1, **training}})
        return weights(raydet.train(job, fresh=True).folder)["scale"]

    after_one = 0.1 * torch.ones(3) + 0.9 * scale(1)  # the decay starts at step / (step + 9)
    torch.testing.assert_close(scale(2, ema=0.15), 0.15 * after_one + 0.85 * scale(2))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.config": "raydet/retinanet_18"}, "Did you mean 'raydet/retinanet_r18'"),
        ({"model.overrides.SOLVER.BASE_RL": 1}, "Did you mean 'SOLVER.BASE_LR'"),
        ({"model.overrides.SOLVER.MAX_ITER": "long"}, "takes a value like"),
        ({"model.overrides.DATALOADER.SAMPLER_TRAIN": "Mine"}, "TrainingSampler or RepeatFactorTrainingSampler"),
        ({"model.weights": "absent.pth"}, "absent.pth does not exist"),
        ({"model": {"config": "COCO-Detection/fast_rcnn_R_50_FPN_1x.yaml"}}, "precomputed proposals"),
        ({"model": DEFORMABLE}, "on GPUs only"),
        ({"imports": ["absent_module"]}, "'absent_module' cannot be imported"),
        ({"hooks": [hook("Fail", stpe=1)]}, "does not take these arguments"),
        ({"data.mapper": "json:loads"}, "the mapper fails on"),
        ({"data.val": [], "validation_loss.every": 2}, "needs validation data"),
        ({"evaluation.best.metric": "bbox/mAP"}, "Did you mean 'bbox/AP'"),
        ({"model.config": "raydet/mask_rcnn_r18", "model.overrides.MODEL.KEYPOINT_ON": True}, "needs keypoints labels"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(tiny, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        raydet.train(tiny(overrides))
    assert not Path("runs/run").exists()
