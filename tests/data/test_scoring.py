import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from raydet.data import readers
from raydet.data.validation import ValSet
from raydet.evaluation.scoring import Detections, Scorer, frequency_groups
from raydet.job.schema import Dataset
from raydet.tasks import MaskTask
from tests.support.jobs import edit_json, shared, write_coco


def val_set(path):
    read = readers.read(Dataset(path=str(Path(path).absolute())), "source")
    frequencies = {read.records.classes.index(name): group for name, group in read.frequencies.items()}
    return ValSet(
        "val", read.records, {own: label for label, own in enumerate(read.class_ids)}, read.lvis, frequencies, {}
    )


def scorer(val, task="bbox"):
    return Scorer(val, [task], ["f"] * len(val.records.classes))


def perfect(val):
    objects = val.records.objects
    return np.column_stack([objects.image, objects.box, np.full(len(objects.label), 0.9), objects.label])


@pytest.mark.parametrize(
    ("task", "published"),
    [
        ("bbox", {"AP": 0.5045806987249628, "AP50": 0.6969727247299577, "AR100": 0.595352982877607}),
        ("segm", {"AP": 0.3195452758576433}),
    ],
)
def test_scores_are_cocos_published_ones(task, published):
    val = val_set(shared("coco_scoring/instances_val2014_100.json"))
    results = json.loads(shared(f"coco_scoring/instances_val2014_fake{task}100_results.json").read_text())
    images = {record["image_id"]: index for index, record in enumerate(val.records)}
    # COCO breaks ties between scores in the order of the image ids, and we in the order of the file.
    order = np.argsort(list(images))
    position = np.argsort(order)
    objects = val.records.objects
    objects = replace(objects, image=position[objects.image])[np.argsort(position[objects.image], kind="stable")]
    val = replace(val, records=replace(val.records, images=val.records.images[order], objects=objects))
    rows = [
        [
            position[images[item["image_id"]]],
            *item.get("bbox", [0] * 4),
            item["score"],
            val.labels_by_id[item["category_id"]],
        ]
        for item in results
    ]
    scores = scorer(val, task).score(
        Detections(np.array(rows), {MaskTask(): [item["segmentation"] for item in results if task == "segm"]})
    )
    assert {name: scores[f"{task}/{name}"] / 100 for name in published} == pytest.approx(published, abs=1e-12)


def test_perfect_predictions_score_100_whatever_the_ids_are():
    file = write_coco("a.json", [[("cat", (1, 1, 9, 9)), ("dog", (20, 5, 9, 9))]] * 2, {0: "cat", 7: "dog"})
    edit_json(file, lambda content: [item.update(id=0) for item in content["annotations"]])
    file.write_text(
        file.read_text().replace('"image_id": 0', '"image_id": "x"').replace('{"id": 0, "file', '{"id": "x", "file')
    )
    val = val_set(file)
    assert scorer(val).score(Detections(perfect(val)))["bbox/AP"] == pytest.approx(100)


def test_no_detections_score_zero():
    val = val_set(write_coco("a.json", [[("cat", (1, 1, 9, 9))]]))
    assert scorer(val).score(Detections())["bbox/AP"] == 0


def test_a_difficult_voc_object_may_be_found_or_missed():
    val = val_set(shared("formats/voc"))
    for rows in (perfect(val), perfect(val)[~val.records.objects.difficult]):
        assert scorer(val).score(Detections(rows))["bbox/AP"] == pytest.approx(100)


def test_lvis_counts_a_false_detection_only_where_its_class_is_known_to_be_absent():
    val = val_set(shared("formats/lvis"))
    present = set(val.records.objects.label.tolist())
    image, absent = next(
        (index, val.labels_by_id[own])
        for index, record in enumerate(val.records)
        for own in record["neg_category_ids"]
        if val.labels_by_id[own] in present
    )
    record = val.records[image]
    unknown = min(
        present
        - {val.labels_by_id[own] for own in record["neg_category_ids"]}
        - {item["category_id"] for item in record["annotations"]}
    )

    def ap(label):
        scores = scorer(val).score(Detections(np.vstack([perfect(val), [image, 0, 0, 5, 5, 1, label]])))
        assert {"bbox/APr", "bbox/APc", "bbox/APf"} <= set(scores)
        return scores["bbox/AP"]

    assert ap(unknown) == pytest.approx(100)
    assert ap(absent) < 99.999


def test_frequency_groups_have_lvis_bounds():
    assert frequency_groups(np.array([1, 10, 11, 100, 101]), (10, 100)) == list("rrccf")
