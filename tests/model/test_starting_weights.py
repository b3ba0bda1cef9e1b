"""Checkpoints that raydet did not write: stock detectron2's, and the zoo's."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import MetadataCatalog, build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import build_model

import raydet
from raydet.config import zoo
from raydet.job.schema import flatten
from raydet.model import PRESETS
from raydet.run.dry_run import dry_run
from raydet.run.resolve import Resolver
from raydet.store.weights import deserialise
from tests.support.jobs import TINY_MODEL, write_coco


def stock_config(file, **settings):
    cfg = get_cfg()
    cfg.merge_from_file(str(file))
    cfg.merge_from_list([item for pair in flatten(TINY_MODEL | settings).items() for item in pair])
    cfg.MODEL.DEVICE, cfg.MODEL.WEIGHTS, cfg.DATALOADER.NUM_WORKERS = "cpu", "", 0
    return cfg


@pytest.mark.parametrize("preset", ["retinanet_r18", "faster_rcnn_r18"])
def test_a_model_trained_by_stock_detectron2_gets_cocoevaluators_ap_for_each_class(tiny, shapes, preset):
    # The ids are not in the names' order, and one category has no boxes, as in Roboflow's exports.
    content = json.loads((shapes / "studio_train.json").read_text())
    content["categories"].append({"id": 0, "name": "shapes"})
    Path("set.json").write_text(json.dumps(content))
    register_coco_instances(preset, {}, str(Path("set.json").absolute()), str(shapes))
    cfg = stock_config(
        PRESETS / f"{preset}.yaml",
        MODEL={"RETINANET": {"NUM_CLASSES": 5, "SCORE_THRESH_TEST": 0.005}, "ROI_HEADS": {"NUM_CLASSES": 5}},
        SOLVER={"MAX_ITER": 80, "WARMUP_ITERS": 5, "IMS_PER_BATCH": 4, "BASE_LR": 0.005, "WEIGHT_DECAY": 0.0},
        DATASETS={"TRAIN": [preset]},
        SEED=1,
    )

    class Stock(DefaultTrainer):
        @classmethod
        def build_optimizer(cls, cfg, model):
            return torch.optim.AdamW(model.parameters(), cfg.SOLVER.BASE_LR)

    torch.manual_seed(1)
    Path(cfg.OUTPUT_DIR).mkdir()
    trainer = Stock(cfg)
    trainer.train()
    loader = build_detection_test_loader(cfg, preset)
    theirs = inference_on_dataset(trainer.model, loader, COCOEvaluator(preset, tasks=["bbox"]))["bbox"]
    job = {"model.config": f"raydet/{preset}", "model.weights": "output/model_final.pth"}
    job["model.overrides.MODEL.RETINANET.SCORE_THRESH_TEST"] = 0.005
    ours = raydet.evaluate(tiny(job | {"data": {"val": [{"path": "set.json", "images": str(shapes)}]}}))
    names = [f"AP-{name}" for name in ("circle", "square", "triangle", "cross")]
    assert max(theirs[name] for name in names) > 0.05
    assert [ours[f"bbox/{name}"] for name in names] == pytest.approx(
        [theirs[name] for name in names], rel=0.005, abs=0.002
    )


@pytest.fixture
def zoo_checkpoint(monkeypatch):
    """A tiny Mask R-CNN with COCO's 80 classes, in iopath's cache in place of the zoo's download."""
    name = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
    monkeypatch.setenv("FVCORE_CACHE", str(Path("cache").absolute()))
    torch.manual_seed(0)  # iopath remembers the first test's file
    model = build_model(stock_config(zoo.ZOO / name))
    for parameter in model.roi_heads.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    file = Path("cache", zoo.checkpoint_url(name).split("/", 3)[3])
    file.parent.mkdir(parents=True)
    arrays = {key: value.numpy() for key, value in model.state_dict().items()}
    file.write_bytes(pickle.dumps({"model": arrays, "__author__": "the tests"}))
    return name, file, model.state_dict()


@pytest.mark.parametrize("by_file", [False, True])
def test_the_zoos_rows_are_matched_by_name_where_some_classes_are_shared(tiny, zoo_checkpoint, by_file):
    name, file, theirs = zoo_checkpoint
    source = str(file) if by_file else "zoo"
    job = tiny({"model.config": name, "model.weights": source, "data.classes": ["zebra", "circle", "Person"]})
    ours = deserialise(dry_run(Resolver()(job)).weights)
    zebra = MetadataCatalog.get("coco_2017_train").thing_classes.index("zebra")
    scores, boxes = (f"roi_heads.box_predictor.{layer}.weight" for layer in ("cls_score", "bbox_pred"))
    assert torch.equal(ours[scores][[0, 2, 3]], theirs[scores][[zebra, 0, 80]])  # the last row is the background's
    assert torch.equal(ours[boxes][:4], theirs[boxes][4 * zebra : 4 * zebra + 4])
    masks = "roi_heads.mask_head.predictor.bias"
    assert torch.equal(ours[masks][[0, 2]], theirs[masks][[zebra, 0]])
    assert not (ours[scores][1] == theirs[scores]).all(1).any()


def test_a_job_without_data_predicts_with_its_pretrained_classes(zoo_checkpoint):
    name, _, theirs = zoo_checkpoint
    model = raydet.load_model(raydet.Job(model={"config": name, "weights": "zoo", "overrides": TINY_MODEL}))
    assert (model.classes[:2], len(model.classes), model.class_ids[-1]) == (["person", "bicycle"], 80, 90)
    torch.testing.assert_close(model.model.state_dict(), theirs, rtol=0, atol=0)
    assert "instances" in model(write_coco("a.json", [[]]).with_name("a0.png"))
