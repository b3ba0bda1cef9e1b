"""Upright boxes. Every object has one, so the code that reads, moves and draws boxes is not a task's."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from raydet.tasks.base import ObjectTask
from raydet.tasks.masks import MaskTask
from raydet.tasks.rotated_boxes import has_detectron2_form

if TYPE_CHECKING:
    from detectron2.structures import Instances

    from raydet.evaluation.scoring import Scorer


class BoxTask(ObjectTask):
    name = "bbox"
    field = "pred_boxes"
    share_in_region = 0.5  # COCO's lowest IoU

    def is_in_model(self, parts: Collection[str]) -> bool:
        return "SemanticSegmentor" not in parts

    def is_in(self, instances: Instances) -> bool:
        """Mask2Former fills in boxes of zeros, and detectron2's rotated models put rotated ones there."""
        if not instances.has(self.field) or has_detectron2_form(instances, self.field):
            return False
        return not instances.has(MaskTask.field) or bool(instances.pred_boxes.tensor.any())

    def misleads_other_evaluators(self, scorer: Scorer) -> bool:
        """They would score boxes that the model does not give."""
        return scorer.tasks == [MaskTask()]
