"""A run reports scores of the data and the settings as they are now."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.modeling import RetinaNet
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import fast_rcnn

import raydet
from raydet import InputError
from raydet.evaluation.scoring import Detections
from raydet.inference.label import label
from raydet.model.limits import allow_detections
from raydet.model.losses.convert import use_batched_losses
from raydet.model.losses.detector import BatchedDetector
from raydet.run.earlier import EarlierRun
from raydet.run.resolve import Resolver
from raydet.run.resume import finished_result
from tests.model.test_batched import FCOS
from tests.model.test_families import zoo_job
from tests.support.drawn import BOX, photo, photos, scene, write_set
from tests.support.jobs import column, edit_json, hook

CPU = torch.device("cpu")


def crowd(folder, count, seed=0):
    picture, boxes = scene(np.random.default_rng(seed), 336, 16, count)
    return write_set(folder, {"0.png": picture}, objects=[[("bolt", box) for box in boxes]])


@pytest.mark.parametrize(("count", "is_lvis"), [(200, False), (400, True)])
def test_perfect_detections_in_a_crowded_image_score_100(tiny, count, is_lvis):
    val = crowd("val", count)
    if is_lvis:
        edit_json(val["path"], lambda content: content["images"][0].update(neg_category_ids=[]))
    resolved = Resolver()(tiny({"data.train": [write_set("train", photos([0]))], "data.val": [val]}))
    (val,) = resolved.datasets.val
    rows = [[0, *box, 1 - row / 1000, 0] for row, box in enumerate(val.records.objects.box)]
    assert resolved.scoring_rules.scorer(val).score(Detections(np.array(rows)))["bbox/AP"] == pytest.approx(100)
    assert resolved.builder.build_model(CPU).max_detections_per_image == 2 * count


def test_eval_raises_the_limit_for_a_more_crowded_set(trained):
    from raydet.inference.sources import open_model

    val = crowd("val", 150) | {"rename": {"bolt": "circle"}}
    assert open_model(trained.folder, None, print, {"data.val": [val]}, True).builder.max_detections == 300


def test_a_stored_run_keeps_the_limit_that_its_job_chose(tiny):
    sets = {"data.train": [write_set("train", photos([0]))], "data.val": [crowd("val", 120)]}
    result = raydet.train(tiny(sets | {"model.overrides.TEST.DETECTIONS_PER_IMAGE": 130, "training.steps": 1}))
    assert raydet.load_model(result.folder).max_detections == 130
    assert raydet.load_model(f"{result.folder}/model_final.pth").max_detections == 130


def test_a_model_with_queries_is_not_asked_for_more_detections_than_it_has():
    model = torch.nn.Module()
    model.num_queries, model.test_topk_per_image = 100, 100
    allow_detections(model, 500, classes=2)
    assert model.test_topk_per_image == 200


def test_eval_on_a_set_that_shares_no_class_names_rename(trained):
    with pytest.raises(InputError, match=r"bolt.*circle.*\n.*`rename`"):
        raydet.evaluate(trained.folder, {"data.val": [write_set("val", photos([0]))]})


@pytest.mark.parametrize(
    ("metric", "more"),
    [("total_loss", {}), ("loss_cls", {"data.val": []}), ("val_loss_box_reg", {"validation_loss": {"every": 2}})],
)
def test_the_best_loss_is_the_lowest(tiny, metric, more):
    result = raydet.train(tiny({"evaluation.best.metric": metric, **more}))
    logged = column(result.folder, metric)
    assert result.best.value == min(logged.values()) < max(logged.values())


def test_a_loss_is_known_by_where_it_comes_from_and_not_by_its_name(tiny):
    toy = {"imports": ["tests.support.toy"], "model.overrides.MODEL.META_ARCHITECTURE": "ToyWithOddLoss"}
    job = tiny(toy | {"validation_loss": {"every": 2}, "evaluation.best.metric": "val_colour"})
    assert Resolver()(job).job.evaluation.best.mode == "min"


def test_a_key_of_unknown_direction_needs_a_mode(tiny):
    with pytest.raises(InputError, match=r"Set evaluation\.best\.mode"):
        Resolver()(tiny({"evaluation.best.metric": "num_pos_anchors"}))
    assert raydet.train(tiny({"evaluation.best": {"metric": "num_pos_anchors", "mode": "max"}})).best.value > 0


def masked(polygon, pictures):
    objects = [[("bolt", BOX, {"segmentation": [polygon]})]] * len(pictures)
    return {"data.train": [write_set("a", pictures, objects=objects)], "data.val": []}


def test_corrected_masks_or_pixels_are_not_called_finished(tiny):
    first, second, pictures = [8, 8, 32, 8, 8, 24], [32, 24, 32, 8, 8, 24], photos(range(3))
    settings = {"model.config": "raydet/mask_rcnn_r18", "training.steps": 1, "training.batch_size": 2}
    folder = raydet.train(tiny(settings | masked(first, pictures))).folder

    def finished(polygon, pictures):
        return finished_result(Resolver()(tiny(settings | masked(polygon, pictures)), EarlierRun.read(folder)), print)

    with pytest.raises(InputError, match=rf"(?s)masks.*model\.weights={folder}"):
        finished(second, pictures)
    with pytest.raises(InputError, match=r"the pixels of photo1\.png"):
        finished(first, pictures | {"photo1.png": photo(9)})
    assert finished(first, pictures).step == 1


def test_a_finished_run_is_scored_again_when_its_validation_pixels_change(tiny, shapes, capsys):
    from PIL import Image

    content = json.loads((shapes / "studio_val.json").read_text())
    Path("val/images").mkdir(parents=True)
    Path("val/val.json").write_text(json.dumps(content))
    for image in content["images"]:
        Image.open(shapes / image["file_name"]).save(Path("val", image["file_name"]))
    job = tiny({"data.val": [{"path": "val/val.json"}], "training.steps": 60, "training.lr": 0.005})
    before = raydet.train(job)
    for seed, image in enumerate(content["images"]):
        photo(seed, 128).save(Path("val", image["file_name"]))
    after = raydet.train(job)
    assert "scored again" in capsys.readouterr().out
    assert (
        after.best.value == raydet.evaluate(job.folder)["bbox/AP"] == after.metrics["bbox/AP"] < before.best.value / 2
    )
    assert (after.step, after.status) == (60, "finished")
    raydet.train(job)
    assert "already finished" in capsys.readouterr().out


def test_a_key_that_is_added_or_removed_on_resume_is_refused(tiny):
    def job(**more):
        return zoo_job(tiny, "COCO-Detection/fcos_R_50_FPN_1x.py", FCOS | more)

    folder = raydet.train(job(**{"optimizer.dampening": 0})).folder
    for other, key in (
        (job(), "dampening"),
        (job(**{"optimizer.dampening": 0, "optimizer.nesterov": True}), "nesterov"),
    ):
        with pytest.raises(InputError, match=rf"optimizer\.{key} was .*unset"):
            finished_result(Resolver()(other, EarlierRun.read(folder)), print)


@pytest.mark.parametrize(
    ("preset", "owner", "name"),
    [
        ("retinanet_r18", RetinaNet, "losses"),
        ("retinanet_r18", RetinaNet, "label_anchors"),
        ("faster_rcnn_r18", RPN, "losses"),
        ("faster_rcnn_r18", fast_rcnn, "cross_entropy"),
    ],
)
def test_the_batched_losses_stand_down_for_a_patch(tiny, monkeypatch, preset, owner, name):
    from functools import wraps

    def is_batched(wanted):
        builder = Resolver()(tiny({"model.config": f"raydet/{preset}", "training.batched_losses": wanted})).builder
        use_batched_losses(model := builder.build_model(CPU), wanted)
        return isinstance(model, BatchedDetector)

    assert is_batched("auto")
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, wraps(stock)(lambda *given, **named: stock(*given, **named)))
    assert not is_batched("auto")
    with pytest.raises(InputError, match=f"batched_losses is true, but your code replaces .*{name}"):
        is_batched(True)


def test_a_patch_that_a_hook_makes_is_trained_with(tiny):
    assert raydet.train(tiny({"hooks": [hook("PatchLosses")], "training.steps": 2})).metrics["loss_patched"] == 1


def test_a_second_round_keeps_ids_sources_keypoint_names_and_difficult(tiny, shapes):
    circles = write_set("a", photos(range(4)), ["circle"], keypoints=["eye_l", "eye_r"])

    def from_two_cameras(content):
        content["categories"][0]["id"] = 40
        for image, annotation in zip(content["images"], content["annotations"], strict=True):
            image["dataset_id"], annotation["category_id"] = image["id"] % 2, 40

    edit_json(circles["path"], from_two_cameras)
    Path("voc").mkdir()
    photo(9).save("voc/0.png")
    box = "<bndbox><xmin>8</xmin><ymin>8</ymin><xmax>30</xmax><ymax>30</ymax></bndbox>"
    Path("voc/0.xml").write_text(
        f"<annotation><object><name>square</name><difficult>1</difficult>{box}</object></annotation>"
    )
    train = [circles | {"sources": {"0": "left", "1": "right"}}, {"path": "voc", "source": "web"}]
    job = tiny({"data.train": train, "training.steps": 1, "sampling.balance": {"left": 1, "right": 1, "web": 2}})
    first = Resolver()(job).datasets
    second = Resolver()(
        raydet.load_job(label(raydet.train(job).folder, Path("round").absolute(), None, print))
    ).datasets
    assert (second.classes, second.class_ids) == (first.classes, first.class_ids)
    assert [record["source"] for record in second.train] == ["left", "right", "left", "right", "web"]
    assert (second.metadata["keypoint_names"], second.train.objects.difficult.sum()) == (["eye_l", "eye_r"], 1)
