import json
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from raydet import InputError
from raydet.data import datasets, readers
from raydet.data.requirements import DataRequirements
from raydet.job.schema import Data, Dataset
from tests.support.jobs import edit_json, shared, write_coco


def read(path, **settings):
    return readers.read(Dataset(path=str(Path(path).absolute()), **settings), "source").records


def boxes(records):
    """By the image's name without its suffix."""
    return {
        Path(record["file_name"]).stem: sorted(
            (records.classes[item["category_id"]], *item["bbox"]) for item in record["annotations"]
        )
        for record in records
    }


@pytest.mark.parametrize(
    ("path", "split", "images", "count"),
    [
        ("bccd", None, 364, 4155 + 372 + 361),
        ("bccd", "train", 205, None),
        ("bccd", "val", 87, None),
        ("bccd", "test", 72, None),
        ("chess/valid", None, 58, 386),
        ("chess/test", None, 29, 376),
        ("fruits_nuts/trainval.json", None, 18, 165),
        ("coco_scoring/instances_val2014_100.json", None, 100, 839),
        ("formats/voc", None, 100, 273),
        ("formats/cvat_coco", None, 100, 273),
        ("formats/cvat_yolo", None, 100, 273),
        ("formats/lvis", None, 100, 977),
        *((f"keypoints_animals/{animal}", None, 2, 2) for animal in ("fly", "locust", "zebra")),
    ],
)
def test_real_datasets_have_their_published_counts(path, split, images, count):
    records = read(shared(path), split=split)
    assert len(records) == images
    assert count is None or len(records.objects.label) == count


def test_the_voc_coco_and_yolo_copies_of_one_set_give_the_same_boxes():
    voc, coco, yolo = (read(shared(f"formats/{name}")) for name in ("voc", "cvat_coco", "cvat_yolo"))
    assert voc.objects.difficult.sum() == 38
    assert boxes(voc) == boxes(coco)
    sizes = {Path(record["file_name"]).stem: (record["width"], record["height"]) * 2 for record in voc}
    for name, objects in boxes(yolo).items():  # without the images, YOLO's shares are of a nominal 1000 pixels
        scaled = sorted((label, *np.round(np.multiply(box, sizes[name]) / 1000)) for label, *box in objects)
        assert scaled == boxes(voc)[name]


def write_voc(folder, objects, size=(40, 60)):
    folder.mkdir()
    for number, image in enumerate(objects):
        Image.new("RGB", size[::-1]).save(folder / f"set{number}.png")
        items = "".join(
            f"<object><name>{escape(name)}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            for name, (x, y, w, h) in image
        )
        sides = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
        (folder / f"set{number}.xml").write_text(f"<annotation>{sides}{items}</annotation>")
    return folder


def write_yolo(folder, objects, size=(40, 60)):
    names = sorted({name for image in objects for name, _ in image}) or ["none"]
    for part in ("images", "labels"):
        (folder / "train" / part).mkdir(parents=True)
    for number, image in enumerate(objects):
        Image.new("RGB", size[::-1]).save(folder / f"train/images/set{number}.png")
        lines = [
            f"{names.index(name)} {(x + w / 2) / size[1]} {(y + h / 2) / size[0]} {w / size[1]} {h / size[0]}\n"
            for name, (x, y, w, h) in image
        ]
        (folder / f"train/labels/set{number}.txt").write_text("".join(lines))
    (folder / "data.yaml").write_text(f"train: ../train/images\nnames: {json.dumps(names, ensure_ascii=False)}\n")
    return folder


def blank_images(folder, objects, size=(40, 60)):
    folder.mkdir()
    for number in range(len(objects)):
        Image.new("RGB", size[::-1]).save(folder / f"set{number}.png")
    return [(f"set{number}.png", image) for number, image in enumerate(objects)]


def write_json(file, content):
    file.write_text(json.dumps(content))
    return file


def write_cvat(folder, objects):
    images = "".join(
        f'<image name="{file}" width="60" height="40">'
        + "".join(
            f'<box label="{escape(name)}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>'
            for name, (x, y, w, h) in image
        )
        + "</image>"
        for file, image in blank_images(folder, objects)
    )
    (folder / "annotations.xml").write_text(f"<annotations>{images}</annotations>")
    return folder


