"""AP from the matches alone, and how well its intervals hold."""

import contextlib
import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from raydet.data.splits.leakage import Leakage
from raydet.evaluation.evaluator import Evaluation
from raydet.evaluation.intervals import RESAMPLES, Resampled, ap_interval
from raydet.evaluation.kept import KeptEvaluation
from raydet.evaluation.marks import marks_by_set
from raydet.evaluation.paired import Paired, has_same_truth
from raydet.evaluation.selection import held_out_gain
from raydet.evaluation.truth import coco_annotations
from tests.support.scored import of_images, random_scene, scored, val_of


def cocos_ap(val, rows, times):
    """By pycocotools, on a set in which each image is there so many times."""
    copies = [image for image, count in enumerate(times) for _ in range(count)]
    annotations = coco_annotations(val.records, shapes=False)
    listed = [
        item | {"image_id": new} for new, old in enumerate(copies) for item in annotations if item["image_id"] == old
    ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": new} for new in range(len(copies))],
        "categories": [{"id": label} for label in range(len(val.records.classes))],
        "annotations": [item | {"id": number} for number, item in enumerate(listed, 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        found = truth.loadRes(
            np.array([[new, *row[1:]] for new, old in enumerate(copies) for row in rows if row[0] == old])
        )
        evaluation = COCOeval(truth, found, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
    ap = 100 * evaluation.eval["precision"][:, :, :, 0, -1].mean((0, 1))
    return np.where(ap < 0, np.nan, ap)


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_weighted_ap_is_cocos_on_the_repeated_images(seed):
    random = np.random.default_rng(seed)
    val, rows = random_scene(random, 12, [0.6, 0.3, 0.1], [0.9, 0.7, 0.5])
    val.records.objects.crowd[::7] = True
    times = random.integers(0, 3, 12) + (np.arange(12) == rows[0, 0])
    ours = scored(val, rows).matches.class_ap(times[None])[0]
    assert ours == pytest.approx(cocos_ap(val, rows, times), abs=1e-4, nan_ok=True)


@pytest.mark.parametrize(("annotations", "weights"), [(1, 1), (40, 150)])
def test_ap_is_cocos_when_images_and_weightings_are_taken_a_few_at_a_time(annotations, weights, monkeypatch):
    monkeypatch.setattr("raydet.evaluation.matches._ANNOTATIONS_AT_ONCE", annotations)
    monkeypatch.setattr("raydet.evaluation.matches._WEIGHTS_AT_ONCE", weights)
    random = np.random.default_rng(0)
    val, rows = random_scene(random, 12, [0.6, 0.3, 0.1], [0.9, 0.7, 0.5])
    val.records.objects.crowd[::4] = True
    rows = random.permutation(rows[rows[:, 0] % 5 > 0])  # some images have no detection
    times = random.integers(0, 3, (5, 12))
    expected = np.array([cocos_ap(val, rows, counts) for counts in times])
    assert scored(val, rows).matches.class_ap(times) == pytest.approx(expected, abs=1e-4, nan_ok=True)


def test_matches_that_are_read_in_pieces_name_the_right_rows(monkeypatch):
    monkeypatch.setattr("raydet.evaluation.matches._ANNOTATIONS_AT_ONCE", 1)
    left, right = [0, 0, 10, 10], [50, 0, 10, 10]
    val = val_of([[(1, left), (0, right)], [], [(0, left, True)], [(0, left)], []])
    rows = [[3, *left, 0.6, 0], [0, *left, 0.9, 1], [2, *left, 0.8, 0], [1, *left, 0.7, 0], [0, *right, 0.5, 0]]
    matches = scored(val, rows).matches
    assert (matches.row.tolist(), matches.found_object.tolist()) == ([2, 3, 0, 4, 1], [-1, -1, 3, 1, 0])
    assert matches.is_ignored[0].tolist() == [True, False, False, False, False]
    assert (matches.object_row.tolist(), matches.object_image.tolist()) == ([0, 1, 3], [0, 0, 3])


def test_a_resample_draws_the_chosen_images_with_replacement():
    val, rows = random_scene(np.random.default_rng(0), 12, [0.6, 0.4], [0.9, 0.7])
    resamples = Resampled.of(scored(val, rows).matches, np.arange(12) < 8, seed=3).resamples
    times = np.random.default_rng(3).multinomial(8, np.full(8, 1 / 8), RESAMPLES)
    for number in (0, 1, -1):
        assert resamples[number] == pytest.approx(cocos_ap(val, rows, times[number]), abs=1e-4, nan_ok=True)


def test_a_sources_scores_are_those_of_its_images_alone():
    val, rows = random_scene(np.random.default_rng(0), 20, [0.5, 0.5], [0.9, 0.6])
    objects = val.records.objects
    images = [[(objects.label[row], objects.box[row]) for row in val.records.rows(image)] for image in range(20)]
    both = scored(val_of(images, sources=["a"] * 8 + ["b"] * 12), rows).scores_by_source()
    first = scored(val_of(images[:8]), rows[rows[:, 0] < 8])
    alone = first.scorer.score(first.detections)
    assert (both["bbox/APsource-a"], both["bbox/ARsource-a"]) == pytest.approx((alone["bbox/AP"], alone["bbox/AR100"]))
    assert 0 < both["bbox/APsource-b"] != both["bbox/APsource-a"]


@pytest.mark.parametrize(("classes", "steepness", "images"), [(4, 0, 60), (16, 1.7, 120)], ids=["even", "long-tailed"])
def test_the_interval_covers_the_ap_of_a_large_set(classes, steepness, images):
    random, shares = np.random.default_rng(0), np.arange(1, classes + 1.0) ** -steepness
    val, rows = random_scene(random, 8000, shares / shares.sum(), np.linspace(0.95, 0.6, classes))
    matches = scored(val, rows).matches
    true_ap, covered = matches.class_ap(np.ones((1, matches.images)))[0], []
    for _ in range(250):
        drawn = of_images(matches, np.sort(random.choice(matches.images, images, replace=False)))
        interval = ap_interval([drawn])
        covered.append(interval.low <= true_ap[np.unique(drawn.object_label)].mean() <= interval.high)
    print(f"coverage {np.mean(covered):.1%}")
    assert 0.92 <= np.mean(covered) <= 0.98


def kept(val, rows, groups=None):
    return KeptEvaluation.of(Evaluation({}, (scored(val, rows, groups),)), 1)


def test_a_paired_difference_shows_a_change_that_two_intervals_would_hide():
    val, rows = random_scene(np.random.default_rng(1), 150, [0.5, 0.5], [0.9, 0.9])
    worse = rows[(rows[:, 6] == 0) | (np.arange(len(rows)) % 12 > 0)]  # it loses a twelfth of class 1
    first, second = kept(val, rows, ["f", "r"]), kept(val, worse, ["f", "r"])
    first.write(".")
    found = Paired(KeptEvaluation.read("."), second).differences()
    one, other = (ap_interval([item.sets[0].matches]) for item in (first, second))
    assert one.low < other.high
    assert found["all"].value == pytest.approx(other.value - one.value)
    assert found["all"].high < 0 and found["rare classes"].high < 0
    assert (found["frequent classes"].low, found["frequent classes"].high) == (0, 0)


def test_runs_compare_by_class_name_and_not_on_other_labels():
    box = [0, 0, 10, 10]
    ours = kept(val_of([[(0, box)], [(1, box)]]), [[0, *box, 0.9, 0]])
    turned = kept(val_of([[(1, box)], [(0, box)]], ("dog", "cat")), [[0, *box, 0.9, 1], [1, *box, 0.9, 0]])
    assert has_same_truth(ours, turned)
    assert Paired(ours, turned).differences()["all"].value == pytest.approx(50)
    assert not has_same_truth(ours, kept(val_of([[(0, box)], [(0, box)]]), [[0, *box, 0.9, 0]]))


def test_choosing_among_equal_checkpoints_gains_nothing_and_a_real_peak_is_kept():
    random = np.random.default_rng(0)
    noise = random.normal(0, 1, (400, 20, 2))
    assert (noise.mean(2).max(1) - noise.mean(2)[:, -1]).mean() > 1  # what the best score claims
    assert np.mean([held_out_gain(halves) for halves in noise]) == pytest.approx(0, abs=0.15)
    assert held_out_gain([[10, 12], [20, 23], [15, 16]]) == pytest.approx((23 - 16 + 20 - 15) / 2)


@pytest.mark.parametrize("least_area", [0, 900])
def test_detections_of_a_class_that_the_image_lacks_count_as_in_hotcocos_own_scores(least_area):
    random = np.random.default_rng(0)
    val, rows = random_scene(random, 12, [0.6, 0.3, 0.1], [0.9, 0.7, 0.5])
    image = random.integers(0, 2, 900)  # about 150 for each image and class, which is over the limit
    boxes, labels = random.uniform(20, 40, (900, 4)), random.integers(0, 3, 900)
    rows = np.vstack([rows, np.column_stack([image, boxes, random.beta(1, 3, 900).round(2), labels])])
    found = scored(val, rows)
    assert {(0, 2), (1, 2)} - set(zip(val.records.objects.image, val.records.objects.label, strict=True))
    expected = found.scorer.match(found.detections, "bbox", least_area).eval["precision"][:, :, :, 0, -1].mean((0, 1))
    ours = found.scorer.matches(found.detections, "bbox", least_area).class_ap(np.ones((1, 12)))[0]
    assert ours == pytest.approx(100 * expected, abs=1e-4) and ours.min() > 0


@pytest.mark.parametrize(("photos", "versions"), [(40, 3), (8, 10)])
def test_the_interval_holds_where_each_photo_is_there_several_times(photos, versions):
    random = np.random.default_rng(0)
    matches = scored(*random_scene(random, 4000, np.full(4, 1 / 4), np.linspace(0.95, 0.6, 4))).matches
    true_ap, by_group, by_image = matches.class_ap(np.ones((1, matches.images)))[0], [], []
    for _ in range(100):
        drawn = of_images(matches, np.sort(random.choice(matches.images, photos, replace=False)))
        truth = true_ap[np.unique(drawn.object_label)].mean()
        grouped = repeated(drawn, versions)
        for covered, own in ((by_group, grouped), (by_image, replace(grouped, image_group=np.zeros(0)))):
            interval = ap_interval([own])
            covered.append(interval.low <= truth <= interval.high)
    print(f"{photos} photos: {np.mean(by_group):.0%} hold by groups, and {np.mean(by_image):.0%} by images")
    assert np.mean(by_group) >= 0.9 > np.mean(by_image)


def repeated(matches, times):
    """With each image there so many times, as one group."""

    def copies(images):
        return (images[:, None] * times + np.arange(times)).ravel()

    same = ("row", "label", "is_hit", "is_ignored", "found_object", "object_row", "object_label")
    return replace(
        matches,
        images=matches.images * times,
        image=copies(matches.image),
        object_image=copies(matches.object_image),
        image_group=np.arange(matches.images).repeat(times),
        **{name: getattr(matches, name).repeat(times, -1) for name in same},
    )


def test_ap_without_the_shared_images_is_cocos_on_the_others():
    val, rows = random_scene(np.random.default_rng(0), 12, [0.6, 0.4], [0.9, 0.7])
    is_shared, none = np.arange(12) < 5, np.zeros(12, bool)
    val = replace(val, leakage=Leakage(np.arange(12), none, none, is_shared))
    expected = {"from_shared_groups": 100 * 5 / 12, "bbox/AP_unshared": cocos_ap(val, rows, 1 - is_shared).mean()}
    assert marks_by_set([val], [scored(val, rows)]) == {"val": pytest.approx(expected)}


@pytest.mark.parametrize(("classes", "images_of_each"), [(1, 1), (2, 1), (3, 2), (6, 1)])
def test_equal_models_are_seldom_told_apart_on_rare_classes(classes, images_of_each):
    """Both models find each object with a chance of one half."""
    random, box, told_apart = np.random.default_rng(0), [0, 0, 40, 40], []
    labels = [*np.arange(classes).repeat(images_of_each).tolist(), *[classes] * 20]
    val = val_of([[(label, box)] for label in labels], [f"class {label}" for label in range(classes + 1)])
    for _ in range(60):
        found = [
            [[image, *box, 0.9, label] for image, label in enumerate(labels) if random.random() < 0.5] for _ in "ab"
        ]
        first, second = (kept(val, rows, ["r"] * classes + ["f"]) for rows in found)
        rare = Paired(first, second).differences()["rare classes"]
        told_apart.append(rare.low > 0 or rare.high < 0)
    assert np.mean(told_apart) <= 0.05
