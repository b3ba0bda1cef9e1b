"""A trained model, ready for images. Needs no Ray."""

import os
from typing import Any

import numpy as np
import torch
from detectron2.data import transforms
from detectron2.data.detection_utils import convert_PIL_to_numpy
from PIL import Image

from raydet.data.images import read_image, upright_size
from raydet.inference.saved_run import SavedRun
from raydet.model.build import ready_model
from raydet.utils.errors import InputError


class Predictor:
    """Call it as detectron2's `DefaultPredictor`: with a BGR array, or else with a path or a PIL image."""

    def __init__(self, run: SavedRun, weights: str | None, device: torch.device) -> None:
        self._recipe = run.recipe()
        self._mapper: Any = self._recipe.mapper(is_train=False)
        self.model = ready_model(self._recipe, run.spec(self._recipe, weights).weights, device, "fp32").eval()
        self.classes = list(run.data_metadata.classes)
        self.class_ids = list(run.data_metadata.class_ids)  # as the training data's file numbers them
        self.stuff_classes = run.data_metadata.stuff_classes

    @torch.no_grad()
    def __call__(
        self, image: str | os.PathLike[str] | np.ndarray | Image.Image, threshold: float = 0
    ) -> dict[str, Any]:
        """The model's outputs, such as `instances`, less the detections that score under `threshold`."""
        (output,) = self.model([self._sample(image)])
        if "instances" in output:
            output["instances"] = output["instances"][output["instances"].scores >= threshold]
        return dict(output)

    def _sample(self, image: str | os.PathLike[str] | np.ndarray | Image.Image) -> dict[str, Any]:
        if isinstance(image, str | os.PathLike):
            if self._recipe.job.data.mapper:  # it may do more than resize
                height, width = upright_size(os.fspath(image))
                record = {
                    "file_name": os.fspath(image),
                    "height": height,
                    "width": width,
                    "image_id": 0,
                    "annotations": [],
                }
                return dict(self._mapper(record))
            image = read_image(os.fspath(image))
        elif isinstance(image, np.ndarray):
            if image.dtype != np.uint8 or image.shape[2:] != (3,):
                raise InputError(
                    f"An image must be uint8 of shape (height, width, 3), not {image.dtype} {image.shape}."
                )
            image = Image.fromarray(image[..., ::-1])
        pixels = transforms.AugInput(convert_PIL_to_numpy(image.convert("RGB"), self._recipe.image_format))
        transforms.AugmentationList(self._recipe.test_augmentations())(pixels)
        return {
            "image": torch.from_numpy(pixels.image.transpose(2, 0, 1).copy()),
            "height": image.height,
            "width": image.width,
        }


def load_model(run: str | os.PathLike[str], weights: str | None = None, device: str | None = None) -> Predictor:
    """The model of a run folder. `weights` is `best` or `final`; the device is by default a GPU if there is one."""
    return Predictor(
        SavedRun.open(run), weights, torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    )
