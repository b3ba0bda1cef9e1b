"""Gives a project's evaluator rotated boxes in the form that it would get under detectron2."""

from typing import Any

from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, RotatedCOCOEvaluator
from detectron2.structures import Instances, RotatedBoxes

from raydet.tasks.rotated_boxes import RotatedBoxTask, has_detectron2_form
from raydet.utils import private, rotated


def scores_rotated_boxes(evaluator: DatasetEvaluator) -> bool:
    """Whether it is detectron2's own for them, or holds one. That reads five numbers for a box in its truth file."""
    return any(isinstance(part, RotatedCOCOEvaluator) for part in private.evaluators_in(evaluator))


def as_expected_by(evaluator: DatasetEvaluator, own: Any, completed: Any) -> Any:
    """One image's output, which the model gave as `own`, and which has upright boxes once it is `completed`."""
    found = completed.get("instances") if isinstance(completed, dict) else None
    if found is None or not found.has(RotatedBoxTask.field):
        return completed
    is_for_upright_boxes = any(isinstance(part, COCOEvaluator) for part in private.evaluators_in(evaluator))
    is_the_models_form = has_detectron2_form(own["instances"], "pred_boxes")
    if not scores_rotated_boxes(evaluator) and (is_for_upright_boxes or not is_the_models_form):
        return completed
    boxes = RotatedBoxes(rotated.to_detectron2(found.pred_obb))
    return completed | {"instances": Instances(found.image_size, **found.get_fields() | {"pred_boxes": boxes})}
