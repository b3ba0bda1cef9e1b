"""Finds the images of a scored set that the weights of another run have seen."""

from dataclasses import dataclass

import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.records import Records
from raydet.data.sets import LabelledSet
from raydet.data.splits.relations import Relations
from raydet.data.splits.seen import SCORED, TRAINED, Seen
from raydet.job.schema import Data


@dataclass(frozen=True)
class SeenImages:
    """Each array has a value for each image of the set."""

    was_trained: np.ndarray  # it, or a near-duplicate of it, by the run or by one that it started from
    is_in_validation: np.ndarray  # likewise, in the run's own validation sets
    is_shared: np.ndarray  # others of its video, scene or group were trained on
    may_be_trained: np.ndarray  # it has the Roboflow name of a training image that is not at hand to compare


def seen_images(records: Records, seen: Seen, data: Data) -> SeenImages:
    """`data` is of the job that the set is from, which says how its images are grouped and compared."""
    item = LabelledSet.of_records(records)
    group_by = next(filter(None, (entry.group_by for entry in (*data.val, *data.train))), "auto")
    relations = Relations.of([item], [item], seen, data.near_duplicates == "auto", Problems(), [group_by])
    images = relations.of_set(records)
    is_trained = relations.used(TRAINED)
    is_scored = relations.used(SCORED)
    # The run has kept its own validation frames apart from its training frames, so for those only copies count.
    is_new = relations.marked([records]) & ~is_scored
    return SeenImages(
        was_trained=relations.duplicates_among(is_trained, is_new)[images] >= 0,
        is_in_validation=relations.duplicates_among(is_scored, is_new)[images] >= 0,
        is_shared=relations.related_to_training(is_trained)[images],
        may_be_trained=relations.is_namesake_of_the_gone[images],
    )
