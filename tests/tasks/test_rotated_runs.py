"""A run on rotated boxes, from training to its export."""

import json
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import raydet
from raydet import InputError, cli
from raydet.api import predicting
from raydet.api.evaluating import evaluation_of
from raydet.data.datasets import load
from raydet.data.records import Records
from raydet.data.requirements import DataRequirements
from raydet.data.validation import ValSet
from raydet.evaluation.audit import findings_in
from raydet.evaluation.costs import costs
from raydet.evaluation.scoring import Detections, Scored
from raydet.inference.export.exporting import export
from raydet.inference.export.portable import graphs_in
from raydet.inference.export.runners import onnx_runner, torchscript_runner
from raydet.inference.sources import open_model
from raydet.job.schema import Data
from raydet.reporting import drawing
from raydet.reporting.analysis import analyse
from raydet.reporting.console import Screen
from raydet.run.resolve import Resolver
from raydet.utils import private
from tests.laws.test_nothing_marked_is_background import losses_and_gradients, samples_of
from tests.support import wandb_files
from tests.support.bars import best_ious, picture_of, polygon, random_bars, scattered, true_iou, write_bars
from tests.support.jobs import column, edit_json
from tests.support.runtimes import assert_same_outputs, openvino_runner

ROTATED = {"model.config": "raydet/rotated_r18"}
RRPN = {
    "MODEL.PROPOSAL_GENERATOR.NAME": "RRPN",
    "MODEL.RPN.BBOX_REG_WEIGHTS": [1, 1, 1, 1, 1],
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 30,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 30,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 30,
    "MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
    "MODEL.ANCHOR_GENERATOR.ANGLES": [[-60, 0, 60]],
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.4]],
    "MODEL.ANCHOR_GENERATOR.SIZES": [[21]],
    "MODEL.ROI_HEADS.NAME": "RROIHeads",
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": [10, 10, 5, 5, 1],
}


def command(*words):
    with pytest.raises(SystemExit) as ending:
        cli.main(list(words))
    assert not ending.value.code


@pytest.fixture(scope="module")
def run(workspace):
    """It has learnt the bars and the squares well, with much that can be turned on."""
    with workspace() as tiny:
        train, _ = random_bars("train", 16, seed=0)
        val, objects = random_bars("val", 12, seed=1)
        settings = ROTATED | {"data": {"train": [train], "val": [val]}, "augment": ["rotate"]}
        settings |= {"training.steps": 250, "training.lr": 0.005, "training.log_every": 50}
        settings |= {"sampling": {"repeat_threshold": 0.5, "balance": True}, "validation_loss.every": 50}
        result = raydet.train(tiny(settings | {"wandb": {"mode": "offline", "images": 1}}))
    return SimpleNamespace(result=result, folder=result.folder, val=Path(val["path"]).parent, objects=objects)


def test_it_is_scored_and_chosen_by_rotated_ap_with_an_interval(run):
    metrics = run.result.metrics
    assert run.result.best.metric == "obb/AP"
    assert 50 < metrics["obb/AP/low"] <= metrics["obb/AP"] <= metrics["obb/AP/high"] < 100


def test_the_validation_loss_of_the_rotation_falls(run):
    first, *_, last = column(run.folder, "val_loss_rotation").values()
    assert last < first / 2


def test_the_angle_of_a_square_is_learnt(run):
    """A square that is off by the mean of 22.5 degrees has an IoU of 0.76."""
    model = raydet.load_model(run.folder)
    ious = []
    for number, objects in enumerate(run.objects):
        found = model(run.val / f"{number}.png", threshold=0.3)["instances"]
        ious += best_ious([pair for pair in objects if pair[0] == "square"], found.pred_obb.tolist()).tolist()
    assert len(ious) > 10
    assert np.mean(ious) > 0.85


def test_predict_writes_the_boxes_in_the_pixels_of_a_larger_image(run):
    picture_of(run.objects[0], (96, 96)).resize((288, 288)).save("large.png")
    predicting.predict(run.folder, ["large.png"], "out", 0.3, False, None, 0)
    found = [row["obb"] for row in json.loads(Path("out/detections.json").read_text())]
    larger = [(name, [*np.multiply(box[:4], 3), box[4]]) for name, box in run.objects[0]]
    assert best_ious(larger, found).min() > 0.7


def test_a_drawing_shows_the_rotated_box_and_not_the_one_around_it():
    shape = drawing.Shape([15, 15, 70, 70], 0, None, {"obb": [50, 50, 50, 50, math.pi / 4]})
    pixels = np.array(drawing.draw(Image.new("RGB", (100, 100), (9, 9, 9)), [shape], ["a"]))
    assert pixels[68, 68].tolist() != [9, 9, 9]  # on its lower right side
    assert pixels[80:90, 80:90].max() == 9


