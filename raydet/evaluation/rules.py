"""What a run's detections are scored by."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydet.data.metadata import DataMetadata, detections_needed
from raydet.data.validation import ValSet
from raydet.evaluation.scoring import Scorer, frequency_groups
from raydet.job import schema
from raydet.tasks import BoxTask, object_tasks


@dataclass(frozen=True)
class ScoringRules:
    """Plain values, from which any process can make the same scorers."""

    tasks: tuple[str, ...]
    settings: schema.Evaluation
    data_metadata: DataMetadata  # of the training data, which decides the classes that are rare
    oks_sigmas: Sequence[float]

    @property
    def main_task(self) -> str:
        """The task whose AP gets an interval: that of the best metric, or else the model's own."""
        tasks = [task.name for task in object_tasks(self.tasks)] or [BoxTask.name]
        named = str(self.settings.best.metric).split("/")
        return next((task for task in tasks if task in named), tasks[-1])

    def scorer(self, val: ValSet) -> Scorer:
        """For one set, with the job's limit on detections and its bounds for rare classes."""
        groups = frequency_groups(np.array(self.data_metadata.images_per_class), self.settings.frequency_bounds)
        # LVIS limits an image's detections over all classes, so more of them would move even an uncrowded set's scores.
        most_objects = val.records.objects_per_image().max() if val.lvis else self.data_metadata.most_objects
        needed = detections_needed(most_objects)
        return Scorer(val, self.tasks, groups, list(self.oks_sigmas), self.settings.max_detections, needed)
