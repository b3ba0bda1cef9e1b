"""A detector of the transformers library, as a detectron2 model."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, detector_postprocess
from detectron2.structures import Boxes, ImageList, Instances
from torch import nn
from torchvision.ops import box_convert

from raydet.data.loader import Sample
from raydet.utils import private
from raydet.utils.errors import InputError


def library() -> Any:
    """transformers, which is an extra, with its chatter turned off."""
    try:
        import transformers
    except ImportError:
        raise InputError("This model needs the transformers library: pip install 'raydet[transformers]'") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def image_processor(cfg: CfgNode) -> Any:
    """The one whose settings the config holds."""
    settings = json.loads(cfg.MODEL.TRANSFORMERS.PROCESSOR[0])
    return getattr(library(), settings["image_processor_type"]).from_dict(settings)


@META_ARCH_REGISTRY.register()
class TransformersDetector(nn.Module):
    """Takes detectron2's samples, and returns its losses or `Instances`."""

    pixel_mean: torch.Tensor
    pixel_std: torch.Tensor
    _objects_per_image: float | None = None

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        settings = json.loads(cfg.MODEL.TRANSFORMERS.CONFIG[0])
        settings |= {
            "id2label": {label: str(label) for label in range(cfg.MODEL.TRANSFORMERS.NUM_CLASSES)},
            "label2id": None,
        }
        if "anchor_image_size" in settings:
            settings["anchor_image_size"] = None  # it would tie evaluation to one input size
        config = library().CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        self.detector = library().AutoModelForObjectDetection.from_config(config, dtype=torch.float32)
        self._processor = processor = image_processor(cfg)
        self.max_detections_per_image = cfg.TEST.DETECTIONS_PER_IMAGE
        # Models that stretch their input are not told of padding, and measure boxes against the padded image.
        self._sees_padding = bool(processor.size.get("height"))
        backbone = getattr(config, "backbone_config", None)
        windows = getattr(backbone, "patch_size", 0) * getattr(backbone, "num_windows", 1)
        self._multiple = (windows or 32) if self._sees_padding else 0
        scale = processor.rescale_factor if processor.do_rescale else 1
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0] * 3, [1] * 3)
        for name, values in (("pixel_mean", mean), ("pixel_std", std)):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1) / scale, persistent=False)

    @contextmanager
    def dividing_by(self, objects_per_image: float) -> Iterator[None]:
        """For the block, the losses are divided as if each image had so many objects, and not by the batch's own."""
        self._objects_per_image = objects_per_image
        try:
            yield
        finally:
            self._objects_per_image = None

    def forward(self, samples: list[Sample]) -> Any:
        device = self.pixel_mean.device
        pixels = [(sample["image"].to(device) - self.pixel_mean) / self.pixel_std for sample in samples]
        images = ImageList.from_tensors(pixels, self._multiple).tensor
        frames = [images.shape[-2:] if self._sees_padding else image.shape[-2:] for image in pixels]
        is_image = ImageList.from_tensors([images.new_ones(frame) for frame in frames]).tensor.long()
        if self.training:
            labels = [
                _labels(sample["instances"].to(device), frame) for sample, frame in zip(samples, frames, strict=True)
            ]
            own_count = max(sum(len(sample["instances"]) for sample in samples), 1)
            wanted = self._objects_per_image * len(samples) if self._objects_per_image else own_count
            with private.box_count_times(wanted / own_count, sys.modules[self.detector.loss_function.__module__]):
                # Its parts are not logged: some models leave them unweighted, or drop some for a batch without objects.
                return {"loss": self.detector(pixel_values=images, pixel_mask=is_image, labels=labels).loss}
        outputs = self.detector(pixel_values=images, pixel_mask=is_image)
        outputs.logits, outputs.pred_boxes = outputs.logits.float(), outputs.pred_boxes.float()
        found = self._processor.post_process_object_detection(outputs, threshold=0, target_sizes=frames)
        return [{"instances": self._instances(result, sample)} for result, sample in zip(found, samples, strict=True)]

    def _instances(self, found: dict[str, torch.Tensor], sample: Sample) -> Instances:
        size = sample["image"].shape[-2:]
        instances = Instances(
            size, pred_boxes=Boxes(found["boxes"]), scores=found["scores"], pred_classes=found["labels"]
        )
        best = instances[found["scores"].argsort(descending=True)[: self.max_detections_per_image]]
        return detector_postprocess(best, sample.get("height", size[0]), sample.get("width", size[1]))


def _labels(objects: Instances, frame: torch.Size) -> dict[str, torch.Tensor]:
    """Boxes as centre and size, in shares of the frame."""
    boxes = objects.gt_boxes.tensor
    return {
        "class_labels": objects.gt_classes,
        "boxes": box_convert(boxes, "xyxy", "cxcywh") / boxes.new_tensor(frame[::-1] * 2),
    }