def test_wandb_shows_the_rotated_boxes_as_masks(run):
    *_, row = (row for row in wandb_files.history(wandb_files.records(run.folder)) if "per_class.path" in row)
    (layers,) = row["predictions.all_masks"]
    is_object = np.array(picture_of(run.objects[0], (96, 96))).max(2) > 128
    for layer, least in (("ground_truth", 0.9), ("predictions", 0.7)):
        is_shown = np.array(Image.open(wandb_files.media(run.folder, layers[layer]["path"]))) > 0
        assert (is_shown & is_object).sum() / (is_shown | is_object).sum() > least


@pytest.mark.parametrize("file", ["prelabels.json", "label-studio.json"])
def test_pre_labels_are_read_back_as_rotated_boxes(run, file):
    objects = scattered(np.random.default_rng(7), (96, 96))
    Path("new").mkdir()
    picture_of(objects, (96, 96)).save("new/a.png")
    command("label", run.folder, "new", "--out", "out")
    data = Data.model_validate({"train": [{"path": f"out/{file}", "images": "new"}]})
    (record,) = load(data, DataRequirements(("bbox", "obb"))).train
    assert best_ious(objects, [item["obb"] for item in record["annotations"]]).min() > 0.7


def test_mistakes_and_the_audit_go_by_the_rotated_boxes_and_a_correction_turns_the_label(run):
    """A bar's label is mirrored. The upright box around it is still right."""
    images = [[("bar", [48, 48, 36, 12, 0.7])], *run.objects]
    entry = write_bars("val", images, labels=[[("bar", [48, 48, 36, 12, -0.7])], *run.objects])
    scores = raydet.evaluate(run.folder, {"data.val": [entry]})
    opened = open_model(run.folder, None, print, {"data.val": [entry]}, for_scoring=True)
    (scored,) = evaluation_of(opened, Screen()).sets
    (loose,) = (example for example in analyse(scored)["examples"] if example["kind"] == "loose_box")
    assert (loose["file"], loose["obb"]["label"][4]) == ("0.png", -0.7)
    assert scores["obb/AP50"] < scores["bbox/AP50"]

    raydet.audit(run.folder, {"data.val": [entry]}, out="audit")
    first, *_ = json.loads(Path("audit/findings.json").read_text())
    assert (first["kind"], Path(first["file_name"]).name) == ("bad_box", "0.png")
    Path("decisions.json").write_text(json.dumps([first | {"decision": "accept"}]))
    data = Data.model_validate({"train": [entry], "corrections": ["decisions.json"]})
    (corrected,) = load(data, DataRequirements(("bbox", "obb"))).train[0]["annotations"]
    assert true_iou(corrected["obb"], images[0][0][1]) > 0.7


def with_upright_labels(folder, images):
    """The first object of the first image has no label."""
    labels = [
        [(name, [*box[:2], *np.ptp(polygon(box).exterior.coords, axis=0), 0]) for name, box in own] for own in images
    ]
    del labels[0][0]
    return write_bars(folder, images, labels=labels)


def test_a_set_of_upright_labels_is_audited_by_the_upright_boxes(run):
    entry = with_upright_labels("upright", run.objects)
    raydet.audit(run.folder, {"data.val": [entry]}, out="audit")
    first, *_ = json.loads(Path("audit/findings.json").read_text())
    assert (first["kind"], Path(first["file_name"]).name, "suggested_obb" in first) == ("missing", "0.png", False)


def test_a_set_of_upright_labels_changes_no_cost_of_the_rotated_ap_and_is_judged_also_in_a_fold(run):
    upright = with_upright_labels("upright", run.objects)
    sets = [{"path": str(run.val / "labels.json"), "name": "rotated"}, upright | {"name": "upright"}]
    opened = open_model(run.folder, None, print, {"data.val": sets}, for_scoring=True)
    first, second = evaluation_of(opened, Screen()).sets
    assert costs([first, second]) == costs([first]) != []

    offset, records = len(run.objects), Records.join([own.scorer.val.records for own in (first, second)])
    later = replace(second.detections, rows=second.detections.rows + np.eye(7)[0] * offset)
    scorer = opened.scoring_rules.scorer(ValSet("fold", records, {}, False, {}, {}))
    likeliest, *_ = findings_in(Scored(scorer, Detections.join([first.detections, later]), "obb"))
    assert (likeliest.kind, likeliest.image) == ("missing", offset)


