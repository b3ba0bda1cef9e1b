"""An audit's files for a labelling tool hold the user's sets whole, or say that they do not."""

import json
from pathlib import Path

import numpy as np
import pytest
from lxml import etree

from raydet.data import readers
from raydet.data.datasets import load
from raydet.data.requirements import DataRequirements
from raydet.evaluation.audit import Finding
from raydet.job.schema import Data, Dataset
from raydet.reporting.audit_files import Audited
from raydet.reporting.review_files import as_stated, write_review
from raydet.store.outputs import Outputs
from raydet.utils.errors import InputError
from tests.support.drawn import BOX, photo, photos, write_set

MISSING = [40, 40, 16, 16]


def review(scored=None, **data):
    """Audits the scored sets with a model that misses an object in the first image of each. Returns the warnings."""
    data = Data(**data)
    sets = []
    for val in load(scored or data, DataRequirements()).val:
        rows = np.array([[0, *MISSING, 0.9, 0]], float)
        sets.append(Audited(val.name, val.records, rows, [Finding("missing", 0.9, 0, None, 0)]))
    warnings = []
    write_review(Outputs(str(Path("audit").absolute()), "audit"), as_stated(data, sets), sets, warnings.append)
    return warnings


def written(name="review.json"):
    return json.loads(Path("audit", name).read_text())


def peoples(content):
    return [item for item in content["annotations"] if not item.get("model_labelled")]


def other_set(name="train", first=100):
    return write_set(name, photos(range(first, first + 4)))


def test_the_review_has_all_that_the_file_states_whatever_was_scored():
    objects = [
        ("screw", BOX, {"keypoints": [9, 9, 1], "attributes": {"rusty": True, "size": "M4"}, "batch": 7}),
        ("screw", (50, 50, 30, 30)),  # it is clipped
        ("screw", (5, 5, 0, 0)),  # it is dropped
        ("screw", (20, 30, 20, 6), {"attributes": {"rotation": 30}}),
        ("washer", (1, 1, 5, 5), {"segmentation": [[1, 1, 6, 1, 6, 6]]}),  # the model has no such class
    ]
    Path("set/day 1").mkdir(parents=True)
    pictures = {f"day 1/{name}": picture for name, picture in photos(range(10)).items()}
    entry = write_set(
        "set", pictures, ("washer", "screw"), [objects] * 9 + [[]], supercategory="part", keypoints=["head"]
    )
    review(train=[entry | {"holdout": 0.3, "rename": {"screw": "bolt"}}], classes=["bolt"], limit=2)

    ours, theirs = written(), json.loads(Path(entry["path"]).read_text())
    assert ours["images"] == theirs["images"]
    assert len(peoples(ours)) == len(theirs["annotations"])
    for one, other in zip(peoples(ours), theirs["annotations"], strict=True):
        assert (one | {"id": other["id"]}).items() >= other.items()
    assert [own["name"] for own in ours["categories"]] == ["washer", "screw", "model-labelled: screw"]
    assert ours["categories"][0].items() >= theirs["categories"][0].items()


def test_suggestions_are_predictions_in_the_first_tasks_beside_peoples_labels():
    review(train=[other_set()], val=[write_set("val", photos(range(3)))])
    first, *others = written("review-label-studio.json")

    def classes(version):
        return [region["value"]["rectanglelabels"][0] for region in version["result"]]

    assert classes(first["annotations"][0]) == ["bolt"]
    assert classes(first["predictions"][0]) == ["bolt", "model-labelled: bolt"]
    assert [list(task) for task in others] == [["data", "annotations"]] * 2
    assert etree.parse("audit/review-label-studio.xml").xpath("//Label/@value") == ["bolt", "model-labelled: bolt"]


def test_each_of_several_sets_gets_a_file_of_its_own_until_the_next_audit():
    val = [write_set("day", photos(range(3))), write_set("night", photos(range(3, 5)), ("nut", "bolt"))]
    review(train=[other_set()], val=val)
    assert len(written()["images"]) == len(peoples(written())) == 5
    assert [own["file_name"] for own in written("review-sets/2-night-labels.json")["images"]] == [
        "photo3.png",
        "photo4.png",
    ]
    review(train=[other_set()], val=val[:1])
    assert list(Path("audit").glob("review-sets/*")) == []


def test_the_folds_review_has_every_training_set_and_no_test_set():
    train = [other_set(), other_set("more", 200)]
    review(Data(train=train, fold={"number": 1, "of": 2}), train=train, test=[{"path": "/absent.json"}])
    assert len(written()["images"]) == 8


