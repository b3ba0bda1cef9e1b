"""Label maps are checked before training."""

from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image

import raydet
from raydet import InputError
from raydet.evaluation.segmentation import MapScorer
from raydet.job.jobfile import override
from raydet.run.resolve import Resolver
from tests.support.drawn import photo


@pytest.fixture
def resolve():
    """Takes the value that each training map and each validation map has in its left half. The right half is 0."""

    def register(name, values, classes, ignored):
        records = []
        for number, value in enumerate(values):
            image, file = (str(Path(f"{name}{number}{end}.png").absolute()) for end in ("", "-map"))
            photo(10 * len(name) + number).save(image)
            painted = value if isinstance(value, np.ndarray) else np.tile(np.repeat([value, 0], 32), (64, 1))
            Image.fromarray(painted.astype(np.uint8)).save(file)
            records.append({"file_name": image, "sem_seg_file_name": file})
        DatasetCatalog.register(name, lambda: records)
        MetadataCatalog.get(name).set(stuff_classes=list(classes), ignore_label=ignored)

    def resolved(train, val, classes=("wall", "crack"), ignored=255, mapper=None, **entry):
        register("fit", train, classes, ignored)
        register("scored", val, classes, ignored)
        data = {"train": [{"catalog": "fit", **entry}], "val": [{"catalog": "scored", **entry}]}
        data["train_mapper"] = mapper
        return Resolver()(raydet.Job(model={"config": "Misc/semantic_R_50_FPN_1x.yaml", "weights": "none"}, data=data))

    yield resolved
    for name in ("fit", "scored"):
        DatasetCatalog.remove(name)
        MetadataCatalog.remove(name)


@pytest.mark.parametrize(
    ("train", "val", "classes", "message"),
    [
        ([255, 255], [255], ("wall", "crack"), r"255 is the `ignore_label`.*\n.*label_values: \[0, 255\]"),
        ([255, 255], [255], ("crack",), "255 is the `ignore_label`"),
        ([1, 255], [1], ("wall", "crack", "rust"), r"the last class has no pixel, and 255 .*\(rust\)"),
        ([1, 1], [0], ("wall", "crack"), r"scored: its label maps have one class only.*\(crack\)"),
        ([1, 9, 1], [1], ("wall", "crack"), r"fit1-map\.png has 9"),
        ([1, 1], [np.eye(32)], ("wall", "crack"), r"scored0-map\.png is 32x32, and its image 64x64"),
    ],
)
def test_maps_that_would_teach_or_score_wrongly_are_refused(resolve, train, val, classes, message):
    with pytest.raises(InputError, match=message):
        resolve(train, val, classes)


def test_a_class_that_only_validation_lacks_is_named(resolve):
    found = resolve([1, 2, 255], [1], ("wall", "crack", "rust")).datasets
    assert [problem.examples for problem in found.problems] == [("rust",)]


def test_label_values_make_white_a_class_in_training_and_in_scoring(resolve):
    found = resolve([255, 255], [255], label_values=[0, 255])
    labels = found.builder.mapper(is_train=True)(found.datasets.train[0])["sem_seg"]
    assert (labels.unique().tolist(), labels.float().mean()) == ([0, 1], 0.5)
    scorer = MapScorer(found.datasets.val[0], found.builder.data_metadata)
    scorer.add(0, {"sem_seg": torch.tensor([1.0, 0]).view(2, 1, 1).expand(2, 64, 64)})  # it finds no crack
    assert scorer.finish().scores == {
        "sem_seg/mIoU": 25,
        "sem_seg/pACC": 50,
        "sem_seg/IoU-wall": 50,
        "sem_seg/IoU-crack": 0,
    }


def test_an_ignored_value_of_0_is_no_class(resolve):
    assert not resolve([1, 2], [1, 2], ("void", "wall", "crack"), ignored=0).datasets.problems


def test_label_values_may_not_renumber_a_class_as_the_ignored_value(resolve):
    with pytest.raises(InputError, match="the `ignore_label` is 0"):
        resolve([1, 2], [1, 2], ignored=0, label_values=[1, 2])


def test_a_mapper_of_the_users_may_renumber_the_training_maps(resolve):
    assert not resolve([26, 26], [1], mapper="detectron2.data:DatasetMapper").datasets.problems


def test_a_set_of_black_and_white_masks_is_refused_beside_one_that_is_numbered(resolve):
    job = resolve([1, 1], [1]).job
    Image.fromarray(np.array(Image.open("fit0-map.png")) * 255).save("white.png")
    record = {"file_name": str(Path("fit0.png").absolute()), "sem_seg_file_name": str(Path("white.png").absolute())}
    DatasetCatalog.register("white", lambda: [record])
    try:
        with pytest.raises(InputError, match="white: its label maps have one class at most, since 255"):
            Resolver()(override(job, {"data.train": ["fit", "white"]}))
    finally:
        DatasetCatalog.remove("white")
