"""Runs the `Sampler` that a job names: seeds it, checks its batches, and measures what it draws."""

import inspect
import math
from functools import lru_cache

import numpy as np

from raydet.data.records import Records
from raydet.data.sampling.sampler import Sampler
from raydet.job import targets
from raydet.job.schema import Job, Target
from raydet.utils import distributed, seeds
from raydet.utils.errors import InputError
from raydet.utils.seeds import Stream

_SURVEYED_STEPS = 1000
_STEPS_ASKED_AGAIN = 8
_WINDOW = 100  # steps whose images are mixed in, or replace a bad one
_LEAST_POOL = 4  # images to choose from, or a bad one in the first batch could have no replacement
_PLACE = "sampling.sampler: "


def uses_weights(sampler: Target | None) -> bool:
    """Whether `repeat_threshold` and `balance` can have an effect under this value of `sampling.sampler`."""
    return sampler is None or "weights" in inspect.signature(targets.find(sampler, _PLACE)).parameters


class UserSampler(Sampler):
    """The sampler of a resolved `job`, over the training `records`. `weights` are those that ours would draw by."""

    def __init__(self, job: Job, records: Records, weights: np.ndarray) -> None:
        assert job.sampling.sampler and job.training.batch_size and job.training.steps
        self._target = job.sampling.sampler
        self._name = f"{_PLACE}'{self._target.target}'"
        self._records = records
        self._weights = weights
        self._steps = job.training.steps
        self._seed = job.seed
        self._batch_size = job.training.batch_size
        self._sampler = self._build()
        self._recent_images = lru_cache(2 * _WINDOW)(lambda step: self._ask(self._sampler, step))
        self._recent_counts = lru_cache(2)(self._counts)

    def images(self, step: int) -> list[int]:
        return self._recent_images(step)

    def weights_at(self, step: int) -> np.ndarray:
        """How often each image was drawn in the last whole window of steps, so none appears before its time."""
        last = step if step < _WINDOW else step - step % _WINDOW
        last = max(last, min(math.ceil(_LEAST_POOL / self._batch_size), self._steps))
        return self._recent_counts(range(max(last - _WINDOW, 0) + 1, last + 1))

    def typical_steps(self, count: int) -> list[int]:
        """`count` rising steps, one from each equal part of the run, with the first and the last among them."""
        # Even spacing could fall in with a sampler's own period, such as two sources in turn.
        offsets = np.random.default_rng(0).random(count)
        steps = ((np.arange(count) + offsets) * self._steps / count).astype(int) + 1
        steps[0] = 1
        steps[-1] = self._steps
        return list(steps.tolist())

    def survey(self) -> np.ndarray:
        """Checks the sampler, and returns how often it draws each image. Of a long run, it asks for a sample."""
        if np.ptp(self._weights) and not uses_weights(self._target):
            raise InputError(
                f"{self._name} has no parameter `weights`, so it would ignore the repeat factors or the balance that "
                "the job or its config asks for.\nGive it that parameter, or set sampling.repeat_threshold to 0 and "
                "sampling.balance to false."
            )
        steps = range(1, self._steps + 1) if self._steps <= _SURVEYED_STEPS else self.typical_steps(_SURVEYED_STEPS)
        batches = {step: self.images(step) for step in steps}
        another = self._build()
        for step in [*reversed(steps[:: math.ceil(len(steps) / _STEPS_ASKED_AGAIN)]), steps[-1]]:
            if self._ask(another, step) != batches[step]:
                raise InputError(
                    f"{self._name} gave two different batches for step {step}, so a resume would not be exact.\nKeep "
                    "no state between calls, and draw from np.random.default_rng([seed, step])."
                )
        return np.bincount(np.ravel(list(batches.values())), minlength=len(self._records))

    def require_same_on_all_ranks(self) -> None:
        """Every rank calls this together. It finds what one process cannot show, such as the order of a set."""
        batches = [self.images(step) for step in self.typical_steps(_STEPS_ASKED_AGAIN)]
        if any(theirs != batches for theirs in distributed.from_all_ranks(batches)):
            raise InputError(
                f"{self._name} gives each worker other batches. Return the whole batch whatever the rank, "
                "and sort any set before you draw from it."
            )

    def _counts(self, steps: range) -> np.ndarray:
        return np.bincount(np.ravel([self.images(step) for step in steps]), minlength=len(self._records))

    def _seed_of(self, step: int) -> int:
        """For the global generators, so that a sampler may draw from them. Step 0 is its construction."""
        return seeds.derive(self._seed, Stream.PASS, step)[0]

    def _build(self) -> Sampler:
        offered = {
            "dataset": self._records,
            "classes": self._records.classes,
            "weights": self._weights.copy(),
            "batch_size": self._batch_size,
            "steps": self._steps,
            "seed": self._seed,
        }
        build = targets.find(self._target, _PLACE)
        with targets.blame(f"{self._name} cannot be built"), seeds.seeded(self._seed_of(0)):
            sampler: Sampler = build(**targets.accepted_by(build, offered) | self._target.arguments)
        if not callable(getattr(sampler, "images", None)):
            raise InputError(f"{self._name} has no method `images(step)`. Add one that returns the step's indices.")
        return sampler

    def _ask(self, sampler: Sampler, step: int) -> list[int]:
        with targets.blame(f"{self._name} failed at step {step}"), seeds.seeded(self._seed_of(step)):
            given = sampler.images(step)
            indices = np.asarray(given)
        place = f"{self._name}, at step {step},"
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise InputError(f"{place} gave {given!r:.60}. Return a list of integers, which index `dataset`.")
        if len(indices) != self._batch_size:
            raise InputError(
                f"{place} gave {len(indices)} images, and training.batch_size is {self._batch_size}. "
                "Return the batch of all workers together."
            )
        outside = indices[(indices < 0) | (indices >= len(self._records))]
        if len(outside):
            raise InputError(
                f"{place} gave the index {outside[0]}. Keep to 0 to {len(self._records) - 1}: "
                "`dataset` has only the images that are trained on."
            )
        return list(indices.tolist())
