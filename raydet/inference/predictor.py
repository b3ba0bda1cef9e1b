"""A trained model, ready for images. Needs no Ray."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import batched
from typing import Any, Literal, overload

import numpy as np
import torch
from detectron2.data import transforms
from detectron2.data.detection_utils import convert_PIL_to_numpy
from PIL import Image

from raydet.data import deep_images
from raydet.data.images import from_values, read_image, upright_size
from raydet.data.loader import Sample
from raydet.inference import thresholds
from raydet.inference.sources import OpenedModel, Source, open_model
from raydet.model.build import ready_model
from raydet.model.mapper import FastMapper
from raydet.model.outputs import completed
from raydet.tracking.console import Screen
from raydet.utils import downloads
from raydet.utils.errors import InputError

AnyImage = str | os.PathLike[str] | np.ndarray | Image.Image
Threshold = float | Literal["best"] | Mapping[str, float]


class Predictor:
    """Call it as detectron2's `DefaultPredictor`: with a BGR array, a path or a PIL image, or with a list of them."""

    def __init__(self, opened: OpenedModel, device: torch.device, best: Callable[[], dict[str, float]] = dict) -> None:
        self._recipe, data_metadata = opened.recipe, opened.recipe.data_metadata
        self._mapper: Any = self._recipe.mapper(is_train=False)
        self._augmentations = transforms.AugmentationList(
            [] if self._recipe.job.tiling else self._recipe.scoring_augmentations()
        )
        self.best_thresholds = cache(best)
        self.scaling = self._recipe.scaling
        self.model = ready_model(self._recipe, opened.weights, device, "fp32").eval()
        self._detect = self._recipe.for_whole_images(self.model)
        self.batch_size = self._recipe.scoring_batch_size(self.model)
        self.classes = list(data_metadata.classes)
        self.class_ids = list(data_metadata.class_ids)  # as the training data's file numbers them
        self.stuff_classes = data_metadata.stuff_classes

    @overload
    def __call__(self, image: AnyImage, threshold: Threshold = 0) -> dict[str, Any]: ...

    @overload
    def __call__(self, image: list[AnyImage], threshold: Threshold = 0) -> list[dict[str, Any]]: ...

    def __call__(self, image: Any, threshold: Threshold = 0) -> Any:
        """The model's outputs, such as `instances`, less the detections that score under `threshold`.

        `threshold` is a number, one for each class by name, or `best` for those with the best F1 on validation data.
        """
        if isinstance(image, list | tuple):
            return self.run(list(map(self.sample, image)), threshold)
        return self.run([self.sample(image)], threshold)[0]

    @torch.no_grad()
    def run(self, samples: Sequence[Sample], threshold: Threshold) -> list[dict[str, Any]]:
        """The outputs for what `sample` made. Only images of one size share a batch, so none is padded for another."""
        by_size = defaultdict(list)
        outputs: dict[int, Any] = {}
        for number, sample in enumerate(samples):
            by_size[sample["image"].shape].append(number)
        for numbers in (own for same in by_size.values() for own in batched(same, self.batch_size)):
            outputs |= dict(zip(numbers, self._detect([samples[number] for number in numbers]), strict=True))
        return [self._above(dict(outputs[number]), threshold) for number in range(len(samples))]

    def _above(self, output: dict[str, Any], threshold: Threshold) -> dict[str, Any]:
        if "instances" not in output:
            return output
        instances = completed(output["instances"])
        least: Any = self.best_thresholds() if threshold == "best" else threshold
        if isinstance(least, Mapping):
            by_label = instances.scores.new_tensor([least.get(name, thresholds.DEFAULT) for name in self.classes])
            least = by_label[instances.pred_classes.long()]
        return output | {"instances": instances[instances.scores >= least] if len(instances) else instances}

    def sample(self, image: AnyImage) -> Sample:
        """An image as the model takes it."""
        has_own_mapper = type(self._mapper) is not FastMapper  # it may do more than resize, and reads a file itself
        if isinstance(image, str | os.PathLike) and has_own_mapper:
            file = downloads.local_copy(os.fspath(image))
            height, width = upright_size(file)
            return dict(
                self._mapper({"file_name": file, "height": height, "width": width, "image_id": 0, "annotations": []})
            )
        picture = self.picture(image)
        if has_own_mapper:
            with tempfile.NamedTemporaryFile(suffix=".png") as copy:
                picture.save(copy.name, compress_level=0)
                return self.sample(copy.name)
        pixels = transforms.AugInput(convert_PIL_to_numpy(picture, self._recipe.image_format))
        self._augmentations(pixels)
        return {
            "image": torch.from_numpy(pixels.image.transpose(2, 0, 1).copy()),
            "height": picture.height,
            "width": picture.width,
        }

    def picture(self, image: AnyImage) -> Image.Image:
        """The image in 8-bit RGB. Deeper values are scaled as they were in training."""
        if isinstance(image, str | os.PathLike):
            return read_image(os.fspath(image), scaling=self.scaling)
        if isinstance(image, Image.Image) and not deep_images.is_deep(image):
            return image.convert("RGB")
        pixels = np.atleast_3d(np.asarray(image))
        if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or not (pixels.dtype == np.uint8 or self.scaling.range):
            raise InputError(f"An image must be uint8 of shape (height, width, 3), not {pixels.dtype} {pixels.shape}.")
        return from_values(pixels[..., ::-1], self.scaling, "the image").convert("RGB")


def load_model(run: Source, weights: str | None = None, device: str | None = None) -> Predictor:
    """The model of a run folder, or a job's model with its starting weights.

    `weights` is a run's `best` or `final`. The device is by default a GPU if there is one.
    """
    opened = open_model(run, weights, Screen(stderr=True).warn)
    chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    return Predictor(opened, chosen, partial(thresholds.best_thresholds, run, weights))
