"""Samplers of a user's, sound and faulty, for the 16 drawn images and a batch of 4."""

import random

import numpy as np
import torch
from detectron2.utils import comm


class Phases:
    """Gives one batch before the step `switch`, and another from then on."""

    def __init__(self, first=(0, 1, 2, 3), then=None, switch=1_000_000):
        self.first = first
        self.then = then or first
        self.switch = switch

    def images(self, step):
        return self.first if step < self.switch else self.then


class InTurn:
    """Each source has every other step."""

    def images(self, step):
        return range(12, 16) if step % 2 else range(4)


class GlobalGenerators:
    def __init__(self, dataset):
        self.pool = torch.tensor(random.sample(range(len(dataset)), 10))

    def images(self, step):
        return self.pool[torch.randperm(10)[:4]]


class Stateful:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def images(self, step):
        return self.generator.choice(16, 4)


class Unseeded:
    def images(self, step):
        return np.random.default_rng().choice(16, 4)


class ByRank:
    def images(self, step):
        return [comm.get_rank()] * 4
