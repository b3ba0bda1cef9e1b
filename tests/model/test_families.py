"""Every kind of detectron2 config, shrunk to fit, trains and is scored."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog, build_detection_test_loader
from detectron2.data.datasets import load_coco_json, register_coco_instances
from detectron2.engine import DefaultPredictor
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from PIL import Image, ImageDraw

import raydet
from raydet.config.zoo import ZOO
from raydet.model.speed import tuning
from tests.support.jobs import ROOT, column, edit_json, rows, shared
from tests.support.ranks import train_on_ranks

SMALL = {
    "INPUT": {"MIN_SIZE_TRAIN": [64], "MIN_SIZE_TEST": 64},
    "TEST.DETECTIONS_PER_IMAGE": 5,
    "MODEL": {
        "PIXEL_STD": [57.0] * 3,
        "RESNETS": {"DEPTH": 18, "RES2_OUT_CHANNELS": 64, "NORM": "GN"},
        "BACKBONE.FREEZE_AT": 0,
        "FPN.OUT_CHANNELS": 32,
        "RPN": {"POST_NMS_TOPK_TRAIN": 20, "POST_NMS_TOPK_TEST": 10},
        "ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8,
        "ROI_BOX_HEAD.FC_DIM": 32,
        "ROI_MASK_HEAD.CONV_DIM": 32,
        "ROI_KEYPOINT_HEAD.CONV_DIMS": [32],
        "SEM_SEG_HEAD.CONVS_DIM": 32,
    },
}
LAZY_INPUT = {"dataloader.test.mapper.augmentations.0.short_edge_length": 64}
LAZY_RESIZE = {**LAZY_INPUT, "dataloader.train.mapper.augmentations.0.short_edge_length": [64]}
LSJ = {
    **LAZY_INPUT,
    "model.proposal_generator.post_nms_topk": [20, 10],
    "model.roi_heads.batch_size_per_image": 8,
    "dataloader.train.mapper.augmentations.0": {
        "min_scale": 0.8,
        "max_scale": 1.2,
        "target_height": 64,
        "target_width": 64,
    },
    "dataloader.train.mapper.augmentations.1.crop_size": [64, 64],
}


@pytest.fixture(scope="module")
def scenes(shapes, tmp_path_factory):
    """The shapes as a panoptic DatasetCatalog set: label 0 is "things", and the background is split in two."""
    folder = tmp_path_factory.mktemp("scenes")
    records = load_coco_json(str(shapes / "field_train.json"), str(shapes))
    for record in records:
        labels = Image.new("L", (128, 128), 1)
        pen = ImageDraw.Draw(labels)
        pen.rectangle((0, 64, 128, 128), 2)
        pen.rectangle((0, 0, 128, 4), 255)
        for item in record["annotations"]:
            item["category_id"] -= 1
            pen.polygon(item["segmentation"][0], 0)
        record["sem_seg_file_name"] = str(folder / f"{record['image_id']}.png")
        labels.save(record["sem_seg_file_name"])
    DatasetCatalog.register("scenes", lambda: records)
    MetadataCatalog.get("scenes").set(
        thing_classes=list("abcd"), stuff_classes=["things", "sky", "ground"], ignore_label=255
    )
    yield {"train": ["scenes"], "val": ["scenes"]}
    DatasetCatalog.remove("scenes")


def zoo_job(tiny, config, settings, **overrides):
    training = {"steps": 2, "batch_size": 2, "lr": 0.0001, "log_every": 1}
    return tiny(
        {"model": {"config": config, "weights": "none", "overrides": settings}, "training": training, **overrides}
    )


@pytest.mark.parametrize(
    ("config", "settings", "data", "metric"),
    [
        ("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml", SMALL, None, "bbox/AP"),
        ("COCO-Detection/retinanet_R_50_FPN_1x.yaml", SMALL, None, "bbox/AP"),
        ("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", SMALL, None, "segm/AP"),
        ("LVISv1-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", SMALL, None, "segm/AP"),
        ("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml", SMALL, None, "segm/AP"),
        ("COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml", SMALL, "animals", "keypoints/AP"),
        ("Misc/semantic_R_50_FPN_1x.yaml", SMALL, "scenes", "sem_seg/mIoU"),
        ("COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml", SMALL, "scenes", "segm/AP"),
        (
            "COCO-Detection/fcos_R_50_FPN_1x.py",
            {**LAZY_RESIZE, "model.pixel_std": [57.0] * 3, "model.backbone.bottom_up.stages.norm": "GN"},
            None,
            "bbox/AP",
        ),
        ("new_baselines/mask_rcnn_R_50_FPN_100ep_LSJ.py", LSJ, None, "segm/AP"),
        ("tests/model/vitdet.py", {}, None, "segm/AP"),
    ],
    ids=lambda value: Path(value).stem if isinstance(value, str) else "",
)
def test_each_family_trains_is_scored_and_predicts(tiny, gpus, shapes, request, config, settings, data, metric):
    overrides = {
        "scaling.gpus_per_worker": gpus,
        "validation_loss": {"max_images": 2},
        "random_size": {"ratio_range": [2, 3], "base": [64, 64], "interval": 1},
    }
    if data == "animals":
        overrides["data"] = {role: [{"path": str(shared("keypoints_animals/zebra"))}] for role in ("train", "val")}
    elif data:
        overrides["data"] = request.getfixturevalue(data)
    if "vitdet" in config:
        if not (ZOO / "common/models/mask_rcnn_vitdet.py").exists():
            pytest.skip("detectron2 0.6 has no ViTDet")
        config = str(ROOT / config)
    result = raydet.train(zoo_job(tiny, config, settings, **overrides))
    assert result.best.metric == metric
    assert all(math.isfinite(result.metrics[name]) for name in ("total_loss", "total_val_loss", metric))
    assert (data == "scenes") == (result.metrics.get("sem_seg/mIoU", 0) > 0)
    shutil.move(result.folder, "moved")
    predictor = raydet.load_model("moved")
    output = predictor(shapes / "images/studio_val_000.png")
    assert (
        output["sem_seg"].shape == (3, 128, 128) if data == "scenes" else output["instances"].image_size == (128, 128)
    )
    with tuning.inferring_in("bf16", predictor.model):
        output = predictor(shapes / "images/studio_val_000.png")
    fields = [output.get("sem_seg"), *(output["instances"].get_fields().values() if "instances" in output else ())]
    assert torch.bfloat16 not in [getattr(field, "tensor", field).dtype for field in fields if field is not None]


def test_sync_batchnorm_trains_on_two_cpu_ranks(tiny):
    folder = train_on_ranks(
        tiny(
            {
                "model.overrides.MODEL.FPN.NORM": "SyncBN",
                "model.overrides.MODEL.RESNETS.NORM": "SyncBN",
                "validation_loss.every": 4,
            }
        ),
        2,
    )
    assert all(map(math.isfinite, column(folder, "total_val_loss").values()))
    assert raydet.load_model(folder).classes[0] == "circle"


def test_the_yacs_and_lazy_forms_of_one_model_give_the_same_first_losses(tiny):
    name = "COCO-Detection/retinanet_R_50_FPN_1x"
    shrunk = {"INPUT.MIN_SIZE_TRAIN": [64], "INPUT.MIN_SIZE_TEST": 64, "MODEL.RESNETS.NORM": "GN"}
    lazy = {**LAZY_RESIZE, **{f"model.backbone.bottom_up.{part}.norm": "GN" for part in ("stem", "stages")}}
    start = raydet.train(zoo_job(tiny, f"{name}.yaml", shrunk, name="start", **{"data.val": []})).folder
    first = []
    for suffix, settings in ((".yaml", shrunk), (".py", lazy)):
        job = zoo_job(tiny, name + suffix, settings, name=suffix[1:], **{"model.weights": start, "data.val": []})
        first.append({key: value for key, value in rows(raydet.train(job).folder)[0].items() if "loss" in key})
    assert len(first[0]) == 3
    assert first[0] == pytest.approx(first[1], rel=1e-6)


def test_masks_as_rle_train_too(tiny, shapes):
    from pycocotools import mask as rle

    def as_rle(content):
        for item in content["annotations"][::2]:
            encoded = rle.merge(rle.frPyObjects(item["segmentation"], 128, 128))
            item["segmentation"] = {"size": [128, 128], "counts": encoded["counts"].decode()}

    shutil.copy(shapes / "field_train.json", "rle.json")
    edit_json("rle.json", as_rle)
    data = [{"path": "rle.json", "images": str(shapes)}]
    result = raydet.train(
        tiny({"model.config": "raydet/mask_rcnn_r18", "data": {"train": data, "val": data}, "training.steps": 2})
    )
    assert 0 < result.metrics["loss_mask"] < 2


def test_stock_detectron2_loads_a_zoo_run_and_its_evaluator_agrees(tiny, shapes, request):
    settings = {**SMALL, "TEST.DETECTIONS_PER_IMAGE": 30, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 32}
    settings["MODEL"] = SMALL["MODEL"] | {
        "RPN": {"POST_NMS_TOPK_TRAIN": 50, "POST_NMS_TOPK_TEST": 30},
        "ANCHOR_GENERATOR.SIZES": [[16, 24]],
    }
    data = [{"path": str(shapes / "studio_train.json")}]
    training = {"steps": 60, "batch_size": 2, "lr": 0.0005, "optimizer": "adamw"}
    config = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
    classes = [item["name"] for item in json.loads((shapes / "studio_train.json").read_text())["categories"]]
    result = raydet.train(
        zoo_job(tiny, config, settings, data={"train": data, "val": data, "classes": classes}, training=training)
    )

    cfg = get_cfg()
    cfg.merge_from_file(f"{result.folder}/config.yaml")
    register_coco_instances("stock", {}, str(shapes / "studio_train.json"), str(shapes))
    request.addfinalizer(lambda: DatasetCatalog.remove("stock"))
    loader = build_detection_test_loader(cfg, "stock", num_workers=0)
    stock = inference_on_dataset(DefaultPredictor(cfg).model, loader, COCOEvaluator("stock", output_dir="stock"))
    for task in ("bbox", "segm"):
        assert stock[task]["AP50"] > 1
        assert [result.metrics[f"{task}/{name}"] for name in ("AP", "AP50")] == pytest.approx(
            [stock[task]["AP"], stock[task]["AP50"]], abs=0.01
        )


def test_semantic_scores_match_a_hand_count(scenes, tiny):
    from raydet.evaluation.segmentation import MapScorer
    from raydet.run.resolve import Resolver

    resolved = Resolver()(zoo_job(tiny, "Misc/semantic_R_50_FPN_1x.yaml", SMALL, data=scenes))
    record = resolved.datasets.val[0].records[0]
    truth = np.array(Image.open(record["sem_seg_file_name"]))
    scorer = MapScorer(resolved.datasets.val[0], resolved.builder.data_metadata)
    scorer.add(0, {"sem_seg": torch.tensor([0.0, 1, 0])[:, None, None].expand(3, 128, 128)})
    sky = 100 * (truth == 1).sum() / (truth != 255).sum()
    assert {name.removeprefix("sem_seg/"): value for name, value in scorer.finish().scores.items()} == pytest.approx(
        {"mIoU": sky / 3, "pACC": sky, "IoU-things": 0, "IoU-sky": sky, "IoU-ground": 0}
    )
