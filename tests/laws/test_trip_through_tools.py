"""What raydet writes, it reads back the same after a trip through the tool that it was written for.

The tools' libraries have an environment of their own, which `make test-tools` makes. One process takes all the trips.
"""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from raydet.data.marks import suggestion_class
from raydet.data.writers import coco, label_studio, voc, yolo
from raydet.data.writers.labelled import model_labelled
from tests.laws.made_up import Plan
from tests.laws.read_back import as_prelabels, assert_same, made_up_labels, objects_in, read

ROOT = Path(__file__).parents[2]
PYTHON = Path(os.environ.get("RAYDET_TOOLS", ROOT / ".rays/tools"), "bin/python")
pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="needs Datumaro and Label Studio's SDK: make test-tools")

# By name: the task, the format that it was first labelled in, and what raydet writes of it.
SETS = {
    "masks": ("masks", "coco", "review"),
    "keypoints": ("keypoints", "coco", "review"),
    "difficult": ("boxes", "voc", "review"),
    "polygons": ("masks", "labelme", "review"),
    "found masks": ("masks", "coco", "prelabels"),
    "found poses": ("keypoints", "yolo", "prelabels"),
    "found boxes": ("boxes", "createml", "prelabels"),
}
WITHOUT_KEYPOINTS = [name for name, (task, _, _) in SETS.items() if task != "keypoints"]


def with_suggestions(labels):
    category = {"id": 90, "name": suggestion_class("duck")}

    def images():
        for image in labels.images():
            yield replace(image, objects=[*image.objects, model_labelled(category, [3, 4, 50, 60], 0.5)])

    return replace(labels, images=images, categories=[*labels.categories, category])


def trips_of(name, folder, labels):
    """Writes a set for each tool, and yields its trips."""
    coco.write(labels, str(folder / "coco.json"))
    label_studio.write(labels, str(folder / "tasks.json"))
    (folder / "interface.xml").write_bytes(label_studio.config(labels))
    (folder / "labels.json").write_bytes(coco.cvat_labels(labels))

    def datumaro(source, source_format, out, out_format, **more):
        arguments = {
            "source": folder / source,
            "source_format": source_format,
            "out": folder / out,
            "out_format": out_format,
        }
        return "through_datumaro", arguments | more

    kind = "coco_person_keypoints" if SETS[name][0] == "keypoints" else "coco_instances"
    # This Datumaro takes a COCO file only in COCO's own layout.
    (folder / "upload/images").mkdir(parents=True)
    (folder / "upload/annotations").mkdir()
    shutil.copy(folder / "coco.json", folder / f"upload/annotations/{kind.removeprefix('coco_')}_default.json")
    yield datumaro("upload", kind, "datumaro", kind)
    if name in WITHOUT_KEYPOINTS:
        yield datumaro("upload", kind, "cvat", kind, cvat_labels=folder / "labels.json")
    exports = ["COCO", "YOLO", "VOC"] if name == "found boxes" else ["COCO"] if name == "polygons" else []
    arguments = {"tasks": folder / "tasks.json", "interface": folder / "interface.xml", "out_formats": exports}
    yield "through_label_studio", arguments | {"out": folder / "studio"}
    if name == "polygons":
        yield datumaro("upload", kind, "cvat-xml", "cvat", cvat_labels=folder / "labels.json")
        yield "coco_into_label_studio", {"source": folder / "coco.json", "out": folder / "imported.json"}
    if name == "found boxes":
        voc.write(labels, str(folder / "voc"))
        (folder / "voc/labelmap.txt").write_text("duck:::\ncarp:::\n")  # CVAT makes it of the task's labels
        yield datumaro("voc", "voc_detection", "from-voc", "coco_instances")
        yolo.write(labels, str(folder / "yolo"))
        shutil.copytree(labels.root, folder / "yolo/images/train", ignore=shutil.ignore_patterns("*.json"))
        yield datumaro("yolo", "yolo", "from-yolo", "coco_instances")


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    root = tmp_path_factory.mktemp("trips")
    made, trips = {}, []
    for seed, (name, (task, form, written)) in enumerate(SETS.items()):
        folder = root / str(seed)
        labels, expected = made_up_labels(folder / "set", task, form, Plan(seed, 9, 1, False))
        if written == "prelabels":
            labels, expected = as_prelabels(labels, expected)
        else:
            labels = with_suggestions(labels)
        trips += trips_of(name, folder, labels)
        made[name] = SimpleNamespace(folder=folder, expected=expected)
    (root / "trips.json").write_text(json.dumps(trips, default=str))
    subprocess.run([PYTHON, "-I", ROOT / "tests/support/labelling_tools.py", root / "trips.json"], check=True)
    return made


def came_back(made, trip, file=""):
    """What raydet reads in a trip's export, which no longer counts as model-labelled."""
    error = made.folder / f"{trip}.error"
    assert not error.exists(), error.read_text()
    (path,) = (made.folder / trip).glob(file) if file else [made.folder / trip]
    found = read({"path": str(path), "images": str(made.folder / "set")})
    assert not found.model_labelled
    assert [problem for problem in found.problems if problem.severity == "error"] == []
    return objects_in(found.records)


@pytest.mark.parametrize("name", WITHOUT_KEYPOINTS)
def test_coco_comes_back_from_a_task_that_keeps_only_declared_attributes(sets, name):
    # A crowd's polygon stays a polygon, and a painted mask stays painted.
    assert_same(came_back(sets[name], "cvat", "annotations/*.json"), sets[name].expected)


@pytest.mark.parametrize("name", SETS)
def test_coco_comes_back_from_datumaro(sets, name):
    # With the flag that it has read, it traces a painted mask through its pixels' centres.
    assert_same(came_back(sets[name], "datumaro", "annotations/*.json"), sets[name].expected, least_iou=0.85)


def test_coco_comes_back_as_cvats_own_xml(sets):
    assert_same(came_back(sets["polygons"], "cvat-xml", "*.xml"), sets["polygons"].expected)


@pytest.mark.parametrize("form", ["voc", "yolo"])
def test_voc_and_yolo_come_back_from_datumaro(sets, form):
    assert_same(came_back(sets["found boxes"], f"from-{form}", "annotations/*.json"), sets["found boxes"].expected)


@pytest.mark.parametrize("name", SETS)
def test_tasks_are_valid_for_their_interface_and_come_back_from_label_studio(sets, name):
    assert_same(came_back(sets[name], "studio", "export.json"), sets[name].expected)


def test_label_studios_brush_sees_the_painted_pixels(sets):
    made = sets["found masks"]
    painted = json.loads((made.folder / "studio/painted.txt").read_text())
    areas = {int(own.mask.sum()) for objects in made.expected.values() for own in objects if own.mask is not None}
    assert set(painted) == areas


@pytest.mark.parametrize(
    ("name", "export"), [("polygons", "COCO"), ("found boxes", "COCO"), ("found boxes", "YOLO"), ("found boxes", "VOC")]
)
def test_tasks_come_back_from_label_studios_other_exports(sets, name, export):
    if export == "YOLO":  # as its "YOLO with Images" has them
        folder = sets[name].folder
        shutil.copytree(folder / "yolo/images/train", folder / "studio/YOLO/images", dirs_exist_ok=True)
    found = came_back(sets[name], "studio", export)
    # Some have no file for an image without objects.
    expected = {file: objects for file, objects in sets[name].expected.items() if objects or file in found}
    assert_same(found, expected)


def test_label_studios_own_importer_takes_a_coco_file_of_polygons(sets):
    assert_same(came_back(sets["polygons"], "imported.json"), sets["polygons"].expected)
