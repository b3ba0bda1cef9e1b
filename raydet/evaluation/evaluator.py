"""Runs a model over the validation sets, on all ranks, and scores it on rank 0."""

import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from torch import nn

from raydet.data import metadata
from raydet.data.loader import Mapper, Request, Sample, load_batches
from raydet.data.validation import ValSet
from raydet.evaluation.intervals import Interval, ap_interval
from raydet.evaluation.marks import marks_by_set
from raydet.evaluation.rotated_evaluators import as_expected_by, scores_rotated_boxes
from raydet.evaluation.rules import ScoringRules
from raydet.evaluation.scoring import Detections, Scored, Scorer
from raydet.evaluation.segmentation import MapScorer, ScoredMaps
from raydet.evaluation.thresholds import Thresholds, class_thresholds
from raydet.evaluation.truth_file import publish_truth
from raydet.job.metrics import SEEN_IMAGES_LEFT_OUT
from raydet.model import class_prior
from raydet.model.outputs import completed, require_fitting_head, without_limits
from raydet.model.speed import tuning
from raydet.tasks import TASKS, label_map_tasks, object_tasks, shape_tasks
from raydet.utils import distributed
from raydet.utils.memory import in_batches_that_fit

_FIXED_PER_CLASS, _FIXED_PER_IMAGE, _FIXED_FLOOR = 10_000, 1000, 0.001
_TASK_NAME = re.compile(r"\b(bbox|segm|sem_seg|panoptic_seg)/")


@dataclass(frozen=True)
class Evaluation:
    """What one evaluation gave. Only rank 0's has anything in it."""

    scores: dict[str, float] = field(default_factory=dict)
    sets: tuple[Scored, ...] = ()
    maps: tuple[ScoredMaps, ...] = ()

    @cached_property
    def thresholds(self) -> Thresholds:
        return class_thresholds(self.sets)

    @cached_property
    def interval(self) -> Interval | None:
        """Of the main task's AP."""
        if not self.sets:
            return None
        return ap_interval([scored.matches for scored in self.sets], counts_by_class(self.sets))


@dataclass(frozen=True)
class Outcome:
    """An evaluation without its scorers, so that it can leave its process."""

    scores: dict[str, float]
    detections: tuple[Detections, ...]
    maps: tuple[ScoredMaps, ...]

    @classmethod
    def of(cls, evaluation: Evaluation) -> "Outcome":
        detections = tuple(scored.detections for scored in evaluation.sets)
        return cls(evaluation.scores, detections, evaluation.maps)

    def on(self, sets: Sequence[ValSet], rules: ScoringRules) -> Evaluation:
        """The evaluation again, given what it was of."""
        pairs = zip(sets, self.detections, strict=False)
        scored = tuple(Scored(rules.scorer(val), detections, rules.main_task) for val, detections in pairs)
        return Evaluation(self.scores, scored, self.maps)


def counts_by_class(sets: Sequence[Scored]) -> bool:
    """Whether each class counts once in the mean over the sets, however many of them label it."""
    return len(sets) > 1 and any(scored.scorer.val.records.has_unlabelled for scored in sets)


