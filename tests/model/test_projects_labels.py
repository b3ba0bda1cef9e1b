"""A project gets the labels, the class numbers and the names of sets that its own script would give it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.structures import Instances

import raydet
from raydet import InputError
from raydet.api.checking import check
from raydet.config import yacs
from raydet.inference.saved_run import SavedRun
from raydet.reporting.drawing import draw_sample
from raydet.run.earlier import EarlierRun
from raydet.run.resolve import Resolver
from raydet.run.resume import require_same_run
from raydet.utils import yamlio
from tests.support import label_project
from tests.support.jobs import edit_json, write_coco

MINE = "tests.support.label_project"
MASK_ON = {"imports": [MINE], "model.overrides.MODEL.MASK_ON": True}
LAZY = f"""
import torch
from detectron2.config import LazyCall as L
from detectron2.model_zoo import get_config
from tests.support.scene_project import Painter
from {MINE} import *

train, optimizer = get_config("common/train.py").train, get_config("common/optim.py").SGD
lr_multiplier = get_config("common/coco_schedule.py").lr_multiplier_1x
dataloader = get_config("common/data/coco.py").dataloader
dataloader.train.num_workers, dataloader.train.mapper.image_format = 0, "RGB"
dataloader.train.mapper.augmentations = dataloader.test.mapper.augmentations = []
"""


@pytest.fixture(autouse=True)
def _nothing_seen():
    label_project.TARGETS.clear()
    label_project.ASKED.clear()


@pytest.fixture
def lazy_job(scene_job):
    def make(model, kind="boxes", overrides=()):
        Path("lazy.py").write_text(f"{LAZY}\nmodel = {model}\n")
        settings = {"model": {"config": "lazy.py", "weights": "none"}, "training.steps": 2, "training.batch_size": 4}
        return scene_job("", kind, settings | dict(overrides))

    return make


def scenes(split, outlined=0, change=lambda content: None):
    """The split's eight images, of which only the first few keep their object's mask."""
    registered = MetadataCatalog.get(f"{split}_boxes")
    content = json.loads(Path(registered.json_file).read_text())
    for item in content["annotations"][outlined:]:
        del item["segmentation"]
    change(content)
    Path(f"{split}.json").write_text(json.dumps(content))
    return {f"data.{split}": [{"path": f"{split}.json", "images": registered.image_root}]}


def checked(job):
    Path("job.yaml").write_text(yamlio.dump(job.as_dict()))
    return check("job.yaml", (), None)


def test_a_lazy_model_gets_the_masks_that_its_mapper_reads(lazy_job):
    result = raydet.train(lazy_job("L(MaskLearner)(mask_branch=L(torch.nn.Identity)())"))
    assert {float(objects.gt_masks.area()) for objects in label_project.TARGETS} == {32 * 32}
    assert (result.best.metric, result.best.value) == ("segm/AP", 100)


@pytest.mark.parametrize("model", ["Painter", "OutlinerOnAGpu"])
def test_so_does_one_that_is_not_seen_to_predict_any(lazy_job, model):
    resolved = Resolver()(lazy_job(f"L({model})()"))
    assert resolved.builder.mapper(is_train=True)(resolved.datasets.train[0])["instances"].has("gt_masks")
    assert resolved.job.evaluation.best.metric == "bbox/AP"


@pytest.mark.parametrize("outlined", [0, 4])
def test_a_lazy_box_detector_takes_boxes_with_the_usual_mapper(lazy_job, outlined):
    resolved = Resolver()(lazy_job("L(Painter)()", overrides=scenes("train", outlined) | scenes("val")))
    samples = map(resolved.builder.mapper(is_train=True), resolved.datasets.train)
    assert [sample["instances"].has("gt_masks") for sample in samples] == [place < outlined for place in range(8)]


@pytest.mark.parametrize("model", ["Outliner", "OutlinerWithAMap", "OutlinerOnAGpu"])
def test_an_instance_model_counts_things_in_its_sem_seg_head(lazy_job, model):
    resolved = Resolver()(lazy_job(f"L({model})(sem_seg_head=dict(num_classes=80), loss=dict(num_classes=80))"))
    assert resolved.builder.cfg.model.sem_seg_head.num_classes == 2
    assert "sem_seg" not in resolved.traits.tasks


def test_a_run_of_format_4_keeps_the_count_that_its_weights_have(lazy_job):
    job = lazy_job("L(Outliner)(sem_seg_head=dict(num_classes=80))")
    folder = raydet.train(job).folder
    assert SavedRun.open(folder).builder().cfg.model.sem_seg_head.num_classes == 2
    edit_json(Path(folder, "run.json"), lambda content: content.update(version=4))
    assert SavedRun.open(folder).builder().cfg.model.sem_seg_head.num_classes == 80
    assert Resolver()(job, EarlierRun.read(folder)).builder.cfg.model.sem_seg_head.num_classes == 80


@pytest.mark.parametrize(("stated", "fitted"), [(80, 3), (54, 2)])
def test_on_a_set_with_both_a_head_that_counts_apart_counts_stuff(lazy_job, stated, fitted):
    model = f"L(Outliner)(num_classes=80, sem_seg_head=dict(num_classes={stated}))"
    job = lazy_job(model, "both_separated", {"data.classes": ["zebra", "apple", "third"]})
    assert Resolver()(job).builder.cfg.model.sem_seg_head.num_classes == fitted


@pytest.mark.parametrize(
    ("model", "mapper"), [("Outliner", "reading_boxes"), ("OnlyOutliner", "Masked"), ("Outliner", None)]
)
def test_masks_are_learnt_from_boxes_and_scored_by_them(scene_job, model, mapper):
    data = scenes("train") | scenes("val") | ({"data.mapper": f"{MINE}:{mapper}"} if mapper else {})
    result = raydet.train(scene_job(model, "boxes", MASK_ON | data | {"validation_loss.every": 2}))
    assert not any(objects.has("gt_masks") for objects in label_project.TARGETS)
    assert (result.best.metric, result.best.value) == ("bbox/AP", 100)
    assert "segm/AP" not in result.metrics
    assert raydet.evaluate(result.folder, {"data.val": ["val_boxes"]})["segm/AP"] == 100


def test_they_are_scored_as_masks_where_validation_has_them(scene_job):
    result = raydet.train(scene_job("Outliner", "boxes", MASK_ON | scenes("train")))
    assert (result.best.metric, result.best.value) == ("segm/AP", 100)


def test_a_holdout_of_boxes_is_scored_again(scene_job):
    (train,) = scenes("train")["data.train"]
    data = {"data.train": [train | {"holdout": 0.25}], "data.val": [], "data.near_duplicates": "ignore"}
    result = raydet.train(scene_job("Outliner", "boxes", MASK_ON | data))
    assert raydet.evaluate(result.folder)["bbox/AP"] == pytest.approx(100)


@pytest.mark.parametrize("model", ["Outliner", "OutlinerOnAGpu"])
@pytest.mark.parametrize("outlined", [0, 3, 7])
def test_no_image_is_left_out_for_masks_that_the_mapper_does_not_read(scene_job, model, outlined):
    job = scene_job(model, "boxes", MASK_ON | scenes("train", outlined) | {"data.mapper": f"{MINE}:reading_boxes"})
    assert len(Resolver()(job).datasets.train) == 8


def test_a_model_that_needs_masks_is_still_held_to_them(scene_job):
    with pytest.raises(InputError, match="the model needs mask labels"):
        Resolver()(scene_job("MaskLearner", "boxes", MASK_ON | scenes("train")))
    for model in ("MaskLearner", "OutlinerOnAGpu"):
        assert len(Resolver()(scene_job(model, "boxes", MASK_ON | scenes("train", 7))).datasets.train) == 7
    resolved = Resolver()(scene_job("MaskLearner", "boxes", MASK_ON | scenes("val")))
    assert resolved.job.evaluation.best.metric == "bbox/AP"


def test_so_is_a_mapper_that_fails_on_an_image_with_both_kinds(scene_job):
    def add_a_box(content):
        content["annotations"].append({"id": 99, "image_id": 0, "category_id": 1, "bbox": [0, 0, 4, 4]})

    job = scene_job("Outliner", "boxes", MASK_ON | scenes("train", 8, add_a_box) | {"data.mapper": f"{MINE}:Masked"})
    assert len(Resolver()(job).datasets.train) == 7


def test_so_is_mask_rcnn_under_a_trainer_class(tiny):
    data = {"data.train": [{"path": str(write_coco("a.json", [[("car", (5, 5, 20, 20))]] * 2))}], "data.val": []}
    model = {"model.config": "raydet/mask_rcnn_r18", "model.trainer": "tests.support.scene_project:PlainLoader"}
    with pytest.raises(InputError, match="the model needs mask labels"):
        Resolver()(tiny(data | model))


def test_a_best_metric_that_has_no_labels_is_refused(scene_job):
    with pytest.raises(InputError, match=r"no validation object has a label for segm\. Use bbox/AP"):
        Resolver()(scene_job("Outliner", "boxes", MASK_ON | scenes("val") | {"evaluation.best.metric": "segm/AP"}))


@pytest.mark.parametrize("name", ["val_boxes", "train_boxes"])
def test_a_trainer_gets_the_runs_own_set_under_the_users_name_which_is_then_given_back(scene_job, name):
    DatasetCatalog.get(name)  # detectron2 adds the classes to a set's metadata when it is first read
    before = DatasetCatalog[name], MetadataCatalog.get(name), MetadataCatalog.get(name).as_dict()
    data = {
        "data.val": [{"catalog": name, "name": "other"}],
        "data.classes": ["zebra", "apple", "cow"],
        "data.limit": 6,
    }
    job = scene_job("MetadataNet", "boxes", data | {"model.trainer": f"{MINE}:ByName", "evaluation.schedule.every": 2})
    result = raydet.train(job)
    assert result.metrics["bbox/AP"] == raydet.evaluate(result.folder)["bbox/AP"] == 100
    assert {method for method, *_ in label_project.ASKED} == {"loader", "evaluator"}
    assert all(asked == [name, (name,), 6, ["zebra", "apple", "cow"]] for _, *asked in label_project.ASKED)
    raydet.load_model(result.folder)
    assert label_project.ASKED[-1][:2] == ("loader", name)
    assert (DatasetCatalog[name], MetadataCatalog.get(name), MetadataCatalog.get(name).as_dict()) == before
    assert len(Resolver()(scene_job("MetadataNet", "boxes", {"data.val": [name]})).datasets.val[0].records) == 8


def test_only_the_evaluator_knows_a_holdout_by_its_sets_name(scene_job):
    data = {"data.train": [{"catalog": "train_boxes", "holdout": 0.25}], "data.val": []}
    data["data.near_duplicates"] = "ignore"
    raydet.train(scene_job("MetadataNet", "boxes", data | {"model.trainer": f"{MINE}:ByName"}))
    _, name, in_config, images, _ = label_project.ASKED[-1]
    assert (name, images) == ("train_boxes", 2)
    assert "train_boxes" not in in_config
    assert len(DatasetCatalog.get("train_boxes")) == 8


@pytest.mark.parametrize("declared", [("ant", "bee", "cow", "doe"), ("cow", "bee", "cow")])
@pytest.mark.parametrize(
    "project",
    [
        {"model.trainer": "detectron2.engine:DefaultTrainer"},
        {"model.setup": "tests.support.scene_project:setup"},
        {"imports": ["tests.support.toy"], "model.overrides.MODEL.META_ARCHITECTURE": "Toy"},
    ],
)
def test_a_projects_classes_are_numbered_as_in_detectron2(tiny, project, declared):
    file = str(write_coco("a.json", [[("cow", (5, 5, 20, 20))]] * 2, dict(enumerate(declared, 1))))
    datasets = Resolver()(tiny(project | {"data.train": [{"path": file}], "data.val": []})).datasets
    theirs = load_coco_json(file, ".", "numbered")
    MetadataCatalog.remove("numbered")
    assert datasets.train[0]["annotations"][0]["category_id"] == theirs[0]["annotations"][0]["category_id"] == 2
    assert (len(datasets.classes), datasets.class_ids[2]) == (len(declared), 3)


def test_a_run_that_left_an_empty_class_out_goes_on_without_it(scene_job, monkeypatch):
    data = scenes("train", 8, lambda content: content["categories"].insert(0, {"id": 0, "name": "empty"}))
    job, needs = scene_job("MetadataNet", "boxes", data), yacs.with_the_jobs_needs
    with monkeypatch.context() as patch:
        patch.setattr(yacs, "with_the_jobs_needs", lambda *given: replace(needs(*given), keeps_declared_classes=False))
        folder = raydet.train(job).folder
    assert Resolver()(job).datasets.classes == ("empty", "zebra", "apple")
    resumed = Resolver()(job, earlier := EarlierRun.read(folder))
    require_same_run(earlier, resumed)
    assert resumed.datasets.classes == ("zebra", "apple")
    assert raydet.evaluate(folder)["bbox/AP"] == 100


def test_check_takes_targets_without_boxes(scene_job):
    found = checked(scene_job("Outliner", "boxes", MASK_ON | {"data.mapper": f"{MINE}:giving_only_masks"}))
    assert found["can_train"]
    assert Path(found["sheet"]).exists()


@pytest.mark.parametrize("stride", [1, 4])
def test_such_a_target_is_drawn_with_the_box_around_its_mask(stride):
    masks = torch.zeros(2, 64, 64, dtype=torch.bool)  # the second is empty
    masks[0, 8:40, 16:32] = True
    sample, labels = {"image": torch.zeros(3, 64, 64, dtype=torch.uint8)}, torch.tensor([1, 0])
    bare = Instances((64, 64), gt_masks=masks[:, ::stride, ::stride], gt_classes=labels)
    boxed = Instances((64, 64), gt_masks=masks[:1], gt_classes=labels[:1], gt_boxes=torch.tensor([[16, 8, 32, 40]]))
    ours = draw_sample(sample | {"instances": bare}, "RGB", [])
    assert np.array_equal(ours, draw_sample(sample | {"instances": boxed}, "RGB", ["0", "1"]))


def test_check_counts_a_panoptic_sets_images_by_their_segments(scene_job):
    found = checked(scene_job("PanopticNet", "panoptic"))
    expected = {"zebra": 4, "apple": 4, "floor": 8}
    assert {name: entry["images"] for name, entry in found["train"]["class_images"].items()} == expected
    assert found["val"]["val_panoptic"]["classes"] == expected
