"""A reader for a CSV file with the columns image, left, top, right, bottom and label."""

import csv

from detectron2.structures import BoxMode


def read(path, delimiter=","):
    """Yields a dataset dict for each image. A row without a label is an image with no objects."""
    by_image = {}
    with open(path, newline="") as file:
        for row in csv.DictReader(file, delimiter=delimiter):
            objects = by_image.setdefault(row["image"], [])
            if row["label"]:
                box = [float(row[edge]) for edge in ("left", "top", "right", "bottom")]
                objects.append({"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category": row["label"]})
    for image, objects in by_image.items():
        yield {"file_name": image, "annotations": objects}
