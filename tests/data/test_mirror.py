"""A flip swaps left and right in the labels, or there is no flip."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from raydet import InputError
from raydet.data.images.label_maps import read_label_map
from raydet.data.loader import Augmenting, Request, load_batches
from raydet.data.transforms import mirror_names
from raydet.data.transforms.augment import Augmenter, Context
from raydet.job.schema import Augmentation
from raydet.run.resolve import Resolver
from tests.support.drawn import write_set

KEYPOINTS = {"model.config": "raydet/faster_rcnn_r18", "model.overrides.MODEL.KEYPOINT_ON": True}
VERTICAL = {"target": "RandomFlip", "horizontal": False, "vertical": True}
STOCK_MAPPER = {"data.mapper": "detectron2.data:DatasetMapper"}


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        (["nose", "left_eye", "right_eye"], [("left_eye", "right_eye")]),
        (["head", "wing_l", "wing_r"], [("wing_l", "wing_r")]),
        (["lhip", "rhip", "neck", "lear", "rear"], [("lhip", "rhip"), ("lear", "rear")]),
        (["L_Eye", "R_Eye", "LShoulder", "RShoulder"], [("L_Eye", "R_Eye"), ("LShoulder", "RShoulder")]),
        (["forelegL1", "forelegR1", "tail"], [("forelegL1", "forelegR1")]),
        (["tl", "tr", "br", "bl"], [("tl", "tr"), ("bl", "br")]),
        (["topleft", "topright"], [("topleft", "topright")]),
        (["centre"], []),
        (["0", "1", "2"], None),
        (["head", "tail"], None),
        (["left_eye", "right_eye", "left_paw"], None),
        (["left_eye", "right_eye", "wing1", "wing2"], None),
    ],
)
def test_keypoints_are_paired_by_their_usual_spellings_or_not_at_all(names, pairs):
    found = mirror_names.left_and_right_keypoints(names)
    assert (None if found.doubtful else list(found.pairs)) == pairs


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        (["stop", "Turn Left", "Turn Right"], [("Turn Left", "Turn Right")]),
        (["leftarrow", "rightarrow", "shoe_l", "shoe_r"], [("leftarrow", "rightarrow"), ("shoe_l", "shoe_r")]),
        (["car", "copyright", "size_l", "lamp", "ramp"], []),
        (["stop", "turn_left"], None),
        (list("abcd"), None),
    ],
)
def test_classes_are_paired_only_by_words_for_sides(names, pairs):
    found = mirror_names.left_and_right_classes(names)
    assert (None if found.doubtful else list(found.pairs)) == pairs


def marked_picture():
    """Its top left corner is white, which shows how a sample was flipped."""
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[:8, :8] = 255
    return Image.fromarray(pixels)


def drawn(job):
    """Thirty training samples, each with whether it is mirrored and whether it is upside down, and the problems."""
    resolved = Resolver()(job)
    augmenter = resolved.builder.augmenter()
    request = Request([0] * 30, range(30), augmenting=[Augmenting(range(len(job.augment)))] * 30)
    (batch,) = load_batches(resolved.datasets.train, resolved.builder.mapper(True), [request], augmenter=augmenter)
    corners = [divmod(int(sample["image"][0, ::95, ::95].argmax()), 2) for sample in batch]
    said = " ".join(map(str, resolved.datasets.problems))
    return [(bool(x), bool(y), sample["instances"]) for (y, x), sample in zip(corners, batch, strict=True)], said


def with_keypoints(names, points):
    objects = [[("bolt", (8, 8, 48, 48), {"keypoints": [value for point in points for value in (*point, 2)]})]]
    return {
        "data.train": [write_set("a", {"0.png": marked_picture()}, objects=objects, keypoints=names)],
        "data.val": [],
    }


@pytest.mark.parametrize(
    ("names", "more", "flips"),
    [
        (["head", "wing_l", "wing_r"], {}, 2),
        (["head", "wing_l", "wing_r"], {"augment": [VERTICAL]}, 4),
        (["head", "wing_l", "wing_r"], {"model.overrides.INPUT.RANDOM_FLIP": "vertical"}, 2),
        (["head", "wing_l", "wing_r"], STOCK_MAPPER, 2),
        (["head", "wing_l", "wing_r"], STOCK_MAPPER | {"model.overrides.INPUT.RANDOM_FLIP": "vertical"}, 1),
        (["a", "b", "c"], {"augment": [VERTICAL]}, 1),
        (["a", "b", "c"], STOCK_MAPPER, 1),
        (["a", "b", "c"], {"data.mirror": [["b", "c"]], "augment": [VERTICAL]}, 4),
    ],
)
def test_an_animals_left_stays_on_its_left(tiny, names, more, flips):
    samples, said = drawn(tiny(KEYPOINTS | with_keypoints(names, [(32, 10), (12, 40), (52, 40)]) | more))
    for *_, objects in samples:
        head, left, right = objects.gt_keypoints.tensor[0, :, :2]
        assert torch.det(torch.stack([left - head, right - head])) < 0
    assert len({(mirrored, upside_down) for mirrored, upside_down, _ in samples}) == flips
    assert ("There is no" in said) == (flips == 1)


def test_corners_keep_their_places_under_both_flips(tiny):
    data = with_keypoints(["tl", "tr", "br", "bl"], [(10, 10), (50, 10), (50, 50), (10, 50)])
    samples, _ = drawn(tiny(KEYPOINTS | data | {"augment": [VERTICAL]}))
    assert len({sample[:2] for sample in samples}) == 4
    for *_, objects in samples:
        assert (objects.gt_keypoints.tensor[0, :, :2] > 48).int().tolist() == [[0, 0], [1, 0], [1, 1], [0, 1]]


@pytest.mark.parametrize(("line", "flips"), [("", 1), ("flip_idx: [0, 1]", 1), ("flip_idx: [1, 0]", 2)])
def test_a_yolo_pose_is_flipped_only_if_flip_idx_swaps_something(tiny, line, flips):
    Path("pose/images").mkdir(parents=True)
    marked_picture().save("pose/images/0.png")
    Path("pose/images/0.txt").write_text("0 0.5 0.5 0.8 0.8 0.2 0.3 2 0.8 0.3 2\n")
    Path("pose/data.yaml").write_text(f"train: images\nnames: [animal]\nkpt_shape: [2, 3]\n{line}")
    samples, said = drawn(tiny(KEYPOINTS | {"data.train": [{"path": "pose/data.yaml"}], "data.val": []}))
    assert (len({sample[:2] for sample in samples}), "data.mirror" in said) == (flips, flips == 1)
    assert all(objects.gt_keypoints.tensor[0, :, 0].diff() > 0 for *_, objects in samples)


def with_classes(*classes):
    objects = [[(name, (8 + number, 8, 30, 30)) for number, name in enumerate(classes)]]
    return {"data.train": [write_set("a", {"0.png": marked_picture()}, classes, objects)], "data.val": []}


@pytest.mark.parametrize(
    ("classes", "more", "labels"),
    [
        (["arrow_left", "arrow_right"], {}, {(0, 0): [0, 1], (1, 0): [1, 0]}),
        (["arrow_left", "arrow_right"], {"augment": [VERTICAL]}, {(0, 0): [0, 1], (1, 0): [1, 0]}),
        (["arrow_left", "arrow_right"], {"data.mirror": []}, {(0, 0): [0, 1], (1, 0): [0, 1]}),
        (["arrow_left", "arrow_right"], STOCK_MAPPER, {(0, 0): [0, 1]}),
        (["arrow_left", "stop"], {}, {(0, 0): [0, 1]}),
        (["b", "d"], {"data.mirror": [["b", "d"]]}, {(0, 0): [0, 1], (1, 0): [1, 0]}),
        (["up", "down"], {"augment": [VERTICAL]}, {(0, 0): [0, 1], (1, 0): [0, 1], (0, 1): [1, 0], (1, 1): [1, 0]}),
    ],
)
def test_a_mirrored_arrow_gets_the_other_class(tiny, classes, more, labels):
    samples, _ = drawn(tiny(with_classes(*classes) | more))
    found = {(mirrored, upside_down, *objects.gt_classes.tolist()) for mirrored, upside_down, objects in samples}
    assert found == {(*flips, *expected) for flips, expected in labels.items()}


def test_a_pair_that_names_nothing_is_refused(tiny):
    with pytest.raises(InputError, match=r"data\.mirror.*Did you mean 'arrow_right'"):
        Resolver()(tiny(with_classes("arrow_left", "arrow_right") | {"data.mirror": [["arrow_left", "arow_right"]]}))


@pytest.mark.parametrize("entry", ["scale_jitter", "mosaic", {"target": "RandomRotation", "angle": [20, 20]}])
def test_semantic_labels_above_255_are_kept(entry):
    Image.fromarray(np.full((32, 32), 300, np.uint16)).save("labels.png")
    labels = torch.from_numpy(read_label_map("labels.png").astype(np.int64))
    sample = {"image": torch.zeros(3, 32, 32, dtype=torch.uint8), "sem_seg": labels}
    augmenter = Augmenter([Augmentation.model_validate(entry)], 1, Context(ignore_label=65535))
    assert (
        {300} <= set(augmenter.apply(sample, [0], iter([sample] * 3))["sem_seg"].unique().tolist()) <= {0, 300, 65535}
    )


def test_each_class_swaps_its_own_keypoints(tiny):
    """The carp comes from another set, and has fewer keypoints."""
    skeletons = {"duck": ["beak", "left_wing", "right_wing"], "carp": ["left_fin", "right_fin"]}
    points = {"duck": [22, 8, 2, 9, 40, 2, 35, 40, 2], "carp": [9, 8, 2, 35, 8, 2]}
    sets = [
        write_set(
            name,
            {"0.png": marked_picture()},
            (name,),
            [[(name, (5, 5, 34, 44), {"keypoints": points[name]})]],
            keypoints=names,
        )
        for name, names in skeletons.items()
    ]
    job = tiny(KEYPOINTS | {"data": {"train": sets}})
    resolved = Resolver()(job)
    request = Request([0, 1] * 10, range(20))
    (batch,) = load_batches(resolved.datasets.train, resolved.builder.mapper(True), [request])
    assert {bool(sample["image"][0, 0, 0]) for sample in batch} == {True, False}
    for duck, carp in zip(batch[::2], batch[1::2], strict=True):
        (beak, left_wing, right_wing), (left_fin, right_fin, none) = (
            own["instances"].gt_keypoints.tensor[0] for own in (duck, carp)
        )
        assert beak[1] < left_wing[1] and left_wing[0] < right_wing[0]
        assert left_fin[0] < right_fin[0] and none[2] == 0
    problems = Resolver()(
        tiny(KEYPOINTS | {"data": {"train": sets, "mapper": STOCK_MAPPER["data.mapper"]}})
    ).datasets.problems
    assert "no_flip" in {problem.kind for problem in problems}
