"""Reads out of a project's own training loader which images it draws, and how often."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from detectron2.data.samplers import RepeatFactorTrainingSampler

from raydet.data.records import Records
from raydet.utils import downloads, private


@dataclass(frozen=True)
class OwnSampling:
    """How a project's `build_train_loader` departs from the stock one."""

    factors: np.ndarray | None = None  # for each of the job's training images; 0 for one that it never draws
    has_own_repeats: bool = False  # its sampler's factors take the place of the config's repeat threshold
    notes: list[str] = field(default_factory=list)


def read_sampling(listed: Any, sampler: Any, records: Records, repeat_threshold: float) -> OwnSampling:
    """`listed` are the dataset dicts in the loader, and `sampler` is one of detectron2's, or None."""
    dicts = [listed[index] for index in range(len(listed))]
    if not all(isinstance(record, dict) and "file_name" in record for record in dicts):
        return OwnSampling()
    draws = private.draws_per_pass(sampler, len(dicts))
    has_own_repeats = isinstance(sampler, RepeatFactorTrainingSampler)
    if has_own_repeats and _are_stock(draws, dicts, repeat_threshold):
        draws, has_own_repeats = np.ones(len(dicts)), False  # the job's `sampling` makes these

    by_file: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index in range(len(records)):
        image_id = records.images.extra.fields(index).get("image_id")
        by_file[downloads.path_of(records.file(index))][repr(image_id)].append(index)
    factors, unknown, relabelled = np.zeros(len(records)), 0, 0
    for record, count in zip(dicts, draws, strict=True):
        file = os.fspath(record["file_name"])
        by_id = by_file.get(file) or by_file.get(os.path.abspath(file))
        if not by_id:
            unknown += 1
            continue
        indices = by_id.get(repr(record.get("image_id"))) or next(iter(by_id.values()))
        factors[indices] += count / len(indices)
        relabelled += len(record.get("annotations", ())) != len(records.rows(indices[0]))

    notes = []
    if unknown:
        notes.append(f"build_train_loader lists {unknown:,} images that are not in data.train, and they are not used.")
    if relabelled:
        notes.append(
            f"build_train_loader changes the annotations of {relabelled:,} images, and those changes are not used. "
            "Make them in the mapper, or where the set is registered."
        )
    if not factors.any() or np.allclose(factors, 1):
        return OwnSampling(None, has_own_repeats, notes)
    if not factors.all():
        notes.append(f"build_train_loader chooses {np.count_nonzero(factors):,} of the {len(factors):,} images.")
    if factors.max() > 1:
        notes.append(f"build_train_loader repeats images up to {factors.max():.3g} times in a pass.")
    return OwnSampling(factors, has_own_repeats, notes)


def _are_stock(draws: np.ndarray, dicts: list[dict[str, Any]], repeat_threshold: float) -> bool:
    if not repeat_threshold or "annotations" not in dicts[0]:
        return False
    stock = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(dicts, repeat_threshold)
    return bool(np.allclose(draws, stock.numpy(), rtol=1e-4))
