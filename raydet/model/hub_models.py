"""The detectors of the transformers library, as detectron2 models with a yacs config.

The config holds the model's and the image processor's settings, so a run folder opens without the hub.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data import transforms
from detectron2.modeling import META_ARCH_REGISTRY, detector_postprocess
from detectron2.structures import Boxes, ImageList, Instances
from torch import nn
from torchvision.ops import box_convert

from raydet.data.loader import Mapper, Sample
from raydet.job.targets import blame
from raydet.model import PRESETS, tuning
from raydet.model.mapper import FastMapper
from raydet.model.yacs import YacsRecipe
from raydet.utils import paths, private, yamlio
from raydet.utils.errors import InputError

PREFIX = "transformers/"
WEIGHTS = "transformers://"


def _library() -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError("This model needs the transformers library: pip install 'raydet[transformers]'") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def config_file(name: str) -> str:
    """Writes the yacs config of a hub name or a folder, and returns its path."""
    with blame(f"model.config: {PREFIX}{name} cannot be opened as a folder or on the hub"):
        config, processor = (
            auto.from_pretrained(name) for auto in (_library().AutoConfig, _library().AutoImageProcessor)
        )
    if type(config) not in _library().MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise InputError(f"model.config: {name} is a {config.model_type}, which is not one of transformers' detectors.")
    size = processor.size
    side = size.get("height") or size.get("shortest_edge") or size.get("max_height")
    longest = size.get("width") or size.get("longest_edge") or size.get("max_width")
    content = {
        "_BASE_": str(PRESETS / "transformers.yaml"),
        # In lists, because yacs would evaluate bare text.
        "MODEL": {
            "WEIGHTS": WEIGHTS + name,
            "TRANSFORMERS": {
                "CONFIG": [config.to_json_string(use_diff=False)],
                "PROCESSOR": [processor.to_json_string()],
            },
        },
        "INPUT": {"MIN_SIZE_TRAIN": [side], "MIN_SIZE_TEST": side, "MAX_SIZE_TRAIN": longest, "MAX_SIZE_TEST": longest},
    }
    file = paths.cache_path(f"{WEIGHTS}{name}/config.yaml", "configs")
    paths.write_bytes(file, yamlio.dump(content).encode())
    return file


def pretrained_checkpoint(source: str) -> dict[str, Any]:
    """As a run's weights are stored, so that the class rows are matched by name."""
    model = _library().AutoModelForObjectDetection.from_pretrained(source.removeprefix(WEIGHTS))
    classes = [model.config.id2label[label] for label in range(model.config.num_labels)]
    return {"model": model.state_dict(prefix="detector."), "raydet": {"classes": classes}}


def _processor(cfg: CfgNode) -> Any:
    settings = json.loads(cfg.MODEL.TRANSFORMERS.PROCESSOR[0])
    return getattr(_library(), settings["image_processor_type"]).from_dict(settings)


class TransformersRecipe(YacsRecipe):
    @property
    def _is_ours(self) -> bool:
        return True

    def precision(self, model: nn.Module, device: torch.device) -> str:
        """bf16 on a GPU that has it. These models' matching and attention are known to overflow in fp16."""
        if self.job.training.precision == "auto" and self.amp is None and device.type == "cuda":
            return "bf16" if tuning.choose_precision("auto", device) == "bf16" else "fp32"
        return super().precision(model, device)

    def _known_keys(self) -> CfgNode:
        cfg = get_cfg()
        cfg.MODEL.TRANSFORMERS = CfgNode({"CONFIG": [], "PROCESSOR": [], "NUM_CLASSES": 1})
        return cfg

    def _mapper(self, is_train: bool) -> Mapper:
        sizes = self.cfg.INPUT
        if not is_train:
            return FastMapper(self.cfg, False, augmentations=self.test_augmentations())
        augmentations = [_Resize(_processor(self.cfg), sizes.MIN_SIZE_TRAIN, sizes.MAX_SIZE_TRAIN)]
        if (flip := sizes.RANDOM_FLIP) != "none":
            augmentations.append(transforms.RandomFlip(horizontal=flip == "horizontal", vertical=flip == "vertical"))
        return FastMapper(self.cfg, True, augmentations=augmentations)

    def test_augmentations(self) -> list[Any]:
        return [_Resize(_processor(self.cfg), [self.cfg.INPUT.MIN_SIZE_TEST], self.cfg.INPUT.MAX_SIZE_TEST)]


class _Resize(transforms.Augmentation):
    """The processor's own resize, so that a pretrained model sees the very pixels that it would in transformers."""

    def __init__(self, processor: Any, sides: list[int], longest: int) -> None:
        self._processor, self._sides, self._longest = processor, sides, longest

    def get_transform(self, image: np.ndarray) -> Any:
        side, own = int(np.random.choice(self._sides)), self._processor.size
        size = {"shortest_edge": side, "longest_edge": self._longest}
        if own.get("height"):  # it stretches every image to one shape
            size = {"height": side, "width": round(side * own["width"] / own["height"])}
        pixels = torch.from_numpy(image.copy()).permute(2, 0, 1)
        resized = self._processor.resize(pixels, _library().image_utils.SizeDict(**size), self._processor.resample)
        return _Resized(image, resized.permute(1, 2, 0).numpy())

    def exported_size(self, size: torch.Tensor) -> torch.Tensor:
        """What an image of this height and width is resized to."""
        side, own = self._sides[0], self._processor.size
        if own.get("height"):
            return torch.tensor([side, round(side * own["width"] / own["height"])])
        scale = torch.minimum(side / size.min().double(), self._longest / size.max().double())
        return (size.double() * scale + 1e-6).long()


class _Resized(transforms.ResizeTransform):
    def __init__(self, before: np.ndarray, after: np.ndarray) -> None:
        super().__init__(*before.shape[:2], *after.shape[:2])
        self._before, self._after = before, after

    def apply_image(self, image: np.ndarray, interp: Any = None) -> np.ndarray:
        return self._after if image is self._before else super().apply_image(image, interp)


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
        config = _library().CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        self.detector = _library().AutoModelForObjectDetection.from_config(config, dtype=torch.float32)
        self._processor = processor = _processor(cfg)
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
        frames = [images.shape[-2:] if self._sees_padding else own.shape[-2:] for own in pixels]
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
        return [{"instances": self._instances(own, sample)} for own, sample in zip(found, samples, strict=True)]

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
