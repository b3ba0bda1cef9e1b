"""A trained model, ready for images. Needs no Ray."""

import math
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Literal, overload

import numpy as np
import torch
from detectron2.data import transforms
from detectron2.data.detection_utils import convert_PIL_to_numpy
from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from detectron2.structures import Instances
from more_itertools import batched
from PIL import Image

from raydet.data.images.reading import as_picture, from_values, read_image, upright_size
from raydet.data.labels import positions_in
from raydet.data.loader import Sample
from raydet.data.transforms.mapper import FastMapper
from raydet.evaluation.label_maps import SegmentNames
from raydet.evaluation.scoring import Detections
from raydet.evaluation.thresholds import DEFAULT_THRESHOLD
from raydet.inference import thresholds
from raydet.inference.sources import OpenedModel, Source, open_model
from raydet.job import jobfile
from raydet.model.outputs import completed, score_floors
from raydet.model.speed.gpu import default_device
from raydet.model.tiling.tiles import Tiled
from raydet.reporting.console import Screen
from raydet.tasks import label_map_tasks, object_tasks
from raydet.tasks.label_maps import LabelMaps
from raydet.utils import downloads
from raydet.utils.errors import InputError, suggest

AnyImage = str | os.PathLike[str] | np.ndarray | Image.Image
Threshold = float | Literal["best"] | Mapping[str, float] | None
Output = dict[str, Any]

_MASKS_AT_ONCE = 4  # at the image's full size
_THINNEST = 32  # the aspect ratio to which an image is stretched if resizing would leave it no pixel


