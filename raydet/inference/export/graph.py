"""A detector as one traceable graph, from an RGB image of any size to detections in its pixels."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN, RetinaNet, StandardROIHeads
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.modeling.roi_heads import KRCNNConvDeconvUpsampleHead, MaskRCNNConvUpsampleHead
from detectron2.structures import Instances
from torch import nn
from torchvision.ops import batched_nms, nms

from raydet.inference.export.resizing import resize_as_pillow, resized_size, size_of
from raydet.model.architectures.aligned import AlignedDetector
from raydet.model.candidates import best_candidates
from raydet.model.speed.gpu import has_rotated_layers
from raydet.tasks import shape_tasks
from raydet.tasks.choosing import require_object_task
from raydet.utils.errors import InputError

Outputs = dict[str, torch.Tensor]


class Graph(nn.Module):
    """Takes uint8 of shape (height, width, 3), and returns the tensors that `names` lists."""

    def __init__(self, model: nn.Module, tasks: Sequence[str], image_format: str, resizes: list[Any]) -> None:
        super().__init__()
        refusal = "Export is for models that find objects, and this model segments semantically."
        require_object_task(tasks, refusal)
        if has_rotated_layers(model):
            raise InputError(
                "detectron2's rotated models use its compiled operators, which no exported file can hold. "
                "Train raydet/rotated_r18 to export rotated boxes."
            )
        if image_format not in ("RGB", "BGR"):
            raise InputError(f"Export takes RGB or BGR models, and INPUT.FORMAT is {image_format}.")
        self.model: Any = model
        self._is_bgr = image_format == "BGR"
        self._resizes = resizes
        self._shapes = shape_tasks(tasks)
        self.names = ["boxes", "scores", "labels", *(task.output for task in self._shapes)]
        self.eval()

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        size = size_of(image)
        for augmentation in self._resizes:
            image = resize_as_pillow(image, resized_size(augmentation, size_of(image)))
        pixels = image.float().permute(2, 0, 1)
        found = self._detect(pixels.flip(0) if self._is_bgr else pixels)
        scale = (size.float() / size_of(image).float()).flip(0)
        corner = size.flip(0).float().repeat(2)
        boxes = found["boxes"] = torch.minimum((found["boxes"] * scale.repeat(2)).clamp(min=0), corner)
        for task in self._shapes:
            found[task.output] = task.in_image(found[task.output], scale)
        kept = ((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])).nonzero()[:, 0]
        return tuple(found[name].index_select(0, kept) for name in self.names)

    def _detect(self, image: torch.Tensor) -> Outputs:
        model = self.model
        if type(model) in (RetinaNet, FCOS, AlignedDetector):
            return _one_stage(model, image)
        if type(model) is GeneralizedRCNN and _has_standard_heads(model.roi_heads):
            return _two_stage(model, image)
        if isinstance(model, GeneralizedRCNN):
            found = model.inference([{"image": image}], do_postprocess=False)
            return _fields(found[0][0] if isinstance(found, tuple) else found[0])
        return _fields(model([{"image": image}])[0]["instances"])


class _LimitedNms(torch.autograd.Function):
    """NMS that stops once it has kept `most` boxes. torchvision's is exported without a limit, and goes through all."""

    @staticmethod
    def forward(context: Any, boxes: torch.Tensor, scores: torch.Tensor, iou: float, most: int) -> torch.Tensor:
        return nms(boxes, scores, iou)[:most]  # type: ignore[no-any-return]

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, iou: float, most: int) -> Any:
        def constant(value: Any) -> Any:
            return graph.op("Constant", value_t=torch.tensor(value))

        boxes = graph.op("Unsqueeze", boxes, constant([0]))
        scores = graph.op("Unsqueeze", scores, constant([0, 1]))
        kept = graph.op("NonMaxSuppression", boxes, scores, constant([most]), constant([float(iou)]))
        return graph.op("Gather", kept, constant(2), axis_i=1)


def _best_of_each_class(model: Any, boxes: torch.Tensor, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The rows that NMS keeps, best first and up to the model's limit."""
    most = model.max_detections_per_image
    if not torch.onnx.is_in_onnx_export():
        return batched_nms(boxes, scores, labels, model.test_nms_thresh)[:most]  # type: ignore[no-any-return]
    # As in `batched_nms`, each class's boxes are moved clear of the others. The 0 is for an image that has none.
    extent = torch.cat([boxes.reshape(-1), torch.zeros(1)]).max() + 1
    apart = boxes + (labels.float() * extent)[:, None]
    return _LimitedNms.apply(apart, scores, model.test_nms_thresh, most)  # type: ignore[no-any-return]


def _one_stage(model: Any, image: torch.Tensor) -> Outputs:
    """detectron2's own decoding, less the Python numbers in it that a trace would freeze."""
    by_name = model.backbone(model.preprocess_image([{"image": image}]).tensor)
    features, classes = [by_name[name] for name in model.head_in_features], model.num_classes
    parts = []
    by_level = model.head(features)
    # The anchors need only a map's size. Where that is asked of an int8 map, OpenVINO computes the map wrongly.
    for anchors, *outputs in zip(model.anchor_generator(by_level[0]), *by_level, strict=True):
        logits, deltas, *centredness = (output.permute(0, 2, 3, 1) for output in outputs)
        scores = (logits.sigmoid() * centredness[0].sigmoid()).sqrt() if centredness else logits.sigmoid()
        rows, scores, labels = best_candidates(scores.reshape(-1), model.test_topk_candidates, classes)
        boxes = model.box2box_transform.apply_deltas(deltas.reshape(-1, 4)[rows], anchors.tensor[rows])
        parts.append((boxes, scores, labels))
    boxes, scores, labels = (torch.cat(column) for column in zip(*parts, strict=True))
    sure = (scores > model.test_score_thresh).nonzero()[:, 0]
    kept = sure[_best_of_each_class(model, boxes[sure], scores[sure], labels[sure])]
    return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


def _has_standard_heads(heads: Any) -> bool:
    kinds = {type(getattr(heads, name)) for name in ("mask_head", "keypoint_head") if hasattr(heads, name)}
    is_detectron2s = isinstance(heads, StandardROIHeads) and type(heads).__module__.startswith("detectron2.modeling")
    return is_detectron2s and kinds <= {MaskRCNNConvUpsampleHead, KRCNNConvDeconvUpsampleHead}


def _two_stage(model: Any, image: torch.Tensor) -> Outputs:
    images, heads = model.preprocess_image([{"image": image}]), model.roi_heads
    features = model.backbone(images.tensor)
    proposals, _ = model.proposal_generator(images, features)
    tasks = [task for task in shape_tasks() if getattr(heads, task.rcnn_switch, False)]
    with ExitStack() as stack:
        for task in tasks:
            stack.callback(setattr, heads, task.rcnn_switch, True)
            setattr(heads, task.rcnn_switch, False)
        found = _fields(heads(images, features, proposals)[0][0])
    # One spare box, because onnxruntime cannot run these heads on none.
    boxes = torch.cat([found["boxes"], torch.tensor([[0.0, 0, 8, 8]])])
    labels = torch.cat([found["labels"], torch.zeros(1).long()])
    return found | {task.output: task.traced_head(heads, features, boxes, labels) for task in tasks}


def _fields(instances: Instances) -> Outputs:
    if not instances.has("pred_boxes"):
        raise InputError("Export needs boxes, and this model predicts masks alone.")
    found = {"boxes": instances.pred_boxes.tensor, "scores": instances.scores, "labels": instances.pred_classes}
    return found | {task.output: task.traced(instances) for task in shape_tasks() if task.is_in(instances)}
