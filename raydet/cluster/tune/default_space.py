"""What a sweep tries where its job has no space: the choices that matter for rare classes and several sources."""

from typing import Any

import numpy as np
import torch

from raydet.config.builder import Builder
from raydet.data.long_tail import is_long_tailed
from raydet.data.records import Records
from raydet.data.sampling.image_weights import class_frequencies
from raydet.data.sampling.user_sampler import uses_weights
from raydet.job.schema import Job
from raydet.model.losses.convert import has_batched_class_loss, use_batched_losses

_LEAST_FACTOR = 1.2  # a class that is repeated less often than this hardly is


def can_be_balanced(job: Job, builder: Builder) -> bool:
    """Whether the job's model can train with `class_loss: balanced`."""
    model = builder.build_model(torch.device("cpu"), may_download=True)
    use_batched_losses(model, job.training.batched_losses)
    return has_batched_class_loss(model)


def default_space(job: Job, train: Records, can_balance: bool) -> dict[str, list[Any]]:
    """The choices that can matter for this data. The job's own value is the first of each. `job` is resolved.

    `can_balance` adds the class loss to them.
    """
    space: dict[str, list[Any]] = {"sampling.repeat_threshold": _thresholds(job, train)}
    if len(np.unique(train.images.source)) > 1:
        rules = [False, True, "equal"] if len(train.sources) > 2 else [False, "equal"]  # for two, `true` is `equal`
        balance = job.sampling.balance or False
        space["sampling.balance"] = [balance, *(rule for rule in rules if rule != balance)]
    if not uses_weights(job.sampling.sampler):
        space.clear()
    if is_long_tailed(train):
        listed = [entry.model_dump(mode="json", exclude_defaults=True) for entry in job.augment]
        without = [entry for entry in listed if entry["target"] != "paste_rare"]
        space["augment"] = [listed, without if without != listed else [*listed, {"target": "paste_rare"}]]
        if can_balance:
            space["training.class_loss"] = list(dict.fromkeys([job.training.class_loss, "plain", "balanced"]))
    return {key: choices for key, choices in space.items() if len(choices) > 1}


def _thresholds(job: Job, train: Records) -> list[float]:
    """Up to three that repeat different sets of classes, beside the job's own."""
    frequencies = class_frequencies(train, job.sampling.repeat_by)
    frequencies = frequencies[frequencies > 0]
    quantiles = np.quantile(frequencies, [0.5, 0.75]).tolist() if len(frequencies) else []
    by_repeated: dict[int, float] = {}
    for threshold in [job.sampling.repeat_threshold or 0, 0, *(float(f"{value:.2g}") for value in quantiles)]:
        by_repeated.setdefault(int(np.count_nonzero(threshold >= _LEAST_FACTOR**2 * frequencies)), threshold)
    return list(by_repeated.values())