def test_detectron2s_rotated_evaluator_gets_rotated_boxes_and_agrees(run):
    if not private.detectron2_is_compiled():
        pytest.skip("this detectron2 has no compiled part")
    scores = raydet.evaluate(run.folder, {"evaluation.evaluator": "tests.support.rotated_project:evaluator"})
    assert abs(run.result.metrics["bbox/AP"] - scores["obb/AP"]) > 1
    assert scores["bbox/AP"] == pytest.approx(scores["obb/AP"], abs=0.1)


def sure(outputs):
    """On an even background, faint detections tie, and rounding decides between them."""
    return {name: values[outputs["scores"] > 0.5] for name, values in outputs.items()}


def test_the_exports_agree_with_the_run_in_standard_operators(run):
    content = Path(export(run.folder, "out", "onnx", None, print)).read_bytes()
    about = json.loads(Path("out/model.json").read_text())
    assert about["outputs"] == ["boxes", "scores", "labels", "obb"]
    assert about["scores"]["labels/obb/AP"] == pytest.approx(run.result.best.value, abs=0.1)
    graphs = graphs_in(onnx.load_from_string(content).graph)
    assert {node.domain for graph in graphs for node in graph.node} == {""}

    script = Path(export(run.folder, "script", "torchscript", None, print)).read_bytes()
    runner, others = onnx_runner(content), [openvino_runner(content), torchscript_runner(script, about["outputs"])]
    objects = scattered(np.random.default_rng(5), (96, 240))
    image = np.array(picture_of(objects, (96, 240)))
    assert best_ious(objects, runner(image)["obb"].tolist()).min() > 0.7
    for other in others:
        assert_same_outputs(sure(other(image)), sure(runner(image)))


def test_a_tiled_run_and_its_export_find_each_object_once(run, tiny):
    entry, (objects, *_) = random_bars("large", 2, seed=3, size=(192, 240))
    settings = {"model.weights": run.folder, "training.lr": 1e-6, "training.steps": 1, "tiling.size": 96}
    result = raydet.train(tiny(ROTATED | settings | {"data": {"train": [entry], "val": [entry]}}))
    assert result.metrics["obb/AP50"] > 95
    content = Path(export(result.folder, "out", "onnx", None, print)).read_bytes()
    exported = json.loads(Path("out/model.json").read_text())["scores"]["labels/obb/AP"]
    assert exported == pytest.approx(result.metrics["obb/AP"], abs=0.1)
    image = np.array(Image.open("large/0.png"))
    found = sure(onnx_runner(content)(image))
    assert len(found["obb"]) == len(objects)
    assert best_ious(objects, found["obb"].tolist()).min() > 0.6
    assert_same_outputs(sure(openvino_runner(content)(image)), found)


@pytest.mark.parametrize("tiling", [None, {"size": 96}])
def test_an_export_runs_where_nothing_is_found(run, tiny, tiling):
    entry, _ = random_bars("set", 1, seed=3)
    settings = {"model.weights": run.folder, "model.overrides.MODEL.RETINANET.SCORE_THRESH_TEST": 0.8, "tiling": tiling}
    job = tiny(ROTATED | settings | {"data": {"train": [entry], "val": [entry]}})
    content = Path(export(job, "out", "onnx", None, print)).read_bytes()
    for runtime in (onnx_runner, openvino_runner):
        assert runtime(content)(np.zeros((128, 192, 3), np.uint8))["obb"].shape == (0, 5)


def test_an_int8_export_still_finds_the_rotated_boxes(run):
    content = Path(export(run.folder, "out", "onnx", None, print, int8=True, max_ap_loss=5)).read_bytes()
    for runtime in (onnx_runner, openvino_runner):
        found = sure(runtime(content)(np.array(Image.open(run.val / "0.png"))))
        assert best_ious(run.objects[0], found["obb"].tolist()).min() > 0.7


def test_a_source_with_only_upright_boxes_teaches_no_angle(tiny):
    def without_angles(content):
        for item in content["annotations"]:
            del item["attributes"]

    rotated_set, _ = random_bars("rotated", 2, seed=0)
    upright_set, _ = random_bars("upright", 2, seed=1)
    edit_json(upright_set["path"], without_angles)
    with pytest.raises(InputError, match="needs rotated box labels"):
        raydet.train(tiny(ROTATED | {"data": {"train": [upright_set]}}))
    settings = {"training.batch_size": 2, "training.log_every": 1, "training.steps": 12}
    result = raydet.train(tiny(ROTATED | settings | {"data": {"train": [rotated_set, upright_set]}}))
    assert {loss == 0 for loss in column(result.folder, "loss_rotation").values()} == {True, False}


