"""Which of an Omni3D annotation's 2D boxes is used, and which objects are regions to ignore."""

from dataclasses import dataclass
from typing import Any, Self

Box = tuple[float, float, float, float]
_MAX_HEIGHT = 1.5  # of the image's
_MAX_DEPTH_ERROR = 0.5


@dataclass(frozen=True)
class Omni3dFilter:
    """The filter settings of Omni3D's own loader. The defaults are for a config that has none, as a 2D detector's."""

    ignore_names: tuple[str, ...] = ("dontcare", "ignore", "void")
    max_truncation: float = 0.99
    min_visibility: float = 0.01
    min_height: float = 0  # as a share of the image's
    max_depth: float = 1e8
    boxes: tuple[str, ...] = ("bbox2D_tight", "bbox2D_trunc", "bbox2D_proj")  # the first that an object has is used

    @classmethod
    def of_config(cls, datasets: Any) -> Self | None:
        """From `cfg.DATASETS`, if it has Omni3D's keys."""
        if "IGNORE_NAMES" not in datasets or "TRUNC_2D_BOXES" not in datasets:
            return None
        wanted = (datasets.MODAL_2D_BOXES, datasets.TRUNC_2D_BOXES, True)
        return cls(
            tuple(datasets.IGNORE_NAMES),
            datasets.TRUNCATION_THRES,
            datasets.VISIBILITY_THRES,
            datasets.MIN_HEIGHT_THRES,
            datasets.MAX_DEPTH,
            tuple(name for name, is_wanted in zip(cls.boxes, wanted, strict=True) if is_wanted),
        )

    def box(self, annotation: dict[str, Any]) -> Box:
        """As x, y, width, height, and all zero if it has none. Omni3D writes -1 for "none"."""
        for name in self.boxes:
            corners = annotation.get(name)
            if isinstance(corners, list) and corners != [-1] * 4:
                left, top, right, bottom = map(float, corners)
                return left, top, right - left, bottom - top
        return 0, 0, 0, 0

    def ignores(self, annotation: dict[str, Any], class_name: str, image_height: int) -> bool:
        """A measure of -1, or one that is absent, is unknown and counts for nothing."""
        height, sides, centre = self.box(annotation)[3], annotation.get("dimensions"), annotation.get("center_cam")
        return bool(
            class_name.lower() in self.ignore_names
            or annotation.get("behind_camera") is True
            or not annotation.get("valid3D", True)
            or (isinstance(sides, list) and min(sides) <= 0)
            or (isinstance(centre, list) and centre[2] > self.max_depth)
            or 0 in (annotation.get("lidar_pts"), annotation.get("segmentation_pts"))
            or annotation.get("depth_error", -1) > _MAX_DEPTH_ERROR
            or annotation.get("truncation", -1) >= self.max_truncation
            or 0 <= annotation.get("visibility", -1) <= self.min_visibility
            or (image_height and not self.min_height * image_height < height < _MAX_HEIGHT * image_height)
        )
