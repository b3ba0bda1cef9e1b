"""A detector as one traceable graph, from an RGB image of any size to detections in its pixels."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from detectron2.data import transforms
from detectron2.modeling import GeneralizedRCNN, RetinaNet, StandardROIHeads
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.modeling.roi_heads import KRCNNConvDeconvUpsampleHead, MaskRCNNConvUpsampleHead
from detectron2.structures import Instances
from PIL import Image
from torch import nn
from torch.nn import functional
from torchvision.ops import batched_nms

from raydet.model.architectures.aligned import AlignedDetector
from raydet.tasks import shape_tasks
from raydet.tasks.choosing import require_object_task
from raydet.utils.errors import InputError

Outputs = dict[str, torch.Tensor]


class Graph(nn.Module):
    """Takes uint8 of shape (height, width, 3), and returns the tensors that `names` lists."""

    def __init__(self, model: nn.Module, tasks: Sequence[str], image_format: str, resizes: list[Any]) -> None:
        super().__init__()
        refusal = "Export is for boxes, masks and keypoints, and this model segments semantically."
        require_object_task(tasks, refusal)
        if image_format not in ("RGB", "BGR"):
            raise InputError(f"Export takes RGB or BGR models, and INPUT.FORMAT is {image_format}.")
        self.model: Any = model
        self._is_bgr = image_format == "BGR"
        self._resizes = resizes
        self._shapes = shape_tasks(tasks)
        self.names = ["boxes", "scores", "labels", *(task.output for task in self._shapes)]
        self.eval()

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        pixels = (image.flip(2) if self._is_bgr else image).permute(2, 0, 1)[None].float()
        size = _size_of(pixels)
        for augmentation in self._resizes:
            pixels = _resize_as_pillow(pixels, _resized_size(augmentation, _size_of(pixels)))
        found = self._detect(pixels[0])
        scale, corner = (size.float() / _size_of(pixels).float()).flip(0), size.flip(0).float().repeat(2)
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


def _size_of(pixels: torch.Tensor) -> torch.Tensor:
    """Height and width as a tensor, so that a trace does not take them for constants."""
    return torch.stack([torch.as_tensor(side) if isinstance(side, int) else side for side in pixels.shape[2:]])


def _resized_size(augmentation: Any, size: torch.Tensor) -> torch.Tensor:
    if hasattr(augmentation, "exported_size"):
        return augmentation.exported_size(size)  # type: ignore[no-any-return]
    if getattr(augmentation, "interp", None) == Image.Resampling.BILINEAR:
        if type(augmentation) is transforms.Resize:
            return torch.tensor(augmentation.shape)
        if type(augmentation) is transforms.ResizeShortestEdge:
            if not (shortest := augmentation.short_edge_length[0]):
                return size
            scaled = size.double() * (shortest / size.min().double())
            shrunk = scaled * (float(augmentation.max_size) / scaled.max())
            return (torch.minimum(scaled, shrunk) + 0.5).long().clamp(min=1)
    raise InputError(f"Export can put a bilinear Resize or ResizeShortestEdge in the graph, but not {augmentation}.")


class _AntialiasedResize(torch.autograd.Function):
    """torch's exporter has no translation of it, though ONNX has the operator."""

    @staticmethod
    def forward(context: Any, pixels: torch.Tensor, shape: torch.Tensor) -> torch.Tensor:
        return functional.interpolate(pixels, shape[2:].tolist(), mode="bilinear", antialias=True)

    @staticmethod
    def symbolic(graph: Any, pixels: Any, shape: Any) -> Any:
        unused = graph.op("prim::Constant")
        unused.setType(torch.OptionalType.ofTensor())
        resized = graph.op("Resize", pixels, unused, unused, shape, mode_s="linear", antialias_i=1, exclude_outside_i=1)
        return resized.setType(pixels.type().with_sizes([1, 3, None, None]))


def _resize_as_pillow(pixels: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
    """Pillow resizes across and then down, and rounds to whole values after each."""
    for height, width in ((_size_of(pixels)[0], size[1]), (size[0], size[1])):
        if torch.onnx.is_in_onnx_export():
            pixels = _AntialiasedResize.apply(pixels, torch.stack([torch.tensor(1), torch.tensor(3), height, width]))
        else:
            traced: Any = (height, width)
            pixels = functional.interpolate(pixels, traced, mode="bilinear", antialias=True)
        pixels = (pixels + 0.5001).floor()  # halves are common, and go up
    return pixels


def _one_stage(model: Any, image: torch.Tensor) -> Outputs:
    """detectron2's own decoding, less the Python numbers in it that a trace would freeze."""
    by_name = model.backbone(model.preprocess_image([{"image": image}]).tensor)
    features, classes = [by_name[name] for name in model.head_in_features], model.num_classes
    parts = []
    for anchors, *outputs in zip(model.anchor_generator(features), *model.head(features), strict=True):
        logits, deltas, *centredness = (output.permute(0, 2, 3, 1) for output in outputs)
        scores = (logits.sigmoid() * centredness[0].sigmoid()).sqrt() if centredness else logits.sigmoid()
        scores = scores.reshape(-1)
        best_scores, best = scores.topk(torch.as_tensor(0).add(scores.shape[0]).clamp(max=model.test_topk_candidates))
        rows = best.div(classes, rounding_mode="trunc")
        boxes = model.box2box_transform.apply_deltas(deltas.reshape(-1, 4)[rows], anchors.tensor[rows])
        parts.append((boxes, best_scores, best - rows * classes))
    boxes, scores, labels = (torch.cat(column) for column in zip(*parts, strict=True))
    sure = (scores > model.test_score_thresh).nonzero()[:, 0]
    kept = sure[batched_nms(boxes[sure], scores[sure], labels[sure], model.test_nms_thresh)]
    kept = kept[: model.max_detections_per_image]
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
