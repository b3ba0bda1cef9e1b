"""How many of an image's detections are scored."""

from raydet.config.base import COCO_LIMIT

KEYPOINT_LIMIT, _LVIS_LIMIT = 20, 300


def detection_limit(task: str, is_lvis: bool, needed: int) -> int:
    """The protocol's own limit, or what the data needs if that is more."""
    if is_lvis:
        return max(_LVIS_LIMIT, needed)
    return max(KEYPOINT_LIMIT if task == "keypoints" else COCO_LIMIT, needed)
