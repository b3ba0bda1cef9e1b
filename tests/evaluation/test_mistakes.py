"""The kinds of mistake and what they cost, on cases that are worked by hand."""

import pytest

from raydet.evaluation.costs import costs
from raydet.evaluation.thresholds import scores_at
from raydet.reporting.analysis import analyse
from tests.support.scored import scored, val_of

CAT, DOG = 0, 1


def at(place, side=40):
    return [60 * place, 0, side, side]


def test_each_kind_is_told_from_the_others():
    val = val_of([[(CAT, at(0)), (CAT, at(1)), (CAT, at(2)), (DOG, at(3)), (CAT, at(4)), (CAT, at(5), True)]])
    rows = [
        [0, *at(0), 0.9, CAT],  # right
        [0, *at(0, 38), 0.8, CAT],  # a duplicate
        [0, *at(0), 0.7, DOG],  # a second box of another class, which is no background
        [0, *at(1, 20), 0.9, CAT],  # loose, at an IoU of a quarter
        [0, *at(2), 0.9, DOG],  # the wrong class
        [0, 0, 300, 40, 40, 0.9, DOG],  # a false alarm
        [0, *at(4), 0.3, CAT],  # under the threshold, so the cat is missed, like the dog
        [0, *at(5), 0.9, CAT],  # on a crowd
    ]
    found = analyse(scored(val, rows), {"cat": 0.5, "dog": 0.5})
    assert found["mistakes"] == {"wrong_class": 2, "loose_box": 1, "duplicate": 1, "false_alarm": 1, "miss": 2}
    assert found["confusion"] == [[1, 2, 1], [0, 0, 1], [0, 1, 0]]
    loose = next(example for example in found["examples"] if example["kind"] == "loose_box")
    assert (loose["label"], loose["model"], loose["class"]) == (at(1), at(1, 20), "cat")


def test_the_best_threshold_and_the_scores_at_given_ones():
    val = val_of([[(CAT, at(0))], [(CAT, at(0)), (CAT, at(2))]], ["cat"])
    case = scored(val, [[0, *at(0), 0.9, CAT], [0, *at(5), 0.2, CAT], [1, *at(0), 0.5, CAT], [1, *at(5), 0.7, CAT]])
    found = analyse(case)
    assert 0.2 < found["threshold"] <= 0.5
    assert (found["f1"], found["confusion"]) == (pytest.approx(2 * 2 / (2 * 2 + 1 + 1)), [[2, 1], [1, 0]])
    assert scores_at([case], {"cat": 0.6}) == pytest.approx(
        {"bbox/precision": 50, "bbox/recall": 100 / 3, "bbox/F1": 40}
    )


def test_each_cost_is_what_ap_would_gain_without_its_cause():
    # The cat has a false alarm above it, so its AP is 50. Of two dogs the small one is missed: 51 of 101 recalls.
    val = val_of([[(CAT, at(0)), (DOG, at(1))], [(DOG, at(0, 10))]], sources=["lab", "web"])
    rows = [[0, *at(0), 0.8, CAT], [0, *at(5), 0.9, CAT], [0, *at(1), 0.9, DOG]]
    dog = 100 * 51 / 101
    found = {(cost.cause, cost.source): cost.ap for cost in costs([scored(val, rows, ["r", "f"])])}
    assert found == pytest.approx(
        {
            ("false_alarm", None): 50 / 2,
            ("miss", None): (100 - dog) / 2,
            ("small_objects", None): (100 - dog) / 2,
            ("source", "web"): (100 - dog) / 2,
            ("rare_classes", None): (dog - 50) / 2,
        }
    )


def test_a_box_that_is_a_little_loose_costs_at_the_higher_ious():
    # An IoU of 0.72 passes five of the ten thresholds.
    (cost,) = costs([scored(val_of([[(CAT, [0, 0, 100, 100])]]), [[0, 0, 0, 100, 72, 0.9, CAT]])])
    assert (cost.cause, cost.ap) == ("loose_box", pytest.approx(50))
