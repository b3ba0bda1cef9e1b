"""Writes BCCD in another form, and prints the overrides that train jobs/bccd.yaml on it.

deep: every image as a 14-bit PNG that uses only the values from 7,000 to 8,020.
pasted: the images pasted 4 by 4 into large ones, with a margin so that the tiles' seams cut objects.
"""

import argparse
import json
from pathlib import Path

import common
import imagecodecs
import numpy as np
from more_itertools import batched
from PIL import Image

from raydet.data import datasets
from raydet.data.requirements import DataRequirements
from raydet.evaluation.truth import coco_annotations

MARGIN = 100
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("form", choices=["deep", "pasted"])
parser.add_argument("folder", type=Path)
options = parser.parse_args()
options.folder.mkdir(parents=True, exist_ok=True)
side, margin = (4, MARGIN) if options.form == "pasted" else (1, 0)
loaded = datasets.load(common.bccd_job("raydet/retinanet_r18").data, DataRequirements())

for split, records in (("train", loaded.train), ("val", loaded.val[0].records)):
    images, annotations = [], coco_annotations(records, shapes=False)
    by_image = [[own for own in annotations if own["image_id"] == index] for index in range(len(records))]
    for number, group in enumerate(batched(range(len(records)), side * side)):
        sheet = Image.new("RGB", (640 * side + margin, 480 * side + margin), (200, 190, 190))
        for place, index in enumerate(group):
            left, top = margin + place % side * 640, margin + place // side * 480
            sheet.paste(Image.open(records.file(index)), (left, top))
            for own in by_image[index]:
                own |= {"image_id": number, "bbox": np.add(own["bbox"], (left, top, 0, 0)).tolist()}
        file = options.folder / f"{split}{number}.{'png' if options.form == 'deep' else 'jpg'}"
        if options.form == "deep":
            file.write_bytes(imagecodecs.png_encode(np.asarray(sheet, np.uint16) * 4 + 7000, level=1))
        else:
            sheet.save(file, quality=95)
        images.append({"id": number, "file_name": file.name, "width": sheet.width, "height": sheet.height})
    categories = [{"id": label, "name": name} for label, name in enumerate(records.classes)]
    file = options.folder / f"{split}.json"
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    print(f"'data.{split}=[{{path: {file}}}]'", end=" ")