@dataclass
class Evaluator:
    """Batches are fixed before they are shared out, so scores do not depend on the number of ranks.

    Args:
        sets: The validation sets.
        rules: What they are scored by.
        mapper: Makes the model's input of a record.
        batch_size_for: How many images a model takes at once.
        max_detections: The model's limit for an image, where that is not the config's own.
        tiled: Wraps a model so that it takes whole images in tiles, where the job has `tiling`.
        test_augmented: Wraps a model as TEST.AUG asks, where that is on.
        other_evaluator: Makes the job's or the project's own evaluator, given a set's name and a folder to write to.
        loader_processes: For loading the images.
    """

    sets: Sequence[ValSet]
    rules: ScoringRules
    mapper: Mapper
    _: KW_ONLY
    batch_size_for: Callable[[nn.Module], int]
    max_detections: int | None = None
    tiled: Callable[[nn.Module], nn.Module] | None = None
    test_augmented: Callable[[nn.Module], nn.Module] | None = None
    other_evaluator: Callable[[str, str], DatasetEvaluator] | None = None
    loader_processes: int = 0

    def __post_init__(self) -> None:
        self._tasks = object_tasks(self.rules.tasks)
        self._scratch = tempfile.TemporaryDirectory(prefix="raydet-")

    @cached_property
    def _scorers(self) -> dict[str, Scorer]:
        """By set. Only rank 0 asks for them."""
        return {val.name: self.rules.scorer(val) for val in self.sets}

    def __call__(self, model: nn.Module, is_final: bool = False) -> Evaluation:
        """The scores are the mean over the sets, and with several sets each one's under its name too.

        The final evaluation adds the main AP's interval. With TEST.AUG it adds scores such as `bbox_TTA/AP`, and with
        a class prior `bbox/AP_fixed`.
        """
        model.eval()
        prior = self.rules.settings.class_prior
        evaluate = partial(self._with_class_prior, model, self.batch_size_for(model))
        name = f"{self.rules.main_task}/AP"
        if prior == "auto":
            found = class_prior.search(evaluate, lambda tried: distributed.from_rank_zero(tried.scores.get(name, 0)))
        else:
            found = evaluate(prior)
        if not is_final:
            return found
        scores = dict(found.scores)
        with class_prior.corrected(model, self.rules.data_metadata.images_per_class, scores.get("class_prior", 0)):
            if self.test_augmented:
                augmented = self._evaluation(self.test_augmented(model).eval(), 1).scores
                scores = {_TASK_NAME.sub(r"\1_TTA/", key, count=1): augmented[key] for key in augmented} | scores
            if prior and not self.tiled:
                scores |= self._fixed_ap(model)
        # An evaluator of the user's may have put its own AP in the place of ours.
        if found.interval and math.isclose(found.interval.value, scores[name], abs_tol=0.01):
            scores |= {f"{name}/low": min(found.interval.low, scores[name])}
            scores |= {f"{name}/high": max(found.interval.high, scores[name])}
        return replace(found, scores=scores)

    def _with_class_prior(self, model: nn.Module, batch_size: int, strength: float) -> Evaluation:
        """Where the job has a class prior, its `strength` stands beside the scores, on every rank."""
        with class_prior.corrected(model, self.rules.data_metadata.images_per_class, strength):
            found = self._evaluation(model, batch_size)
        if self.rules.settings.class_prior:
            found.scores["class_prior"] = strength
        return found

    def _evaluation(self, model: nn.Module, batch_size: int) -> Evaluation:
        model = self.tiled(model) if self.tiled else model
        parts = []
        for val in self.sets:
            with metadata.under_its_own_name(val) if self.other_evaluator else nullcontext("") as name:
                parts.append(self._evaluate(model, val, name, batch_size))
        sets = tuple(scored for part in parts for scored in part.sets)
        by_set = {val.name: part.scores for val, part in zip(self.sets, parts, strict=True)}
        marks = marks_by_set(self.sets, sets) if comm.is_main_process() else {}
        for name, own in marks.items():
            by_set[name] |= own
        by_metric = defaultdict(list)
        for scores in by_set.values():
            for name, value in scores.items():
                by_metric[name].append(value)
        means = {name: fmean(values) for name, values in by_metric.items()}
        if SEEN_IMAGES_LEFT_OUT in means:
            means[SEEN_IMAGES_LEFT_OUT] = sum(by_metric[SEEN_IMAGES_LEFT_OUT])
        if counts_by_class(sets):
            for name in sets[0].scorer.by_class:
                by_class = np.ma.masked_less([scored.scorer.by_class[name] for scored in sets], 0)
                means[name] = float(by_class.mean(0).mean())
        if len(by_set) > 1:
            means |= flatten_results_dict(by_set)
        return Evaluation(means, sets, tuple(maps for part in parts for maps in part.maps))

    def _evaluate(self, model: nn.Module, val: ValSet, catalog_name: str, batch_size: int) -> Evaluation:
        with distributed.sync_errors():
            maps = MapScorer(val, self.rules.data_metadata) if label_map_tasks(self.rules.tasks) else None
            others = self._other_evaluators(val, catalog_name)
            for evaluator in others:
                evaluator.reset()
        detections = self._detect(model, val, batch_size, maps, others)
        scores: dict[str, float] = {}
        sets: tuple[Scored, ...] = ()
        with distributed.sync_errors():
            if self._tasks and comm.is_main_process():
                scored = Scored(self._scorers[val.name], detections, self.rules.main_task)
                sets, scores = (scored,), scored.scorer.score(detections) | scored.scores_by_source()
        scored_maps = maps.finish() if maps else None
        if scored_maps:
            scores |= scored_maps.scores
        for evaluator in others:
            with distributed.sync_errors():
                results = flatten_results_dict(evaluator.evaluate() or {})
            for name, value in results.items():
                # With no detections yet, COCOEvaluator gives NaN where our score is 0.
                is_news = isinstance(value, float | int | np.number) and (np.isfinite(value) or name not in scores)
                if is_news and not self._only_we_can_score(name.partition("/")[0], sets):
                    scores[name] = float(value)
        return Evaluation(scores, sets, (scored_maps,) if scored_maps else ())

    def _only_we_can_score(self, task: str, sets: Sequence[Scored]) -> bool:
        known = TASKS.get(task)
        return bool(known and any(known.misleads_other_evaluators(scored.scorer) for scored in sets))

    def _detect(
        self,
        model: nn.Module,
        val: ValSet,
        batch_size: int,
        maps: MapScorer | None = None,
        others: Sequence[DatasetEvaluator] = (),
    ) -> Detections:
        """Rank 0 gets those of all the ranks. `maps` and the `others` are shown this rank's outputs."""
        found = {}
        with distributed.sync_errors(), torch.no_grad():
            for request, batch in self._batches(val, batch_size):
                with tuning.inferring_in(self.rules.settings.precision, model):
                    own_outputs = in_batches_that_fit(model, batch)
                outputs = [self._checked(output) for output in own_outputs]
                for index, output in zip(request.images, outputs, strict=True):
                    if maps:
                        maps.add(index, output)
                    if self._tasks:
                        found[index] = Detections.of(output["instances"], index)
                for evaluator in others:
                    evaluator.process(batch, list(map(partial(as_expected_by, evaluator), own_outputs, outputs)))
        gathered = {index: part for rank in distributed.to_rank_zero(found) for index, part in rank.items()}
        return of_labelled_classes(Detections.join([gathered[index] for index in sorted(gathered)]), val)

    def _fixed_ap(self, model: nn.Module) -> dict[str, float]:
        """Box AP with a limit for each class over the set, and not for each image (Dave et al., arXiv 2102.01066)."""
        with without_limits(model, _FIXED_PER_IMAGE, _FIXED_FLOOR):
            found = [self._detect(model, val, self.batch_size_for(model)) for val in self.sets]
        if not comm.is_main_process():
            return {}
        by_set = []
        for val, detections in zip(self.sets, found, strict=True):
            rows = detections.rows[np.lexsort((-detections.rows[:, 5], detections.rows[:, 6]))]
            rank_in_class = np.arange(len(rows)) - np.searchsorted(rows[:, 6], rows[:, 6])
            most = max(_FIXED_PER_IMAGE, self.max_detections or 0)
            scorer = Scorer(val, ["bbox"], self._scorers[val.name].groups.tolist(), most=most)
            by_set.append(scorer.score(Detections(rows[rank_in_class < _FIXED_PER_CLASS]))["bbox/AP"])
        return {"bbox/AP_fixed": fmean(by_set)}

    def _checked(self, output: Any) -> Any:
        if not self._tasks:
            return output
        instances, classes = completed(output["instances"]), len(self.rules.data_metadata.classes)
        require_fitting_head(instances, classes)
        return output | {"instances": instances}

    def _batches(self, val: ValSet, most: int) -> Iterator[tuple[Request, list[Sample]]]:
        """Only images of one size share a batch: padding to a neighbour's size would change an image's detections."""
        by_size = defaultdict(list)
        for index, size in enumerate(val.records.images.size.tolist()):
            by_size[tuple(size)].append(index)
        batches = [same[start : start + most] for same in by_size.values() for start in range(0, len(same), most)]
        requests = [Request(images, images) for images in batches[comm.get_rank() :: comm.get_world_size()]]
        return zip(requests, load_batches(val.records, self.mapper, requests, self.loader_processes), strict=True)

    def _other_evaluators(self, val: ValSet, name: str) -> list[DatasetEvaluator]:
        if not self.other_evaluator:
            return []
        folder = f"{self._scratch.name}/{[other.name for other in self.sets].index(val.name)}"
        build = self.other_evaluator

        def on_truth(has_five_numbers: bool) -> DatasetEvaluator:
            if self._tasks:
                publish_truth(val, name, folder, bool(shape_tasks(self.rules.tasks)), has_five_numbers)
            built = build(name, folder)
            return DatasetEvaluators(built) if isinstance(built, list | tuple) else built

        evaluator = on_truth(False)  # it reads the file as it is built, and only then is its kind known
        return [on_truth(True) if scores_rotated_boxes(evaluator) else evaluator]


def of_labelled_classes(detections: Detections, val: ValSet) -> Detections:
    """Less those that can be neither right nor wrong. LVIS's scoring has its own rule for them."""
    if val.lvis or not val.records.has_unlabelled:
        return detections
    images, labels = detections.rows[:, [0, 6]].astype(int).T
    return detections[~val.records.unlabelled()[images, labels]]
