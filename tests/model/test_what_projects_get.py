"""A project's code gets the records, the metadata and the settings that detectron2 would give it."""

from collections import Counter
from pathlib import Path

import pytest
import torch
import yaml
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

import raydet
from raydet.data.readers.catalog import from_dicts
from raydet.inference.saved_run import SavedRun
from raydet.run.resolve import Resolver
from tests.support import scene_project
from tests.support.jobs import column, differing, hook, weights

MINE = "tests.support.scene_project"
LAZY = f"""
import torch
from detectron2.config import LazyCall as L
from detectron2.data import transforms as T
from detectron2.solver import get_default_optimizer_params
from fvcore.common.param_scheduler import ConstantParamScheduler
from {MINE} import ListMapper, Painter

model = L(Painter)(device="cuda")
optimizer = L(torch.optim.SGD)(params=L(get_default_optimizer_params)(), lr=1.0)
lr_multiplier = L(ConstantParamScheduler)(value=1.0)
train = dict(
    max_iter=1,
    clip_grad=dict(enabled=True, params=dict(max_norm=0.1, norm_type=1)),
    tracker=dict(enabled=False, params=dict(project="toy")),
    moving_average=dict(enabled=True),
)
dataloader = dict(
    train=dict(mapper=L(ListMapper)(augmentation=[L(T.Resize)(shape=(40, 40))]), total_batch_size=2),
    test=dict(mapper=L(ListMapper)(augmentation=[L(T.ResizeShortestEdge)(short_edge_length=64)])),
)
"""


@pytest.fixture(autouse=True)
def _nothing_seen():
    scene_project.SEEN.clear()


def sizes_seen(with_gradients):
    return {(height, width) for _, height, width, gradients in scene_project.SEEN if gradients == with_gradients}


@pytest.mark.parametrize("kind", ["boxes", "semantic", "panoptic", "both_separated"])
def test_a_catalogs_records_keep_their_keys_and_values(scene_job, kind):
    theirs = DatasetCatalog.get(f"train_{kind}")
    for record, ours in zip(theirs, from_dicts(theirs), strict=True):
        assert {key: ours[key] for key in record} == record
        assert ("annotations" in ours) == ("annotations" in record)


def test_a_catalogs_boxes_keep_their_mode():
    item = {"bbox": [0.1, 0.2, 0.7, 9.3], "bbox_mode": BoxMode.XYXY_ABS, "category_id": 0, "iscrowd": 0}
    assert from_dicts([{"file_name": "a.jpg", "annotations": [item]}])[0]["annotations"] == [item]


def test_a_trainers_own_loader_takes_semantic_records(scene_job):
    result = raydet.train(scene_job("SemanticNet", "semantic", {"model.trainer": f"{MINE}:PlainLoader"}))
    assert (result.best.metric, result.best.value) == ("sem_seg/mIoU", 100)


def test_the_training_set_keeps_its_metadata_also_when_the_run_is_opened_without_it(scene_job, monkeypatch, capsys):
    result = raydet.train(scene_job("MetadataNet", "boxes"))
    assert column(result.folder, "total_loss")[1] == 40  # four knobs, at the metadata's scale of 10
    assert result.metrics["bbox/AP"] == 100  # the table's rows follow the category ids
    said = " ".join(capsys.readouterr().out.split())
    assert "with SGD at lr 0.001, the schedule WarmupMultiStepLR and fp32. Nothing that is written" in said
    assert raydet.load_model(result.folder).model.metadata.prior.tolist() == [1, 1]
    monkeypatch.delitem(MetadataCatalog.data, "train_boxes")
    metadata = raydet.load_model(Path(result.folder, "model_best.pth")).model.metadata
    assert (metadata.loss_scale, metadata.thing_dataset_id_to_contiguous_id) == (10, {1: 0, 2: 1})


@pytest.mark.parametrize(
    ("trainer", "drawn"),
    [("EvenImages", {0: 4, 2: 4, 4: 4, 6: 4}), ("OwnFactors", {0: 9} | dict.fromkeys(range(1, 8), 1))],
)
def test_a_trainers_own_images_and_factors_are_drawn(scene_job, trainer, drawn):
    repeats = {"model.overrides.DATALOADER": {"SAMPLER_TRAIN": "RepeatFactorTrainingSampler", "REPEAT_THRESHOLD": 0.9}}
    raydet.train(scene_job("MetadataNet", "boxes", {"model.trainer": f"{MINE}:{trainer}"} | repeats))
    assert Counter(image for image, *_ in scene_project.SEEN[-16:]) == drawn


