"""Writes marks as each tool would. A writer gets a folder with the images, and returns the dataset's entry in a job."""

import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from PIL import Image
from pycocotools import mask as rle

from tests.laws.made_up import CLASSES, SIDE, SKELETONS


def _dump(file, content):
    file.write_text(json.dumps(content))
    return {"path": str(file)}


def _coco_fields(mark, task, shift):
    """`shift` is -0.5 for a COCO file, which counts pixels."""
    fields = {"bbox": mark.box, "iscrowd": int(mark.kind == "crowd")}
    if mark.is_rotated:  # as CVAT exports one
        box = [*mark.unturned[:2], *mark.obb[2:4]]
        return fields | {"bbox": box, "segmentation": [], "attributes": {"occluded": False, "rotation": mark.degrees}}
    if task == "rotated":
        return fields
    if mark.kind == "painted":  # as CVAT exports a brushed mask
        return fields | {"iscrowd": 1, "segmentation": mark.rle | {"counts": mark.rle["counts"].decode()}}
    if mark.kind != "only a box":
        fields["segmentation"] = [mark.outline.ravel().tolist()]
    if mark.kind == "whole" and task == "keypoints":
        fields["keypoints"] = np.insert(mark.keypoints + shift, 2, 2, 1).ravel().tolist()
    return fields


def _detectron2_fields(mark, task):
    if mark.is_rotated:
        return {"bbox": [*mark.obb[:4], -mark.degrees], "bbox_mode": BoxMode.XYWHA_ABS}
    return {"bbox_mode": BoxMode.XYWH_ABS} | _coco_fields(mark, task, 0)


def coco(folder, images, task):
    annotations = [
        {"image_id": image, "category_id": CLASSES.index(mark.name) + 1, "ignore": int(mark.kind == "ignored")}
        | {"attributes": {"occluded": False}}
        | _coco_fields(mark, task, -0.5)
        for image, marks in enumerate(images.values())
        for mark in marks
    ]
    content = {
        "images": [{"id": id_, "file_name": name, "width": SIDE, "height": SIDE} for id_, name in enumerate(images)],
        "annotations": [own | {"id": id_} for id_, own in enumerate(annotations, 1)],
        "categories": [{"id": id_, "name": name, "keypoints": SKELETONS[name]} for id_, name in enumerate(CLASSES, 1)],
    }
    return _dump(folder / "labels.json", content)


def yolo(folder, images, task):
    def row(mark):
        numbers = np.array([mark.left + mark.side / 2, mark.top + mark.side / 2, mark.side, mark.side]) / SIDE
        if task == "keypoints":  # every row has three, and those that are not labelled are zeros
            points = np.zeros((3, 3))
            points[: len(mark.keypoints)] = np.insert(mark.keypoints / SIDE, 2, 2, 1)
            numbers = np.append(numbers, points)
        elif mark.kind == "whole":
            numbers = mark.outline.ravel() / SIDE
        return " ".join(map(str, [CLASSES.index(mark.name), *numbers.tolist()]))

    for name, marks in images.items():
        (folder / name).with_suffix(".txt").write_text("\n".join(map(row, marks)))
    pose = {"kpt_shape": [3, 3]} if task == "keypoints" else {}
    return _dump(folder / "data.yaml", {"names": CLASSES, "train": ".", "val": ".", **pose})


def dota(folder, images, task):
    def row(mark):
        return " ".join(map(str, [*mark.four_corners.ravel().tolist(), mark.name, int(mark.kind == "difficult")]))

    for name, marks in images.items():
        (folder / name).with_suffix(".txt").write_text("\n".join(map(row, marks)))
    return {"path": str(folder), "format": "dota"}


