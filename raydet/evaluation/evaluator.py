"""Runs a model over the validation sets, on all ranks, and scores it on rank 0."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from torch import nn

from raydet.data import metadata
from raydet.data.datasets import ValSet
from raydet.data.loader import Request, Sample, load_batches
from raydet.evaluation.analysis import class_thresholds
from raydet.evaluation.scoring import Detections, Scored, Scorer, frequency_groups
from raydet.evaluation.segmentation import MapScorer, ScoredMaps
from raydet.evaluation.truth_file import publish_truth
from raydet.job import targets
from raydet.job.metrics import ON_TRAINING_IMAGES
from raydet.job.schema import Target
from raydet.model import tuning
from raydet.model.outputs import completed, require_fitting_head
from raydet.model.recipe import Recipe
from raydet.model.tasks import label_map_tasks, object_tasks
from raydet.utils import distributed
from raydet.utils.errors import InputError
from raydet.utils.memory import in_pieces_that_fit

LVIS_LIMIT = 300  # detections in an image


class Evaluator:
    """Batches are fixed before they are shared out, so scores do not depend on the number of ranks."""

    def __init__(self, recipe: Recipe, sets: tuple[ValSet, ...], loader_processes: int = 0) -> None:
        self._recipe, self._sets, self._processes = recipe, sets, loader_processes
        self._mapper = recipe.mapper(is_train=False)
        self._tasks = object_tasks(recipe.tasks)
        self._scorers: dict[str, Scorer] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="raydet-")
        self.latest: list[Scored] = []  # on rank 0
        self.latest_maps: list[ScoredMaps] = []
        self.thresholds: Callable[[], dict[str, dict[str, float]]] = (
            dict  # of `latest`, worked out when first asked for
        )

    def __call__(self, model: nn.Module, is_final: bool = False) -> dict[str, float]:
        """Rank 0 gets the mean over the sets, and with several sets each one's scores under its name too.

        The final evaluation of a config with TEST.AUG adds scores such as `bbox_TTA/AP`.
        """
        model.eval()
        size, augmented = self._recipe.scoring_batch_size(model), {}
        if is_final and self._recipe.has_test_augmentation:
            scores = self._scores(self._recipe.with_test_augmentation(model).eval(), 1)
            augmented = {
                re.sub(r"\b(bbox|segm|sem_seg|panoptic_seg)/", r"\1_TTA/", name, count=1): scores[name]
                for name in scores
            }
        return augmented | self._scores(model, size)

    def _scores(self, model: nn.Module, batch_size: int) -> dict[str, float]:
        self.latest, self.latest_maps, model = [], [], self._recipe.for_whole_images(model)
        by_set = {val.name: self._evaluate(model, val, batch_size) for val in self._sets}
        self.thresholds = cache(partial(class_thresholds, self.latest))
        if any(val.trained_on for val in self._sets) and comm.is_main_process():
            for val in self._sets:
                by_set[val.name][ON_TRAINING_IMAGES] = min(100 * val.trained_on / len(val.records), 100)
        by_metric = defaultdict(list)
        for scores in by_set.values():
            for name, value in scores.items():
                by_metric[name].append(value)
        means = {name: fmean(values) for name, values in by_metric.items()}
        if len(self.latest) > 1 and any(val.records.has_unlabelled for val in self._sets):
            # Each class counts once, however many of the sets label it.
            for name in self.latest[0].scorer.by_class:
                by_class = np.ma.masked_less([scored.scorer.by_class[name] for scored in self.latest], 0)
                means[name] = float(by_class.mean(0).mean())
        return means | (flatten_results_dict(by_set) if len(by_set) > 1 else {})  # type: ignore[no-any-return]

    def _evaluate(self, model: nn.Module, val: ValSet, batch_size: int) -> dict[str, float]:
        found = {}
        with distributed.together(), torch.no_grad():
            maps = MapScorer(val, self._recipe.data_metadata) if label_map_tasks(self._recipe.tasks) else None
            others = self._other_evaluators(val)
            for evaluator in others:
                evaluator.reset()
            for request, batch in self._batches(val, batch_size):
                with tuning.inferring_in(self._recipe.job.evaluation.precision, model):
                    outputs = in_pieces_that_fit(model, batch)
                outputs = [self._checked(output) for output in outputs]
                for index, output in zip(request.images, outputs, strict=True):
                    if maps:
                        maps.add(index, output)
                    if self._tasks:
                        found[index] = Detections.of(output["instances"], index)
                for evaluator in others:
                    evaluator.process(batch, outputs)
        gathered = {index: part for rank in distributed.to_rank_zero(found) for index, part in rank.items()}
        scores = {}
        with distributed.together():
            if self._tasks and comm.is_main_process():
                detections = Detections.join([gathered[index] for index in sorted(gathered)])
                scored = Scored(self._scorer(val), of_labelled_classes(detections, val))
                self.latest.append(scored)
                scores = scored.scorer.score(scored.detections)
        if maps and (scored_maps := maps.finish()):
            self.latest_maps.append(scored_maps)
            scores |= scored_maps.scores
        for evaluator in others:
            with distributed.together():
                results = flatten_results_dict(evaluator.evaluate() or {})
            for name, value in results.items():
                is_about_missing_boxes = name.startswith("bbox/") and self._tasks == ["segm"]
                # With no detections yet, COCOEvaluator gives NaN where our score is 0.
                is_news = isinstance(value, float | int | np.number) and (np.isfinite(value) or name not in scores)
                if is_news and not is_about_missing_boxes:
                    scores[name] = float(value)
        return scores

    def _checked(self, output: Any) -> Any:
        if not self._tasks:
            return output
        instances, classes = completed(output["instances"]), len(self._recipe.data_metadata.classes)
        require_fitting_head(instances, classes)
        return output | {"instances": instances}

    def _batches(self, val: ValSet, most: int) -> Iterator[tuple[Request, list[Sample]]]:
        """Only images of one size share a batch: padding to a neighbour's size would change an image's detections."""
        by_size = defaultdict(list)
        for index, size in enumerate(val.records.images.size.tolist()):
            by_size[tuple(size)].append(index)
        batches = [same[start : start + most] for same in by_size.values() for start in range(0, len(same), most)]
        requests = [Request(images, images) for images in batches[comm.get_rank() :: comm.get_world_size()]]
        return zip(requests, load_batches(val.records, self._mapper, requests, self._processes), strict=True)

    def _scorer(self, val: ValSet) -> Scorer:
        if val.name not in self._scorers:
            self._scorers[val.name] = scorer_for(val, self._recipe)
        return self._scorers[val.name]

    def _other_evaluators(self, val: ValSet) -> list[DatasetEvaluator]:
        recipe, name = self._recipe, metadata.val_name(val.name)
        evaluators = []
        if (target := recipe.job.evaluation.evaluator) or recipe.has_evaluator:
            folder = f"{self._scratch.name}/{[other.name for other in self._sets].index(val.name)}"
            if self._tasks:
                publish_truth(val, name, folder, shapes=set(self._tasks) != {"bbox"})
            own = _call(target, recipe, name, folder) if target else recipe.build_evaluator(name, folder)
            evaluators.append(DatasetEvaluators(own) if isinstance(own, list | tuple) else own)
        return evaluators


def scorer_for(val: ValSet, recipe: Recipe) -> Scorer:
    settings, tasks = recipe.job.evaluation, object_tasks(recipe.tasks)
    groups = frequency_groups(np.array(recipe.data_metadata.images_per_class), settings.frequency_bounds)
    most = recipe.max_detections
    if val.lvis and not settings.max_detections and val.records.objects_per_image().max() <= LVIS_LIMIT:
        most = None  # its own limit is enough, and is that of published scores
    return Scorer(val, tasks, groups, recipe.oks_sigmas, most)


def of_labelled_classes(detections: Detections, val: ValSet) -> Detections:
    """Less those that can be neither right nor wrong. LVIS's scoring has its own rule for them."""
    if val.lvis or not val.records.has_unlabelled:
        return detections
    images, labels = detections.rows[:, [0, 6]].astype(int).T
    return detections[~val.records.unlabelled()[images, labels]]


def _call(target: Target, recipe: Recipe, dataset_name: str, folder: str) -> Any:
    try:
        return targets.call(target, recipe.cfg, dataset_name, output_folder=folder, output_dir=folder)
    except InputError as error:
        raise InputError(f"evaluation.evaluator is called as f(cfg, dataset_name), and {error}") from error