class Predictor:
    """What `load_model` returns. Call it like detectron2's `DefaultPredictor`.

    Attributes:
        classes: The name of each predicted class.
        class_ids: The `category_id` of each class in the training data's file.
        model: The torch model.
        best_thresholds: A function that returns each class's threshold with the best F1 on validation data.
    """

    def __init__(self, opened: OpenedModel, device: torch.device, best: Callable[[], dict[str, float]] = dict) -> None:
        builder = opened.builder
        data_metadata = builder.data_metadata
        self._image_format = builder.image_format
        self._mapper: Any = builder.mapper(is_train=False)
        self.is_tiled = bool(opened.job.tiling)
        self._augmentations = transforms.AugmentationList([] if self.is_tiled else builder.scoring_augmentations())
        self.best_thresholds = cache(best)
        self.scaling = builder.scaling
        self.model = opened.for_prediction(device)
        self._detect = builder.for_whole_images(self.model)
        self._lock = threading.Lock()  # a call sets the model's score floor
        self.batch_size = builder.scoring_batch_size(self.model)
        self.classes = list(data_metadata.classes)
        self.class_ids = list(data_metadata.class_ids)  # as the training data's file numbers them
        self.stuff_classes = data_metadata.map_classes
        self.segment_names = SegmentNames(data_metadata)
        self.map_tasks = [task.name for task in label_map_tasks(opened.traits.tasks)]
        self._object_tasks = object_tasks(opened.traits.tasks)
        self._metadata = data_metadata.catalog_metadata
        self.max_detections = builder.detection_limit
        self.images_at_the_limit = 0  # so far; in them, more detections may have passed the threshold
        self.on_first_cut: Callable[[], None] = lambda: None

    @overload
    def __call__(self, image: AnyImage, threshold: Threshold = None) -> Output: ...

    @overload
    def __call__(self, image: list[AnyImage], threshold: Threshold = None) -> list[Output]: ...

    def __call__(self, image: Any, threshold: Threshold = None) -> Any:
        """Returns detectron2's outputs, such as `instances`. A list of images gives a list of outputs.

        Args:
            image: A path, a PIL image, a BGR array, or a list of them.
            threshold: The lowest score to keep: a number, a number for each class by name, or `"best"` for
                `best_thresholds()`. By default it is the config's own floor.
        """
        if not isinstance(image, list | tuple):
            return self([image], threshold)[0]
        samples = list(map(self.sample, image))
        outputs = {number: _at_full_size(output, samples[number]) for number, output in self._run(samples, threshold)}
        return [outputs[number] for number in range(len(samples))]

    def detections(self, samples: Sequence[Sample], threshold: Threshold) -> list[tuple[Detections, LabelMaps | None]]:
        """For each of what `sample` made: its detections, whose masks are RLE, and any label maps."""
        found = {}
        for number, output in self._run(samples, threshold):
            parts = [Detections.of(output["instances"], 0)] if "instances" in output and self._object_tasks else []
            for start in range(0, len(output.get("unpasted", ())), _MASKS_AT_ONCE):
                some = {"unpasted": output["unpasted"][start : start + _MASKS_AT_ONCE]}
                parts.append(Detections.of(_at_full_size(some, samples[number])["instances"], 0))
            found[number] = Detections.join(parts), LabelMaps.of_output(output, self._metadata)
        return [found[number] for number in range(len(samples))]

    def by_label(self, threshold: Threshold) -> list[float] | None:
        """The least score of each class."""
        least = self.best_thresholds() if threshold == "best" else threshold
        if least is None:
            return None
        if isinstance(least, str):
            raise InputError(f"threshold is a number, a number for each class, or 'best', and not '{least}'.")
        if not isinstance(least, Mapping):
            return [float(least)] * len(self.classes)
        scores = [DEFAULT_THRESHOLD] * len(self.classes)
        for name, label in zip(least, positions_in(self.classes, list(map(str, least))), strict=True):
            if label is None:
                raise InputError(f"threshold names '{name}', which is no class. {suggest(str(name), self.classes)}")
            scores[label] = least[name]
        return scores

    def _run(self, samples: Sequence[Sample], threshold: Threshold) -> Iterator[tuple[int, Output]]:
        """Only images of one size share a batch, so none is padded for another."""
        least, by_size = self.by_label(threshold), defaultdict(list)
        for number, sample in enumerate(samples):
            by_size[sample["image"].shape].append(number)
        for same_size in by_size.values():
            for numbers in batched(same_size, 1 if self.is_tiled else self.batch_size):
                with self._lock, torch.no_grad(), self._floor_at(least):
                    outputs = self._forward([samples[number] for number in numbers])
                yield from zip(numbers, (self._above(output, least) for output in outputs), strict=True)

    def _forward(self, samples: list[Sample]) -> list[Output]:
        """An R-CNN's masks stay small, under `unpasted`, until the threshold has been applied."""
        model = self._detect
        if type(model) is GeneralizedRCNN and any(task.covers_pixels for task in self._object_tasks):
            return [{"unpasted": found} for found in model.inference(samples, do_postprocess=False)]
        return [dict(output) for output in model(samples)]

    @contextmanager
    def _floor_at(self, least: list[float] | None) -> Iterator[None]:
        """Lowers the model's own score floor to the threshold. Where that only saves work, it raises it too."""
        floors = score_floors(self.model) if least else []
        wanted = min(least or [0.0])
        for module, name, floor in floors:
            if self.is_tiled:  # merging also counts the sightings that have half an object's score
                lowest = max(min(floor, wanted), wanted / 2)
            else:
                lowest = min(floor, wanted) if self.map_tasks else wanted
            setattr(module, name, max(lowest - 1e-6, 0.0) if lowest != floor else floor)  # detectron2 tests with >
        if isinstance(self._detect, Tiled):
            self._detect.least_score = wanted
        try:
            yield
        finally:
            for module, name, floor in floors:
                setattr(module, name, floor)

    def _above(self, output: Output, least: list[float] | None) -> Output:
        key = next((key for key in ("instances", "unpasted") if key in output), None)
        if key is None or not self._object_tasks:
            return output
        found: Instances = completed(output[key]) if key == "instances" else output[key]
        if least and len(found):
            if len(found) >= self.max_detections and found.scores.min() >= min(least):
                self.images_at_the_limit += 1
                if self.images_at_the_limit == 1:
                    self.on_first_cut()
            found = found[found.scores >= found.scores.new_tensor(least)[found.pred_classes.long()]]
        return output | {key: found}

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
        try:
            pixels = self._resized(picture)
        except ValueError:
            thickness = math.ceil(max(picture.size) / _THINNEST)
            pixels = self._resized(picture.resize((max(picture.width, thickness), max(picture.height, thickness))))
        return {"image": pixels, "height": picture.height, "width": picture.width}

    def _resized(self, picture: Image.Image) -> torch.Tensor:
        pixels = transforms.AugInput(convert_PIL_to_numpy(picture, self._image_format))
        self._augmentations(pixels)
        return torch.from_numpy(pixels.image.transpose(2, 0, 1).copy())

    def picture(self, image: AnyImage) -> Image.Image:
        """The image, upright and in 8-bit RGB. Deeper values are scaled as they were in training."""
        if isinstance(image, str | os.PathLike):
            return read_image(os.fspath(image), scaling=self.scaling)
        if isinstance(image, Image.Image):
            return as_picture(image, self.scaling)
        pixels = np.atleast_3d(np.asarray(image))
        is_known = pixels.dtype in (np.uint8, np.uint16) or self.scaling.range
        if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or not is_known:
            raise InputError(f"An image must be uint8 of shape (height, width, 3), not {pixels.dtype} {pixels.shape}.")
        return from_values(pixels[..., ::-1], self.scaling, "the image").convert("RGB")


def _at_full_size(output: Output, sample: Sample) -> Output:
    if "unpasted" not in output:
        return output
    height, width = sample["image"].shape[-2:]
    return {
        "instances": detector_postprocess(output["unpasted"], sample.get("height", height), sample.get("width", width))
    }


def with_limit(opened: OpenedModel, max_detections: int | None) -> OpenedModel:
    """The model with another limit on an image's detections."""
    if max_detections:
        return opened.with_job(jobfile.override(opened.job, {"evaluation.max_detections": max_detections}))
    return opened


def load_model(
    run: Source, weights: str | None = None, device: str | None = None, max_detections: int | None = None
) -> Predictor:
    """Loads a model for inference, without Ray.

    Args:
        run: A run folder, one of its weights files, or a job or a job file, for its starting weights.
        weights: A run's `best` or `final`. By default the best.
        device: A torch device. By default a GPU if there is one.
        max_detections: The most detections per image. By default the run's own limit.
    """
    warn = Screen(stderr=True).warn
    opened = with_limit(open_model(run, weights, warn), max_detections)
    chosen = torch.device(device) if device else default_device()
    predictor = Predictor(opened, chosen, partial(thresholds.best_thresholds, run, weights, opened))
    predictor.on_first_cut = lambda: Screen(stderr=True).warn(
        f"An image has reached the limit of {predictor.max_detections} detections, so others may be cut off. "
        "Give load_model a higher max_detections."
    )
    return predictor