def test_the_configs_own_repeat_factors_are_not_applied_twice(scene_job):
    repeats = {"model.overrides.DATALOADER": {"SAMPLER_TRAIN": "RepeatFactorTrainingSampler", "REPEAT_THRESHOLD": 0.98}}
    resolved = Resolver()(scene_job("MetadataNet", "boxes", {"model.trainer": f"{MINE}:PlainLoader"} | repeats))
    assert resolved.image_weights.tolist() == pytest.approx([1.4] * 8)  # the root of 0.98 / 0.5


def test_trained_weights_of_a_model_without_a_known_head_are_not_called_untrained(scene_job, capsys):
    job = scene_job("SemanticNet", "semantic")
    raydet.evaluate(job)
    assert "no trained head" in capsys.readouterr().err
    raydet.evaluate(job, {"model.weights": raydet.train(job).folder})
    assert "no trained head" not in capsys.readouterr().err


def test_the_validation_loss_uses_no_crop_wherever_the_mapper_keeps_it(scene_job):
    raydet.train(scene_job("MetadataNet", "boxes", {"data.mapper": f"{MINE}:with_crops", "validation_loss.every": 2}))
    assert (sizes_seen(with_gradients=True), sizes_seen(with_gradients=False)) == ({(64, 64), (20, 20)}, {(64, 64)})


def test_a_lazy_configs_mapper_norm_type_and_device_are_honoured(scene_job, capsys):
    Path("lazy.py").write_text(LAZY)
    model = {"config": "lazy.py", "weights": "none"}
    result = raydet.train(scene_job("", "boxes", {"model": model, "validation_loss.every": 1}))
    assert (sizes_seen(with_gradients=True), sizes_seen(with_gradients=False)) == ({(40, 40)}, {(64, 64)})
    assert weights(result.folder)["knobs"].tolist() == pytest.approx([1 - 0.1 / 4] * 4)  # a 2-norm would give 0.1 / 2
    said = " ".join(capsys.readouterr().out.split())
    assert "no effect: train.moving_average.enabled. For train.moving_average, set the job's training.ema." in said


def test_the_saved_config_says_what_was_trained(scene_job, capsys):
    overrides = {
        "model.overrides.SOLVER.CLIP_GRADIENTS": {"ENABLED": True, "CLIP_TYPE": "full_model"},
        "model.overrides.MODEL.SCENE_HEAD.NUM_CLASSES": 9,
        "model.overrides.MODEL.EMA.DECAY": 0.5,
        "training.clip_norm": 0.25,
        "sampling.repeat_threshold": 0.7,
        "seed": 3,
    }
    result = raydet.train(scene_job("MetadataNet", "boxes", overrides))
    saved = yaml.safe_load(Path(result.folder, "config.yaml").read_text())
    clipping = saved["SOLVER"]["CLIP_GRADIENTS"]
    assert (clipping["ENABLED"], clipping["CLIP_VALUE"], saved["SEED"]) == (True, 0.25, 3)
    assert (saved["DATALOADER"]["REPEAT_THRESHOLD"], saved["MODEL"]["SCENE_HEAD"]["NUM_CLASSES"]) == (0.7, 9)
    assert "EMA.DECAY" not in capsys.readouterr().out  # its section is off
    assert SavedRun.open(result.folder).builder().cfg.MODEL.SCENE_HEAD.NUM_CLASSES == 9


def test_a_model_that_opens_its_own_fp16_autocast_gets_a_scaler_and_resumes_with_it(scene_job):
    settings = {"data.val": [], "training.lr": 1.0, "model.overrides.SOLVER.MOMENTUM": 0.0}
    settings["model.overrides.SOLVER.WEIGHT_DECAY"] = 0.0
    whole = raydet.train(scene_job("HalfNet", "boxes", settings))
    assert float(weights(whole.folder)["layer.weight"]) == -4 * 2**-26  # fp16's least number is 2**-24
    job = scene_job("HalfNet", "boxes", settings | {"name": "cut", "hooks": [hook("Signal", step=2, name="SIGINT")]})
    with pytest.raises(KeyboardInterrupt):
        raydet.train(job)
    resumed = raydet.train(job)
    assert differing(whole.folder, resumed.folder) == []
    state = max(Path(resumed.folder).glob("checkpoints/*/state.pt"))
    assert torch.load(state)["scaler"]["_growth_tracker"] == 4
