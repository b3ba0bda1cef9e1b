"""A model's limit on the detections of one image."""

from detectron2.modeling.proposal_generator import RPN
from torch import nn

from raydet.tasks.base import COCO_LIMIT


def allow_detections(model: nn.Module, most: int, classes: int) -> None:
    """Sets the model's limit. For more than detectron2's 100, the candidates that it chooses from grow too."""
    for module in model.modules():
        settings = vars(module)
        for name in {"max_detections_per_image", "test_topk_per_image"} & settings.keys():
            # A model such as Mask2Former picks among its queries' classes, and fails if asked for more than there are.
            settings[name] = min(most, settings.get("num_queries", most) * max(classes, 1))
        if most <= COCO_LIMIT:
            continue
        if "test_topk_candidates" in settings:
            settings["test_topk_candidates"] = max(settings["test_topk_candidates"], 4 * most)
        if isinstance(module, RPN):
            for by_training in (module.pre_nms_topk, module.post_nms_topk):
                by_training[False] = max(by_training[False], 2 * most)