def write_label_studio(folder, objects):
    def result(name, box):
        value = dict(zip(("x", "y", "width", "height"), np.divide(box, (0.6, 0.4) * 2).tolist(), strict=True))
        return {"original_width": 60, "original_height": 40, "value": value | {"rectanglelabels": [name]}}

    tasks = [
        {"data": {"image": file}, "annotations": [{"result": [result(*item) for item in image]}]}
        for file, image in blank_images(folder, objects)
    ]
    return write_json(folder / "set.json", tasks)


def write_labelme(folder, objects):
    for file, image in blank_images(folder, objects):
        drawn = [{"label": name, "points": [[x + w, y], [x, y + h], [x, y]]} for name, (x, y, w, h) in image]
        write_json((folder / file).with_suffix(".json"), {"shapes": drawn, "imagePath": file})
    return folder


def write_createml(folder, objects):
    def item(name, x, y, w, h):
        return {"label": name, "coordinates": {"x": x + w / 2, "y": y + h / 2, "width": w, "height": h}}

    images = blank_images(folder, objects)
    entries = [{"image": file, "annotations": [item(name, *box) for name, box in image]} for file, image in images]
    return write_json(folder / "set.json", entries)


WRITERS = {
    "coco": lambda folder, objects: write_coco(folder / "set.json", objects),
    "voc": write_voc,
    "yolo": write_yolo,
    "cvat": write_cvat,
    "label_studio": write_label_studio,
    "labelme": write_labelme,
    "createml": write_createml,
}
FILES = [
    *((kind, "set.json") for kind in ("coco", "label_studio", "createml")),
    *(("voc", "set0.xml"), ("cvat", "annotations.xml"), ("labelme", "set0.json")),
    *(("yolo", "data.yaml"), ("yolo", "train/labels/set0.txt")),
]
an_object = st.tuples(st.sampled_from(["cat", "a & b", "红细胞", "no", "7"]), st.tuples(*[st.integers(1, 19)] * 4))


@pytest.mark.parametrize("kind", WRITERS)
@given(objects=st.lists(st.lists(an_object, max_size=4), min_size=1, max_size=4))
def test_a_dataset_written_in_any_format_reads_back_the_same(kind, objects):
    with tempfile.TemporaryDirectory() as folder:
        found = boxes(read(WRITERS[kind](Path(folder, "set"), objects)))
    rounded = {image: sorted((name, *np.round(box, 6)) for name, *box in own) for image, own in found.items()}
    assert rounded == {f"set{number}": sorted((name, *box) for name, box in own) for number, own in enumerate(objects)}


@pytest.mark.parametrize(
    ("kind", "file"),
    FILES,
)
@given(data=st.data())
def test_a_damaged_file_is_read_or_gives_our_own_error(kind, file, data):
    with tempfile.TemporaryDirectory() as folder:
        path = WRITERS[kind](Path(folder, "set"), [[("cat", (1, 2, 10, 12)), ("dog", (5, 5, 9, 9))]] * 2)
        content = Path(folder, "set", file).read_bytes()
        start = data.draw(st.integers(0, len(content)))
        patch = data.draw(
            st.sampled_from([b"", b"\xff", b"\0", b"null", b"[", b'"', b"-", b"1e999", b"nan", b"{}", b"<", b"\n"])
        )
        Path(folder, "set", file).write_bytes(
            content[:start] + patch + content[start + data.draw(st.sampled_from([0, 1, 3, 999])) :]
        )
        try:
            loaded = datasets.load(Data(train=[{"path": str(path)}]), DataRequirements())
        except InputError as error:
            assert folder in str(error)
        else:
            assert np.isfinite(loaded.train.objects.box).all()
            assert all(len(item["bbox"]) == 4 for record in loaded.train for item in record["annotations"])


