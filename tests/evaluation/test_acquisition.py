"""The order in which `raydet label` offers images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydet.evaluation.acquisition import priority, ranking


def test_a_priority_is_each_classes_greatest_uncertainty_over_the_root_of_its_images():
    scores = np.array([0.5, 0.9, 0.1, 0.75])
    labels = np.array([0, 0, 0, 2])
    assert priority(scores, labels, [99, 0, 3]) == pytest.approx(1 / 10 + 0.75 / 2)


def test_an_image_without_detections_has_no_priority():
    assert priority(np.zeros(0), np.zeros(0), [5, 5]) == 0


@given(st.lists(st.sampled_from([0, 0.1, 0.5, 2]), max_size=40), st.integers(0, 9))
def test_each_image_comes_once_and_four_in_five_by_priority(priorities, seed):
    priorities = np.array(priorities)
    order = list(ranking(priorities, seed))
    assert sorted(order) == list(range(len(priorities)))
    for place, image in enumerate(order):
        if place % 5 != 4:
            assert priorities[image] == priorities[order[place:]].max()


def test_the_random_share_reaches_images_in_which_the_model_sees_nothing():
    priorities = np.repeat([1.0, 0.0], [100, 900])
    first = np.array(list(ranking(priorities, 0))[:100])
    assert 15 <= (priorities[first] == 0).sum() <= 20


def test_equal_priorities_are_not_taken_in_the_order_of_their_files():
    assert max(list(ranking(np.zeros(1000), 0))[:4]) > 100
