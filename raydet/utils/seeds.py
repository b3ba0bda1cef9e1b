"""Randomness is derived, not carried: each use draws from a function of the job's seed and its place in the run."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    """These numbers decide every run's batches: changing one would break the resume of stored runs."""

    PASS = 1
    AUGMENTATION = 2
    SIZE = 3
    STEP = 4
    VALIDATION = 5
    WEIGHTS = 6
    AUGMENT = 7
    PROJECT = 8


def generator(seed: int, stream: Stream, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *place)))


def derive(seed: int, stream: Stream, *place: int, count: int = 1) -> list[int]:
    return list(np.random.SeedSequence(seed, spawn_key=(stream, *place)).generate_state(count).tolist())


def seed_all(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the global generators for a block, and leaves them as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[device] if device is not None and device.type == "cuda" else []):
        seed_all(seed, device)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