@pytest.mark.parametrize(("kind", "file"), FILES[:6])
def test_the_limits_on_nesting_and_size_hold_for_every_reader(kind, file, tmp_path, monkeypatch):
    path = WRITERS[kind](tmp_path / "set", [[("cat", (1, 2, 10, 12))]])
    with monkeypatch.context() as patch, pytest.raises(InputError, match="the limit for such a file"):
        patch.setattr("raydet.utils.paths.MAX_ANNOTATION_BYTES", 10)
        read(path)
    start = (tmp_path / "set" / file).read_text()[0]
    (tmp_path / "set" / file).write_text({"<": "<a>", "[": "[", "{": '{"a":'}[start] * 100_000)
    with pytest.raises(InputError, match=r"nested too deeply|Excessive depth"):
        read(path)


def _as_strings(content):
    for item in content["annotations"]:
        item.update(
            image_id=str(item["image_id"]), category_id=str(item["category_id"]), bbox=list(map(str, item["bbox"]))
        )
    content["images"][0].update(width="60", height=40.0)


@pytest.mark.parametrize(
    "change",
    [
        _as_strings,
        lambda content: [item.update(id=0, segmentation=[], iscrowd=None) for item in content["annotations"]],
        lambda content: content["images"][0].update(file_name=".\\set0.png"),
        lambda content: [item.update(iscrowd=0.0, ignore="0", area=float("nan")) for item in content["annotations"]],
        lambda content: content["annotations"].reverse(),
        lambda content: [content["images"][0].update(id=2**70), content["annotations"][0].update(image_id=2**70)],
    ],
    ids=["numbers as strings", "repeated ids", "backslashes", "odd flags", "any order", "huge id"],
)
def test_a_coco_file_as_tools_write_it_gives_the_clean_files_boxes(change):
    file = write_coco("set.json", [[("cat", (1, 2, 3, 4))], [("dog", (5, 6, 7, 8))]])
    clean = boxes(read(file))
    edit_json(file, change)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes())
    assert boxes(read(file)) == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:-30], "is cut off"),
        (lambda text: '[{"image_id": 1, "score": 0.5}]', "file of detections"),
        (lambda text: text.replace('"image_id": 1', '"image_id": 77'), "annotation 2 is on image 77"),
        (lambda text: text.replace('{"id": 1, "file', '{"id": 0, "file'), "two images have the id 0"),
        (lambda text: '{"images": [{"a": ' + "[" * 100_000, "nested too deeply"),
    ],
)
def test_a_broken_coco_file_is_refused_with_the_cause(change, message):
    file = write_coco("set.json", [[("cat", (1, 2, 3, 4))]] * 2)
    file.write_text(change(file.read_text()))
    with pytest.raises(InputError, match=message):
        read(file)


def test_xml_entities_are_refused_before_they_expand(tmp_path):
    (tmp_path / "a.xml").write_text('<!DOCTYPE a [<!ENTITY x "xx"><!ENTITY y "&x;&x;">]><annotation>&y;</annotation>')
    with pytest.raises(InputError, match="entities"):
        read(tmp_path)


def test_omni3d_images_name_their_source_and_objects_behind_the_camera_are_ignored():
    images = [{"id": n, "dataset_id": n, "file_path": f"{n}.jpg", "height": 50, "width": 50} for n in (3, 4)]
    objects = [
        {"image_id": 3, "category_id": 0, "bbox2D_tight": [-1] * 4, "bbox2D_proj": [10, 10, 30, 20]},
        {"image_id": 4, "category_id": 0, "bbox2D_tight": [1, 1, 5, 5], "behind_camera": True},
    ]
    Path("omni.json").write_text(
        json.dumps({"images": images, "annotations": objects, "categories": [{"id": 0, "name": "car"}]})
    )
    records = read("omni.json", sources={"3": "kitti", "4": "nuscenes"})
    assert [record["source"] for record in records] == ["kitti", "nuscenes"]
    assert records[0]["annotations"][0]["bbox"] == [10, 10, 20, 10]
    assert records.boxes_per_class().tolist() == [1]


def test_a_users_own_fields_reach_the_mapper():
    file = write_coco("set.json", [[("cat", (1, 2, 3, 4))]])
    edit_json(
        file,
        lambda content: [content["images"][0].update(depth="d.png"), content["annotations"][0].update(pose=[1, 2])],
    )
    record = read(file)[0]
    assert (record["depth"], record["annotations"][0]["pose"]) == ("d.png", [1, 2])
