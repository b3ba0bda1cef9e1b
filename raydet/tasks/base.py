"""The three kinds of task. A subclass states its names, and overrides the methods whose default does not suit it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

if TYPE_CHECKING:
    import pyarrow
    from detectron2.config import CfgNode
    from detectron2.data.transforms import Transform
    from detectron2.modeling import ROIHeads
    from detectron2.structures import Instances
    from PIL.ImageDraw import ImageDraw
    from torch import Tensor

    from raydet.config.builder import Builder
    from raydet.data.checks.shapes import Shapes
    from raydet.data.records import Records
    from raydet.data.requirements import DataRequirements
    from raydet.data.transforms.mirror import Flip
    from raydet.evaluation.label_maps import SegmentNames
    from raydet.evaluation.scoring import Detections, Scorer
    from raydet.tasks.label_maps import LabelMaps, Tally

COCO_LIMIT = 100  # detections in an image
VOID = -1  # in a label map, a pixel of no class
Json = dict[str, Any]
Shape = Any  # one object's, as COCO's format has it: RLE, polygons or a list of numbers


@dataclass(frozen=True)
class Task:
    """It holds no state, so two of one class are equal, in any process."""

    name: ClassVar[str]  # as runs store it, and as its scores start: `segm/AP`
    main_score: ClassVar[str] = "AP"
    part: ClassVar[str]  # of a model that has it: a head's name in a LazyConfig, or an architecture's

    @property
    def metric(self) -> str:
        """The key of its main score."""
        return f"{self.name}/{self.main_score}"

    def is_in_model(self, parts: Collection[str]) -> bool:
        """Whether a model whose config names these `parts` has it."""
        return self.part in parts

    def fit_config(self, cfg: CfgNode, builder: Builder) -> None:
        """Writes what its head must know of the data into a yacs config."""

    def misleads_other_evaluators(self, scorer: Scorer) -> bool:
        """Whether only raydet can score it rightly, on this scorer's set and with its tasks."""
        return False


class LabelMapTask(Task):
    """Gives each pixel a class. Its name is also its key in a model's output, and its folder in `raydet predict`."""

    target: ClassVar[str] = ""  # its key in a mapper's output, where raydet's transforms move one
    suffixes: ClassVar[tuple[str, ...]]  # of an image's files

    def fit_config(self, cfg: CfgNode, builder: Builder) -> None:
        cfg.MODEL.SEM_SEG_HEAD.IGNORE_VALUE = builder.data_metadata.ignore_label

    def scores(self, tally: Tally, names: SegmentNames) -> dict[str, float]:
        """Percentages by their keys."""
        raise NotImplementedError

    def main_score_on(self, subsets: np.ndarray, tally: Tally) -> np.ndarray:
        """The main score on each subset of the images, given as (subset, image). One with nothing to score gets NaN."""
        raise NotImplementedError

    def files(self, maps: LabelMaps, names: SegmentNames, image: str) -> list[bytes | Json]:
        """The content for each of `suffixes`, or nothing if the `maps` of the file `image` lack this task's."""
        raise NotImplementedError


class ObjectTask(Task):
    """Is scored by COCO's AP, with its name as hotcoco's `iou_type`."""

    field: ClassVar[str]  # in the `Instances` that a model returns
    max_detections: ClassVar[int] = COCO_LIMIT  # that its protocol scores in an image
    covers_pixels: ClassVar[bool] = False  # whether it has `pixels`, and so is as large as the image
    # A detection can match an ignored region only if this share of its box lies within so many of the region's sides.
    share_in_region: ClassVar[float] = 0
    region_margin: ClassVar[int] = 0

    def is_in(self, instances: Instances) -> bool:
        """Whether a model's output has it."""
        return bool(instances.has(self.field))

    def lacking(self, records: Records) -> np.ndarray:
        """For each object, whether it has no label for this task, and so does not count for it."""
        return np.zeros(len(records.objects.label), bool)

    def results(self, detections: Detections) -> np.ndarray | list[Json]:
        """The detections as hotcoco loads them."""
        return detections.rows