def voc(folder, images, task):
    def item(mark):
        sides = "".join(
            f"<{tag}>{at}</{tag}>" for tag, at in zip(("xmin", "ymin", "xmax", "ymax"), mark.corners, strict=True)
        )
        flags = f"<difficult>{int(mark.kind == 'difficult')}</difficult><ignore>{int(mark.kind == 'ignored')}</ignore>"
        box = f"<bndbox>{sides}</bndbox>"
        if mark.is_rotated:  # as roLabelImg writes one
            box = "<robndbox><cx>{}</cx><cy>{}</cy><w>{}</w><h>{}</h><angle>{}</angle></robndbox>".format(*mark.obb)
        return f"<object><name>{mark.name}</name>{flags}{box}</object>"

    for name, marks in images.items():
        (folder / name).with_suffix(".xml").write_text(f"<annotation>{''.join(map(item, marks))}</annotation>")
    return {"path": str(folder)}


def cvat(folder, images, task):
    def shapes(group, mark):
        about = f'label="{mark.name}" group_id="{group}"'
        if mark.is_rotated:
            return '<box {} xtl="{}" ytl="{}" xbr="{}" ybr="{}" rotation="{}"/>'.format(
                about, *mark.unturned, mark.degrees
            )
        box = '<box {} xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(about, *mark.corners)
        points = ";".join(f"{x},{y}" for x, y in mark.outline)
        return box + f'<polygon {about} points="{points}"/>' * (mark.kind == "whole")

    listed = ""
    for name, marks in images.items():
        drawn = "".join(shapes(group, mark) for group, mark in enumerate(marks, 1))
        listed += f'<image name="{name}" width="{SIDE}" height="{SIDE}">{drawn}</image>'
    (folder / "annotations.xml").write_text(f"<annotations>{listed}</annotations>")
    return {"path": str(folder / "annotations.xml")}


def labelme(folder, images, task):
    for name, marks in images.items():
        shapes = []
        for group, mark in enumerate(marks):
            about = {"label": "__ignore__" if mark.kind == "ignored" else mark.name, "group_id": group}
            if mark.is_rotated:
                shapes.append(about | {"shape_type": "oriented_rectangle", "points": mark.four_corners.tolist()})
                continue
            shapes.append(about | {"shape_type": "rectangle", "points": [mark.corners[:2], mark.corners[2:]]})
            if mark.kind == "whole":
                shapes.append(about | {"label": f"{mark.name} ", "points": mark.outline.tolist()})
        content = {"imagePath": name, "imageWidth": SIDE, "imageHeight": SIDE, "shapes": shapes}
        _dump((folder / name).with_suffix(".json"), content)
    return {"path": str(folder)}


def label_studio(folder, images, task):
    def regions(mark):
        if mark.is_rotated:  # about its first corner
            x, y, width, height = (np.array([*mark.four_corners[0], *mark.obb[2:4]]) * 100 / SIDE).tolist()
            box = {"x": x, "y": y, "width": width, "height": height, "rotation": mark.degrees}
            yield box | {"rectanglelabels": [mark.name]}
            return
        box = dict(zip(("x", "y", "width", "height"), (np.array(mark.box) * 100 / SIDE).tolist(), strict=True))
        yield box | ({} if mark.kind == "ignored" else {"rectanglelabels": [mark.name]})
        if mark.kind == "whole":
            yield {"points": (mark.outline * 100 / SIDE).tolist(), "polygonlabels": [mark.name]}

    size = {"original_width": SIDE, "original_height": SIDE}
    tasks = [
        {
            "data": {"image": name},
            "annotations": [{"result": [size | {"value": own} for mark in marks for own in regions(mark)]}],
        }
        for name, marks in images.items()
    ]
    return _dump(folder / "export.json", tasks)


def createml(folder, images, task):
    def item(mark):
        centre = {"x": mark.left + mark.side / 2, "y": mark.top + mark.side / 2}
        return {"label": mark.name, "coordinates": centre | {"width": mark.side, "height": mark.side}}

    return _dump(
        folder / "set.json", [{"image": name, "annotations": list(map(item, own))} for name, own in images.items()]
    )


def segment_ids(marks):
    """1 for the water, and from 2 for the marks."""
    ids = np.ones((SIDE, SIDE), int)
    for number, mark in enumerate(marks, 2):
        ids[rle.decode(mark.rle) > 0] = number
    return ids


