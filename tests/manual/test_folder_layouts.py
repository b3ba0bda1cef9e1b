"""Each folder tree in the guide to datasets, filled with one box in its format."""

import json
from pathlib import Path

import pytest
from PIL import Image

from tests.support.command_line import run
from tests.support.manual import blocks

TREES = {tree.split("/")[0]: tree for tree in blocks("docs/guides/data.md", "text")}
COCO = {
    "images": [{"id": 1, "file_name": "a.jpg", "width": 100, "height": 100}],
    "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [10, 20, 40, 40]}],
    "categories": [{"id": 1, "name": "hen"}],
}
RECTANGLE = {"x": 10, "y": 20, "width": 40, "height": 40, "rectanglelabels": ["hen"]}
RESULT = {"type": "rectanglelabels", "value": RECTANGLE, "original_width": 100, "original_height": 100}
CONTENTS = {
    "coco/annotations/instances_train.json": json.dumps(COCO),
    "coco/annotations/instances_val.json": json.dumps(COCO).replace("a.jpg", "b.jpg"),
    "voc/Annotations/a.xml": "<annotation><filename>a.jpg</filename><size><width>100</width><height>100</height></size>"
    "<object><name>hen</name><bndbox><xmin>10</xmin><ymin>20</ymin><xmax>50</xmax><ymax>60</ymax></bndbox></object>"
    "</annotation>",
    "voc/ImageSets/Main/train.txt": "a",
    "yolo/data.yaml": "{train: images/train, names: [hen]}",
    "yolo/labels/train/a.txt": "0 0.3 0.4 0.4 0.4",
    "dota/train/labelTxt/a.txt": "10 20 50 20 50 60 10 60 hen 0",
    "cvat/annotations.xml": '<annotations><version>1.1</version><image id="0" name="a.jpg" width="100" height="100">'
    '<box label="hen" xtl="10" ytl="20" xbr="50" ybr="60"/></image></annotations>',
    "label-studio/export.json": json.dumps(
        [{"id": 1, "data": {"image": "/data/upload/1/a.jpg"}, "annotations": [{"result": [RESULT]}]}]
    ),
    "labelme/a.json": json.dumps(
        {
            "shapes": [{"label": "hen", "shape_type": "rectangle", "points": [[10, 20], [50, 60]]}],
            "imagePath": "a.jpg",
            "imageWidth": 100,
            "imageHeight": 100,
        }
    ),
    "createml/annotations.json": json.dumps(
        [
            {
                "image": "a.jpg",
                "annotations": [{"label": "hen", "coordinates": {"x": 30, "y": 40, "width": 40, "height": 40}}],
            }
        ]
    ),
}


def make(tree):
    """Writes the tree's files, and returns the path that has the arrow."""
    folders = []
    for line in tree.splitlines():
        name = line.lstrip("│├└─ ").split()[0]
        depth = line.index(name) // 4
        folders[depth:] = [name]
        path = Path(*folders)
        if "←" in line:
            marked = path
        if not name.endswith("/"):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix in (".jpg", ".png"):
                Image.effect_noise((100, 100), 60).save(path)
            else:
                path.write_text(CONTENTS[str(path)])
    return marked


@pytest.mark.parametrize("name", TREES)
def test_the_entry_with_the_arrow_is_a_datasets_path(name, capsys):
    dataset = {"path": str(make(TREES[name]))}
    if name in ("voc", "yolo", "dota"):
        dataset["split"] = "train"
    model = {"config": "raydet/aligned_nano", "weights": "none", "overrides": {"INPUT.MIN_SIZE_TRAIN": 64}}
    Path("job.yaml").write_text(json.dumps({"model": model, "data": {"train": [dataset]}}))
    run(["check", "job.yaml", "scaling.workers=0", "--json"])
    assert json.loads(capsys.readouterr().out)["train"]["classes"] == {"hen": 1}