def test_label_fills_in_rotated_boxes_and_peoples_upright_ones_still_have_no_angle(run, tiny):
    """One source has both classes as rotated boxes, and the other only its squares, as upright ones."""
    whole, _ = random_bars("whole", 2, seed=0)
    images = [[("bar", [24, 24, 36, 12, 0.6]), ("square", [70, 70, 22, 22, 0.5])]]
    partial = write_bars("partial", images, labels=[[("square", [70, 70, 30, 30, 0])]]) | {"unlabelled": ["bar"]}
    settings = {"model.weights": run.folder, "training.lr": 1e-6, "training.steps": 1}
    data = {"train": [whole, partial], "val": [random_bars("val", 4, seed=1)[0]]}
    command("label", raydet.train(tiny(ROTATED | settings | {"data": data})).folder, "--out", "out")
    filled_in = raydet.load_job("out/job.yaml").data.train[1]
    (record,) = load(Data(train=(filled_in,)), DataRequirements(("bbox", "obb"))).train
    square, bar = record["annotations"]
    assert "obb" not in square
    assert true_iou(bar["obb"], images[0][0][1]) > 0.7


def test_a_class_is_not_taught_as_background_where_it_is_unlabelled(tiny):
    entry = write_bars("partial", [[("square", [70, 70, 22, 22, 0.5])]]) | {"unlabelled": ["bar"]}
    resolved = Resolver()(tiny(ROTATED | {"data": {"train": [entry, random_bars("whole", 1, seed=0)[0]]}}))
    model = resolved.builder.build_model(torch.device("cpu")).train()
    _, (levels,) = losses_and_gradients(model, samples_of(resolved)[:1] * 2, model.head.cls_score)
    bar, square = (torch.cat([level[0, label].flatten() for level in levels]) for label in (0, 1))
    assert (bar != 0).sum() <= 10 < (square > 0).sum()  # only the square's own points say that there is no bar


def test_a_mapper_that_gives_upright_boxes_is_refused_before_training(tiny):
    entry, _ = random_bars("set", 2, seed=0)
    data = {"train": [entry], "train_mapper": "detectron2.data:DatasetMapper"}
    with pytest.raises(InputError, match="the mapper gives upright ones"):
        raydet.train(tiny(ROTATED | {"data": data}))


@pytest.mark.parametrize(("rotated", "preset"), [(8, "rotated_r18"), (2, "rotated_r18"), (0, "aligned_r18")])
def test_init_chooses_the_rotated_preset_where_a_fair_share_is_rotated(rotated, preset, capsys):
    images = [scattered(np.random.default_rng(seed), (96, 96)) for seed in range(8)]
    images[rotated:] = [[(name, [*box[:4], 0.02]) for name, box in objects] for objects in images[rotated:]]
    write_bars("set", images)
    command("init", "set", "--gpus", "0")
    assert raydet.load_job("job.yaml").model.config == f"raydet/{preset}"
    assert "upright" not in capsys.readouterr().out


def rrpn_job(tiny, steps, **data):
    train, val = random_bars("train", 16, seed=0)[0], random_bars("val", 6, seed=1)[0]
    settings = {"model.config": "raydet/faster_rcnn_r18", "training.steps": steps, "training.lr": 0.005}
    settings |= {f"model.overrides.{key}": value for key, value in RRPN.items()}
    return tiny(settings | {"data": {"train": [train], "val": [val], **data}, "validation_loss.every": steps})


@pytest.mark.parametrize("data", [{}, {"train_mapper": "tests.support.rotated_project:RotatedMapper"}])
def test_detectron2s_rotated_model_learns_and_is_scored_by_exact_iou(tiny, data):
    if not private.detectron2_is_compiled():
        pytest.skip("this detectron2 has no compiled part")
    result = raydet.train(rrpn_job(tiny, 100, **data))
    assert result.metrics["obb/AP50"] > 40
    assert raydet.load_model(result.folder)("val/0.png")["instances"].pred_obb.shape[1] == 5
    with pytest.raises(InputError, match="Train raydet/rotated_r18 to export"):
        export(result.folder, "out", "onnx", None, print)


def test_without_the_compiled_part_detectron2s_rotated_model_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(private, "detectron2_is_compiled", lambda: False)
    with pytest.raises(InputError, match=r"has RRPN or RROIHeads.*no compiled part"):
        raydet.train(rrpn_job(tiny, 1))
