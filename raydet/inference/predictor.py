"""A trained model, ready for images. Needs no Ray."""

import os
from typing import Any

import numpy as np
import torch
from detectron2.data import transforms
from detectron2.data.detection_utils import convert_PIL_to_numpy
from PIL import Image

from raydet.data.images import read_image, upright_size
from raydet.inference.sources import OpenedModel, Source, open_model
from raydet.model.build import ready_model
from raydet.model.mapper import FastMapper
from raydet.model.outputs import completed
from raydet.tracking.console import Screen
from raydet.utils.errors import InputError


class Predictor:
    """Call it as detectron2's `DefaultPredictor`: with a BGR array, or else with a path or a PIL image."""

    def __init__(self, opened: OpenedModel, device: torch.device) -> None:
        self._recipe, data_metadata = opened.recipe, opened.recipe.data_metadata
        self._mapper: Any = self._recipe.mapper(is_train=False)
        self.model = ready_model(self._recipe, opened.weights, device, "fp32").eval()
        self.classes = list(data_metadata.classes)
        self.class_ids = list(data_metadata.class_ids)  # as the training data's file numbers them
        self.stuff_classes = data_metadata.stuff_classes

    @torch.no_grad()
    def __call__(
        self, image: str | os.PathLike[str] | np.ndarray | Image.Image, threshold: float = 0
    ) -> dict[str, Any]:
        """The model's outputs, such as `instances`, less the detections that score under `threshold`."""
        (output,) = self.model([self._sample(image)])
        if "instances" in output:
            instances = completed(output["instances"])
            output["instances"] = instances[instances.scores >= threshold] if len(instances) else instances
        return dict(output)

    def _sample(self, image: str | os.PathLike[str] | np.ndarray | Image.Image) -> dict[str, Any]:
        if isinstance(image, str | os.PathLike):
            if type(self._mapper) is not FastMapper:  # it may do more than resize
                height, width = upright_size(os.fspath(image))
                record = {
                    "file_name": os.fspath(image),
                    "height": height,
                    "width": width,
                    "image_id": 0,
                    "annotations": [],
                }
                return dict(self._mapper(record))
            image = read_image(os.fspath(image), scaling=self._recipe.scaling)
        elif isinstance(image, np.ndarray):
            if image.dtype != np.uint8 or image.shape[2:] != (3,):
                raise InputError(
                    f"An image must be uint8 of shape (height, width, 3), not {image.dtype} {image.shape}."
                )
            image = Image.fromarray(image[..., ::-1])
        pixels = transforms.AugInput(convert_PIL_to_numpy(image.convert("RGB"), self._recipe.image_format))
        transforms.AugmentationList(self._recipe.scoring_augmentations())(pixels)
        return {
            "image": torch.from_numpy(pixels.image.transpose(2, 0, 1).copy()),
            "height": image.height,
            "width": image.width,
        }


def load_model(run: Source, weights: str | None = None, device: str | None = None) -> Predictor:
    """The model of a run folder, or a job's model with its starting weights.

    `weights` is a run's `best` or `final`. The device is by default a GPU if there is one.
    """
    opened = open_model(run, weights, Screen(stderr=True).warn)
    return Predictor(opened, torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
