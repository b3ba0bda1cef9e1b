"""Looks into a project's loader: whether raydet's own can give the same batches, and from what."""

import operator
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from detectron2.data import DatasetFromList, DatasetMapper, MapDataset, samplers
from detectron2.data.build import trivial_batch_collator
from detectron2.data.common import AspectRatioGroupedDataset, ToIterableDataset
from detectron2.data.samplers import RepeatFactorTrainingSampler
from torch.utils.data import DataLoader

from raydet.data.loader import Mapper, Sample
from raydet.data.records import Records
from raydet.data.transforms.mapper import FastMapper
from raydet.utils import downloads, private

# The layers of what `build_detection_train_loader` returns, from the outside, with and without grouping by shape.
_PLAIN_LAYERS = (AspectRatioGroupedDataset, DataLoader, ToIterableDataset)
_PLAIN_SAMPLERS = (samplers.TrainingSampler, RepeatFactorTrainingSampler, samplers.RandomSubsetTrainingSampler)


@dataclass(frozen=True)
class OwnSampling:
    """Which images a plain loader of a project's draws, and how often."""

    factors: np.ndarray | None = None  # for each of the job's training images; 0 for one that it never draws
    has_own_repeats: bool = False  # its sampler's factors take the place of the config's repeat threshold


def mapper_of(loader: Any) -> Mapper | None:
    """What its `MapDataset`s do to one record. None if it shows none."""
    mappers = [mapper for layer in reversed(list(_layers(loader))) for mapper in private.mappers_in(layer)]
    if len(mappers) > 1:
        return partial(_in_turn, mappers)
    if mappers and type(mappers[0]) is DatasetMapper:
        mappers[0].__class__ = FastMapper
    return mappers[0] if mappers else None


def inner_parts(loader: Any) -> list[Any]:
    """The datasets, samplers and mappers in it."""
    _, *layers = _layers(loader)
    samplers = [layer.sampler for layer in layers if isinstance(layer, ToIterableDataset)]
    return [*layers, *samplers, *(mapper for layer in layers for mapper in private.mappers_in(layer))]


def _in_turn(mappers: list[Mapper], record: Sample) -> Sample:
    return reduce(lambda sample, mapper: mapper(sample), mappers, record)


def _layers(loader: Any) -> Iterator[Any]:
    while loader is not None:
        yield loader
        loader = private.inner_dataset(loader)


def plain_sampling(loader: Any, batch_size: int, records: Records, repeat_threshold: float) -> OwnSampling | None:
    """None unless the loader is detectron2's own, over the job's records as they are, in batches of the job's size."""
    *layers, listed = _layers(loader)
    outer = _PLAIN_LAYERS if type(loader) is AspectRatioGroupedDataset else _PLAIN_LAYERS[1:]
    kinds = tuple(map(type, layers))
    if kinds[: len(outer)] != outer or set(kinds[len(outer) :]) != {MapDataset}:
        return None
    *_, data_loader, iterable = layers[: len(outer)]
    collate, sampler = data_loader.collate_fn, iterable.sampler
    is_plain = (
        (collate is trivial_batch_collator or isinstance(collate, operator.itemgetter))
        and type(sampler) in _PLAIN_SAMPLERS
        and private.shuffles(sampler)
        and type(listed) in (DatasetFromList, list)
        and loader.batch_size == batch_size
    )
    if not is_plain:
        return None
    return _read_sampling([listed[index] for index in range(len(listed))], sampler, records, repeat_threshold)


def _read_sampling(dicts: list[Any], sampler: Any, records: Records, repeat_threshold: float) -> OwnSampling | None:
    """None if the loader has added or changed a record."""
    if not all(isinstance(record, dict) and "file_name" in record for record in dicts):
        return None
    draws = private.draws_per_pass(sampler, len(dicts))
    has_own_repeats = isinstance(sampler, RepeatFactorTrainingSampler)
    if has_own_repeats and _are_stock(draws, dicts, repeat_threshold):
        draws, has_own_repeats = np.ones(len(dicts)), False  # the job's `sampling` makes these

    by_file: dict[str, list[int]] = defaultdict(list)
    for index in range(len(records)):
        by_file[downloads.path_of(records.file(index))].append(index)
    factors = np.zeros(len(records))
    for record, count in zip(dicts, draws, strict=True):
        candidates = by_file.get(os.fspath(record["file_name"]), ())
        indices = [index for index in candidates if _are_equal(records[index], record)]
        if not indices:
            return None
        factors[indices] += count / len(indices)
    return OwnSampling(None if np.allclose(factors, 1) else factors, has_own_repeats)


def _are_equal(ours: Sample, theirs: Sample) -> bool:
    try:
        return ours == theirs
    except ValueError:  # they hold arrays
        return repr(ours) == repr(theirs)


def _are_stock(draws: np.ndarray, dicts: list[dict[str, Any]], repeat_threshold: float) -> bool:
    if not repeat_threshold or "annotations" not in dicts[0]:
        return False
    stock = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(dicts, repeat_threshold)
    return bool(np.allclose(draws, stock.numpy(), rtol=1e-4))