def yolo_set(unlabelled=0):
    for split, seeds in {"train": range(4), "val": range(4, 7), "test": range(7, 9 + unlabelled)}.items():
        for folder in ("images", "labels"):
            Path("set", folder, split).mkdir(parents=True)
        for seed in seeds:
            photo(seed).save(f"set/images/{split}/{seed}.png")
            if seed < 9:
                Path(f"set/labels/{split}/{seed}.txt").write_text("0 0.5 0.5 0.25 0.25")
    Path("set/data.yaml").write_text("names: [bolt]\ntrain: images/train\nval: images/val\ntest: images/test")
    return {"path": str(Path("set/data.yaml").absolute())}


def test_a_test_split_is_found_and_its_images_that_nobody_labelled_stay_out():
    entry = yolo_set(unlabelled=2)
    data = {"train": [entry], "background_images": "with_label_file"}
    review(Data(**data, val=[entry | {"split": "test"}]), **data, val=[entry], test=[entry])
    assert [own["file_name"] for own in written()["images"]] == ["7.png", "8.png"]
    assert min(own["id"] for own in written()["categories"]) == 1  # CVAT takes 0 for no class


def cvat_set(more=""):
    Path("set").mkdir(exist_ok=True)
    photo(0).save("set/a.png")
    box = '<box label="bolt" xtl="12" ytl="20" xbr="52" ybr="28" rotation="30" occluded="1">'
    box += '<attribute name="size">M4</attribute><attribute name="rusty">true</attribute></box>'
    Path("set/a.xml").write_text(
        f'<annotations><image name="a.png" width="64" height="64">{box}{more}</image></annotations>'
    )
    return {"path": str(Path("set/a.xml").absolute())}


def test_cvats_attributes_and_rotation_are_kept_and_declared():
    entry = cvat_set()
    review(train=[other_set()], val=[entry])
    (label,) = peoples(written())
    assert (label["bbox"], label["segmentation"]) == ([12, 20, 40, 8], [])
    assert label["attributes"] == {"occluded": True, "size": "M4", "rusty": True, "rotation": 30}
    declared = {own["name"]: own["input_type"] for own in written("review-cvat-labels.json")[0]["attributes"]}
    assert declared == {"size": "text", "rusty": "checkbox"}

    box = readers.read(Dataset(**entry), "").records.objects.box
    for name in ("review.json", "review-label-studio.json"):
        again = Dataset(path=str(Path("audit", name).absolute()), images=str(Path("set").absolute()))
        assert readers.read(again, "").records.objects.box == pytest.approx(box, abs=1e-4)


def test_labels_from_label_studio_keep_their_urls_and_answers():
    Path("set").mkdir()
    photo(0).save("set/a.png")
    region = {"id": "r", "original_width": 64, "original_height": 64}
    place = {"x": 25, "y": 25, "width": 50, "height": 25}
    results = [
        region | {"value": place | {"rectanglelabels": ["bolt"]}},
        region | {"from_name": "size", "value": place | {"choices": ["M4"]}},
    ]
    Path("set/export.json").write_text(
        json.dumps([{"data": {"image": "/data/upload/1/0a1b2c3d-a.png"}, "annotations": [{"result": results}]}])
    )
    review(train=[other_set()], val=[{"path": str(Path("set/export.json").absolute())}])
    assert written("review-label-studio.json")[0]["data"]["image"] == "/data/upload/1/0a1b2c3d-a.png"
    assert peoples(written())[0]["attributes"] == {"size": "M4"}


def test_a_review_that_cannot_be_whole_says_so_in_its_name_and_content():
    review(train=[other_set()], val=[cvat_set()])
    (warning,) = review(train=[other_set()], val=[cvat_set('<polyline label="crack" points="1,1;5,5"/>')])
    assert not Path("audit/review.json").exists()
    description = written("review-partial.json")["info"]["description"]
    assert description.startswith("PARTIAL")
    assert "polyline" in description
    assert "polyline" in warning


def test_a_sets_file_that_a_person_has_corrected_is_not_overwritten():
    data = {"train": [other_set()], "val": [write_set("day", photos(range(3))), other_set("night", 200)]}
    review(**data)
    Path("audit/review-sets/1-day-labels.json").write_text("corrected")
    with pytest.raises(InputError, match=r"1-day-labels\.json already exists"):
        review(**data)