class ShapeTask(ObjectTask):
    """Gives an object a shape beside its box. Some objects may still have only the box."""

    key: ClassVar[str]  # in an annotation, and in a prediction that is written
    noun: ClassVar[str]  # in messages
    target: ClassVar[str]  # in the `Instances` that a mapper returns
    output: ClassVar[str]  # of an exported model
    rcnn_switch: ClassVar[str] = ""  # the attribute of detectron2's ROI heads that turns its head on, if it has one
    mapper_switch: ClassVar[str] = ""  # the argument of detectron2's mapper that makes it read the shape
    is_required_by_projects: ClassVar[bool] = False  # whether their mappers and heads fail on an object without it
    lenient_model: ClassVar[str] = ""  # with that: a model that can train on such an object, to name in a message
    replaces_box: ClassVar[bool] = False  # whether it is a better box, by which objects are drawn and compared

    def problem_kind(self, cause: str) -> str:
        """Of a problem with its labels, such as `no_mask`."""
        return f"{cause}_{self.noun.replace(' ', '_')}"

    # Labels

    def is_absent_from(self, sets: Iterable[Records]) -> bool:
        """Whether they have objects, and not one of them has the shape."""
        rows = [(records, np.flatnonzero(records.objects.is_single())) for records in sets]
        shapes = (records.annotation(int(row)).get(self.key) for records, own in rows for row in own)
        return any(len(own) for _, own in rows) and all(shape is None for shape in shapes)

    def of_box(self, corners: Sequence[float]) -> Shape:
        """With `is_required_by_projects`: a shape that stands in for an object's, from left, top, right and bottom."""
        raise NotImplementedError

    def read(self, annotation: Json, records: Records, row: int) -> None:
        """Puts the stored `annotation` of the object at `row` into detectron2's form, in place."""

    def check(self, shape: Shape, size: list[int]) -> None:
        """Raises ValueError, TypeError or KeyError if it is malformed, in an image of this height and width."""

    def survey(
        self, shapes: Iterable[Shape | None], records: Records, needs: DataRequirements, found: Shapes
    ) -> np.ndarray:
        """For each object, whether its entry in `shapes` can be trained on. Whatever else it learns goes in `found`."""
        return np.fromiter((shape is not None for shape in shapes), bool)

    def as_stored(self, shape: Shape, is_from_catalog: bool) -> Shape:
        """A person's shape, from a file or from `DatasetCatalog`, as a COCO file holds it."""
        return shape

    # Transforms

    def targets(self, annotations: Sequence[Json], corners: Sequence[Sequence[float]]) -> dict[str, Tensor]:
        """With `replaces_box`: the fields of a mapper's `Instances`, given the annotations' boxes' `corners`."""
        raise NotImplementedError

    def move(self, objects: Instances, moves: Transform, old_size: tuple[int, int]) -> Tensor | None:
        """Moves the target of `objects`, in place. Their boxes and their `image_size` are already the new ones.

        With `replaces_box`, it returns the share of each object that is still in view.
        """
        raise NotImplementedError

    def scaled(
        self, name: str, field: object, scale: tuple[float, float], resize: Callable[[Tensor], Tensor]
    ) -> object:
        """Any field of `Instances`, scaled by x and y if it is of this task's kind. `resize` does so to bitmaps."""
        raise NotImplementedError

    def swap_sides(self, objects: Instances, flip: Flip) -> None:
        """Relabels the target of `objects` that have just been flipped, in place."""

    def hide(self, objects: Instances, covered: Tensor) -> None:
        """Takes from the target of `objects` what lies under the `covered` pixels, in place."""

    def joinable(self, parts: Sequence[Instances]) -> Sequence[Instances]:
        """Several samples' objects, in a form that `Instances.cat` can join."""
        return parts

    # Scores

    def truth(self, shape: Shape | None, records: Records, row: int) -> Json:
        """The fields that hotcoco needs of the object at `row`, which may be a crowd or have no `shape`."""
        return {} if shape is None else {self.key: shape}

    def lacking(self, records: Records) -> np.ndarray:
        lacks: np.ndarray = records.objects.is_single()
        lacks[lacks] = [records.annotation(row).get(self.key) is None for row in np.flatnonzero(lacks).tolist()]
        return lacks

    def results(self, detections: Detections) -> list[Json]:
        pairs = zip(detections.rows.tolist(), detections.shapes.get(self, ()), strict=True)
        return [
            {"image_id": int(image), "category_id": int(label), "score": score, self.key: shape}
            for (image, *_, score, label), shape in pairs
        ]

    # Predictions

    def with_boxes(self, instances: Instances) -> Instances:
        """The output of a model that gives no upright boxes, with those around its shapes."""
        return instances

    def encode(self, predicted: Tensor) -> list[Shape]:
        """Each detection's shape, from this task's `field` on the CPU."""
        return predicted.flatten(1).tolist()

    def as_label(self, shape: Shape, category: Json) -> Json:
        """A detection's shape as the fields of an annotation to train on, for an entry of COCO's `categories`."""
        return {self.key: shape}

    def column_type(self) -> pyarrow.DataType:
        """In a Parquet file."""
        import pyarrow

        return pyarrow.list_(pyarrow.float64())

    # Pictures

    def of_target(self, objects: Instances, row: int, size: tuple[int, int]) -> Shape | None:
        """The shape of one object in a mapper's output, whose image has this height and width."""
        return objects.get(self.target).tensor[row].ravel().tolist()

    def pixels(self, shape: Shape, size: tuple[int, int]) -> np.ndarray:
        """With `covers_pixels`: whether each pixel of an image of this height and width is in the shape."""
        raise NotImplementedError

    def outline(self, shape: Shape) -> np.ndarray | None:
        """With `replaces_box`: the corners, as rows of x and y, that are drawn in the box's place."""
        return None

    def draw(self, pen: ImageDraw, shape: Shape, scale: float, colour: tuple[int, int, int], width: int) -> None:
        """Draws its lines and points, `width` pixels wide, on a picture that was resized by `scale`."""

    # Export

    def traced(self, instances: Instances) -> Tensor:
        """The export's output, in the model's pixels, from a model's own prediction."""
        return instances.get(self.field)  # type: ignore[no-any-return]

    def traced_head(self, heads: ROIHeads, features: dict[str, Tensor], boxes: Tensor, labels: Tensor) -> Tensor:
        """With `rcnn_switch`: the same from an R-CNN's `heads`, for the detections with these `boxes` and `labels`."""
        raise NotImplementedError

    def in_image(self, output: Tensor, scale: Tensor) -> Tensor:
        """The export's output in the image's pixels, which are `scale` times the model's in x and y."""
        return output

    def from_export(self, output: Tensor, found: Instances) -> Tensor:
        """This task's `field` again, for detections that have their boxes."""
        return output