def segments(marks):
    things = [
        {"id": id_, "category_id": CLASSES.index(mark.name), "isthing": True, "iscrowd": int(mark.kind == "crowd")}
        for id_, mark in enumerate(marks, 2)
    ]
    return [{"id": 1, "category_id": 1, "isthing": False}, *things]


def catalog(folder, images, task):
    """Its label maps have 0 for the things, 1 for the water, and 255 for what is ignored."""
    records = []
    for name, marks in images.items():
        record = {"file_name": str(folder / name), "height": SIDE, "width": SIDE, "annotations": []}
        for mark in marks:
            label = -1 if mark.kind == "ignored" else CLASSES.index(mark.name)
            record["annotations"].append({"category_id": label} | _detectron2_fields(mark, task))
        if task in ("semantic", "panoptic"):
            ids = segment_ids(marks)
            is_ignored = np.isin(ids, [id_ for id_, mark in enumerate(marks, 2) if mark.kind == "ignored"])
            record["sem_seg_file_name"] = str(folder / f"map-{name}")
            Image.fromarray(np.where(is_ignored, 255, ids == 1).astype(np.uint8)).save(record["sem_seg_file_name"])
        if task == "panoptic":
            record |= {"pan_seg_file_name": str(folder / f"ids-{name}"), "segments_info": segments(marks)}
            Image.fromarray(np.dstack([ids * ~is_ignored, 0 * ids, 0 * ids]).astype(np.uint8)).save(
                record["pan_seg_file_name"]
            )
        records.append(record)
    DatasetCatalog.register(folder.name, lambda: records)
    metadata = {"thing_classes": CLASSES, "stuff_classes": ["things", "water"], "ignore_label": 255}
    MetadataCatalog.get(folder.name).set(**metadata)
    return {"catalog": folder.name}


def own_reader(folder, images, task):
    """A format that only the user's own reader knows."""
    special = {"ignored": {"category": None, "iscrowd": 1}, "difficult": {"difficult": 1}}

    def annotation(mark):
        return {"category": mark.name} | _detectron2_fields(mark, task) | special.get(mark.kind, {})

    records = [{"file_name": name, "annotations": list(map(annotation, marks))} for name, marks in images.items()]
    (folder / "labels.bin").write_bytes(pickle.dumps(records))
    return {"path": str(folder / "labels.bin"), "format": "tests.laws.formats:read_pickle"}


def read_pickle(path):
    with open(path, "rb") as file:
        return pickle.load(file)


@dataclass(frozen=True)
class Format:
    write: Callable
    tasks: tuple
    own_kinds: tuple = ()

    def kinds(self, task):
        """The kinds of mark that it can hold. A YOLO row of a pose cannot leave its keypoints out."""
        if self.write is yolo and task == "keypoints":
            return ("whole",)
        return ("whole", *(kind for kind in self.own_kinds if task != "rotated" or kind != "painted"))


FORMATS = {
    "coco": Format(coco, ("boxes", "masks", "keypoints"), ("only a box", "painted", "crowd", "ignored")),
    "yolo": Format(yolo, ("boxes", "masks", "keypoints"), ("only a box",)),
    "dota": Format(dota, ("boxes",), ("difficult",)),
    "voc": Format(voc, ("boxes",), ("difficult", "ignored")),
    "cvat": Format(cvat, ("boxes", "masks"), ("only a box",)),
    "labelme": Format(labelme, ("boxes", "masks"), ("only a box", "ignored")),
    "label_studio": Format(label_studio, ("boxes", "masks"), ("only a box", "ignored")),
    "createml": Format(createml, ("boxes",)),
    "own_reader": Format(own_reader, ("boxes", "masks", "keypoints"), ("only a box", "crowd", "ignored")),
    "catalog": Format(
        catalog, ("boxes", "masks", "keypoints", "semantic", "panoptic"), ("only a box", "crowd", "ignored")
    ),
}
TASKS_AND_FORMATS = [(task, name) for name, form in FORMATS.items() for task in form.tasks]
WITH_ROTATED_BOXES = [("rotated", name) for name in FORMATS if name != "createml"]
