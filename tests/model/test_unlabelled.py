"""Sources that each label only some of the classes."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

import raydet
from raydet import InputError
from raydet.api.init.job_file import write_starter
from raydet.data import datasets
from raydet.data.loader import Request, load_batches
from raydet.data.requirements import DataRequirements
from raydet.data.sampling import image_weights
from raydet.inference.label import label
from raydet.job.schema import Data
from raydet.model.losses import unlabelled
from raydet.run.resolve import Resolver
from tests.model.test_families import LAZY_RESIZE, SMALL
from tests.support.jobs import ALL_FIVE, differing, edit_json, shared, write_coco
from tests.support.ranks import train_on_ranks

BOX = (2, 2, 10, 10)


def write_split(shapes):
    """Writes sets in which the studio's images label no squares, and the field's no circles. Returns their keys."""

    def without(name, category):
        file = shutil.copy(shapes / f"{name}.json", f"{name}.json")
        edit_json(
            file, lambda own: own.update(annotations=[a for a in own["annotations"] if a["category_id"] != category])
        )
        return {"path": file, "images": str(shapes), "source": name.partition("_")[0], "unlabelled": "others"}

    train = [without("studio_train", 2), without("field_train", 1) | {"unlabelled": ["circle"]}]
    return {"data.train": train, "data.val": [without("studio_val", 2), without("field_val", 1)]}


@pytest.fixture
def split(shapes):
    return write_split(shapes)


def model_with_marks(tiny, split, preset, marks):
    """A model that has just been given a batch with these classes unlabelled."""
    model = (
        Resolver()(tiny(split | {"model.config": f"raydet/{preset}"})).builder.build_model(torch.device("cpu")).train()
    )
    (note,) = model._forward_pre_hooks.values()
    note(model, ([{unlabelled.KEY: torch.tensor(own, dtype=torch.bool)} for own in marks],))
    return model


def test_a_sigmoid_head_drops_an_unlabelled_class_on_background_anchors_alone(tiny, split):
    model = model_with_marks(tiny, split, "retinanet_r18", [[0, 1, 0, 0]])
    anchors = torch.tensor([[0.0, 0, 10, 10]] * 2)
    with EventStorage():
        losses = model.losses(
            [Boxes(anchors)], [torch.zeros(1, 2, 4)], [torch.tensor([0, 4])], [torch.zeros(1, 2, 4)], [anchors]
        )
    # At p = 0.5 each term is alpha x 0.25 x ln 2: one positive, three negatives beside it, and three on the background.
    assert float(losses["loss_cls"]) == pytest.approx((0.25 + 6 * 0.75) * 0.25 * math.log(2) / (0.9 * 100 + 0.1))


def test_a_softmax_head_lets_background_be_any_unlabelled_class(tiny, split):
    model = model_with_marks(tiny, split, "faster_rcnn_r18", [[0, 1, 1, 0], [0, 0, 0, 0]])
    boxes = Boxes(torch.tensor([[0.0, 0, 10, 10]] * 2))
    proposals = [Instances((9, 9), proposal_boxes=boxes, gt_boxes=boxes, gt_classes=torch.tensor([0, 4]))] * 2
    scores = torch.tensor([[0.1, 0.2, 0.3, 0.15, 0.25]] * 4).log()
    with EventStorage():
        losses = model.roi_heads.box_predictor.losses((scores, torch.zeros(4, 4)), proposals)
    assert float(losses["loss_cls"]) == pytest.approx(-math.log(0.1 * (0.2 + 0.3 + 0.25) * 0.1 * 0.25) / 4)


def test_the_rpn_keeps_its_safe_negatives_and_spares_the_object_like_ones(tiny, split):
    rpn: RPN = model_with_marks(tiny, split, "faster_rcnn_r18", [[0, 1, 0, 0]]).proposal_generator
    anchors = torch.tensor([[0.0, 0, 10, 10], [6, 0, 16, 10], [50, 0, 60, 10], [70, 0, 80, 10], [90, 0, 99, 10]])
    logits = torch.tensor([[1.0, 3, 2, -1, -2]], requires_grad=True)
    with EventStorage():
        losses = rpn.losses(
            [Boxes(anchors)], [logits], [torch.tensor([1, 0, 0, 0, 0])], [torch.zeros(1, 5, 4)], [anchors[[0] * 5]]
        )
    losses["loss_rpn_cls"].backward()
    assert logits.grad.sign().tolist() == [[-1, 1, 0, 1, 1]]


@pytest.mark.parametrize(
    ("config", "settings"),
    [("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml", SMALL), ("COCO-Detection/fcos_R_50_FPN_1x.py", LAZY_RESIZE)],
)
def test_other_families_losses_fall_where_a_class_is_unlabelled(tiny, split, config, settings):
    resolved = Resolver()(tiny(split | {"model": {"config": config, "weights": "none", "overrides": settings}}))
    model = resolved.builder.build_model(torch.device("cpu")).train()
    for name, module in model.named_modules():
        if name.endswith("cls_score"):
            torch.nn.init.zeros_(module.weight)
    (batch,) = load_batches(resolved.datasets.train, resolved.builder.mapper(True), [Request([0, 1], [0, 1])])
    plain = [{key: value for key, value in sample.items() if key != unlabelled.KEY} for sample in batch]
    losses = []
    for samples in (batch, plain):
        vars(model).pop("loss_normalizer", None)
        with EventStorage(), torch.no_grad():
            torch.manual_seed(0)
            losses.append({name: float(loss) for name, loss in model(samples).items() if "cls" in name})
    assert all(losses[0][name] < losses[1][name] for name in losses[0])


@pytest.mark.parametrize("preset", ["retinanet_r18", "faster_rcnn_r18"])
def test_with_nothing_unlabelled_the_weights_are_those_without_the_key(tiny, preset):
    settings = {"model.config": f"raydet/{preset}", "data.train.1": {"path": tiny().data.train[0].path, "source": "b"}}
    keyed = raydet.train(
        tiny(settings | {"name": "keyed", "data.train.0.unlabelled": "others", "data.val.0.unlabelled": "others"})
    )
    assert differing(keyed.folder, raydet.train(tiny(settings)).folder) == []


def test_it_resumes_exactly_on_two_ranks_with_balance_and_repeats(tiny, split):
    settings = split | ALL_FIVE | {"model.config": "raydet/mask_rcnn_r18"}
    whole = train_on_ranks(tiny(settings | {"name": "whole"}), 2)
    train_on_ranks(tiny(settings), 2, stop_at=3)
    assert differing(whole, train_on_ranks(tiny(settings), 2)) == []


def test_repeat_factors_count_a_class_among_the_images_that_could_have_it():
    cats = write_coco("a.json", [[("cat", BOX)]] * 6)
    both = write_coco("b.json", [[("cat", BOX)]] * 3 + [[("owl", BOX)]])
    loaded = datasets.load(
        Data(train=[{"path": str(cats), "unlabelled": "owl"}, {"path": str(both)}]), DataRequirements()
    )
    assert image_weights.repeat_factors(loaded.train, 0.9)[-1] == pytest.approx(math.sqrt(0.9 / 0.25))
    assert not loaded.problems


def test_lvis_lists_say_image_by_image_what_is_unlabelled():
    file = next(shared("formats/lvis").glob("*.json"))
    loaded, content = (
        datasets.load(Data(train=[{"path": str(file), "unlabelled": "lvis"}]), DataRequirements(filter_empty=False)),
        json.loads(file.read_text()),
    )
    names = {category["id"]: category["name"] for category in content["categories"]}
    for index, image in enumerate(content["images"]):
        present = {item["category_id"] for item in content["annotations"] if item["image_id"] == image["id"]}
        known = {
            names[own] for own in (present | set(image["neg_category_ids"])) - set(image["not_exhaustive_category_ids"])
        }
        assert set(np.array(loaded.classes)[~loaded.train.unlabelled(index)]) == known & set(loaded.classes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train.1.unlabelled": ["cirle"]}, "Did you mean 'circle'"),
        ({"data.train.0.unlabelled": ["circle"]}, "this set has boxes of it"),
        (
            {"imports": ["tests.support.toy"], "model.overrides.MODEL.META_ARCHITECTURE": "Toy"},
            "`unlabelled`.*\n.*this Toy",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(tiny, split, overrides, message):
    with pytest.raises(InputError, match=message):
        raydet.train(tiny(split | overrides))


def test_init_offers_the_key_and_check_names_it():
    write_coco("d/a.json", [[("cat", BOX)]] * 5, {1: "cat", 2: "owl"})
    write_coco("d/b.json", [[("cat", BOX), ("owl\n", BOX)]] * 5)
    (problem,) = write_starter("d", Path("job.yaml"), [], print).problems
    assert "`unlabelled`" in str(problem)
    Path("job.yaml").write_text(Path("job.yaml").read_text().replace("# unlabelled", "unlabelled"))
    assert [dataset.unlabelled for dataset in raydet.load_job("job.yaml").data.train] == [("owl",), None]


@pytest.fixture(scope="module")
def filled_in(workspace, shapes):
    """A run on such sets, and what `label` then makes of the one that lacks circles."""
    with workspace() as tiny:
        sets = write_split(shapes)
        # So small a model finds circles only on the background that it learnt them on.
        before = json.loads((shapes / "studio_train.json").read_text())
        before["annotations"] = [item for item in before["annotations"] if item["category_id"] != 1]
        Path("field_train.json").write_text(json.dumps(before))
        run = raydet.train(tiny(sets | {"training.steps": 60, "training.lr": 0.005, "data.train.0.holdout": 0.2}))
        out = Path("labelled").absolute()
        next_job = raydet.load_job(label(run.folder, out, None, print), {"training.steps": 2})
    after = json.loads(Path(next_job.data.train[1].path).read_text())
    added = [item for item in after["annotations"] if item.get("model_labelled")]
    return SimpleNamespace(run=run, out=out, next_job=next_job, before=before, after=after, added=added)


def test_each_class_counts_once_in_the_score_however_many_sets_label_it(filled_in):
    by_class = [value for name, value in filled_in.run.metrics.items() if name.startswith("bbox/AP-")]
    assert filled_in.run.metrics["bbox/AP"] == pytest.approx(np.mean(by_class))


def test_the_report_marks_a_class_that_a_set_does_not_label(filled_in):
    assert "unlabelled</td>" in Path(filled_in.run.folder, "report.html").read_text()


def test_label_keeps_what_people_marked(filled_in):
    kept = [item for item in filled_in.after["annotations"] if item not in filled_in.added]
    marked = filled_in.before["annotations"]
    for key in ("bbox", "segmentation"):
        assert [item[key] for item in kept] == [item[key] for item in marked]


def test_label_adds_only_the_class_that_is_missing(filled_in):
    names = {category["id"]: category["name"] for category in filled_in.after["categories"]}
    assert {names[item["category_id"]] for item in filled_in.added} == {"circle"}


def test_label_adds_nothing_below_the_best_threshold(filled_in):
    threshold = raydet.load_model(filled_in.run.folder).best_thresholds()["circle"]
    assert min(item["score"] for item in filled_in.added) >= threshold


def test_label_adds_nothing_to_the_validation_images(filled_in):
    annotations = json.loads(Path(filled_in.next_job.data.val[-1].path).read_text())["annotations"]
    assert annotations
    assert [item for item in annotations if item.get("model_labelled")] == []


def test_the_job_that_label_writes_trains_the_same_classes(filled_in):
    assert raydet.train(filled_in.next_job).classes == filled_in.run.classes


def test_label_refuses_a_folder_that_is_not_empty(filled_in):
    with pytest.raises(InputError, match="is not empty"):
        label(filled_in.run.folder, filled_in.out, None, print)
