"""A validation set as a COCO file, for a user's evaluator that reads one."""

import json
import os
from itertools import product

import numpy as np
from detectron2.data import MetadataCatalog

from raydet.data.validation import ValSet
from raydet.evaluation.truth import coco_annotations, region_crowds
from raydet.tasks.rotated_boxes import RotatedBoxTask, as_detectron2_has_it


def publish_truth(val: ValSet, catalog_name: str, folder: str, shapes: bool, has_five_numbers: bool = False) -> None:
    """Written by each run, in its own label space, so that `COCOEvaluator` cannot pick up a stale cache.

    If it `has_five_numbers`, a rotated box stands in `bbox`, as `XYWHA_ABS`.
    """
    file = os.path.join(folder, "truth-rotated.json" if has_five_numbers else "truth.json")
    metadata = MetadataCatalog.get(catalog_name)
    if metadata.get("json_file"):
        del metadata.json_file
    metadata.json_file = file
    if os.path.exists(file):
        return
    records = val.records
    ids = [records.images.extra.fields(index)["image_id"] for index in range(len(records))]
    sizes = zip(ids, records.images.size.tolist(), strict=True)
    own_ids = {label: own for own, label in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()}
    regions = np.flatnonzero(records.objects.label < 0).tolist()
    every_class_in_regions = np.array(list(product(regions, range(len(records.classes)))), int).reshape(-1, 2)
    annotations = coco_annotations(records, shapes) + region_crowds(records, every_class_in_regions, shapes)
    if has_five_numbers and records.is_rotated:
        for item in annotations:
            item["bbox"] = as_detectron2_has_it(item[RotatedBoxTask.key])
    truth = {
        "info": {},
        "images": [{"id": image, "height": height, "width": width} for image, (height, width) in sizes],
        "categories": [{"id": own_ids.get(label, label), "name": name} for label, name in enumerate(records.classes)],
        "annotations": [
            item
            | {"image_id": ids[item["image_id"]], "category_id": own_ids.get(item["category_id"], item["category_id"])}
            for item in annotations
        ],
    }
    os.makedirs(folder, exist_ok=True)
    with open(file, "w") as stream:
        json.dump(truth, stream, default=lambda number: number.item())  # the user's ids may be numpy's
