"""Draws the shapes that job.yaml trains on, and writes their boxes as CSV."""

import csv
import json
from pathlib import Path

from raydet.data.demo import draw_dataset


def draw(folder, count=200):
    """Writes `count` images and boxes.csv into `folder`."""
    draw_dataset(folder, {("studio", "train"): count})
    coco = json.loads((folder / "studio_train.json").read_text())
    images = {image["id"]: image["file_name"] for image in coco["images"]}
    labels = {category["id"]: category["name"] for category in coco["categories"]}
    with open(folder / "boxes.csv", "w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["image", "left", "top", "right", "bottom", "label"])
        for item in coco["annotations"]:
            x, y, width, height = item["bbox"]
            rows.writerow([images[item["image_id"]], x, y, x + width, y + height, labels[item["category_id"]]])


if __name__ == "__main__":
    draw(Path(__file__).with_name("datasets"))
