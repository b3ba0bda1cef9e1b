"""A sampler that starts on the images with the fewest objects, and lets the others in as the run goes on."""

import math

import numpy as np

import raydet


class Curriculum(raydet.Sampler):
    """`start` is the share of the images that the first step draws from. After `ramp_steps`, it is all of them."""

    def __init__(self, dataset, weights, batch_size, seed, start=0.25, ramp_steps=1000):
        self.easiest_first = np.argsort([len(record["annotations"]) for record in dataset], kind="stable")
        self.weights = weights
        self.batch_size = batch_size
        self.seed = seed
        self.start = start
        self.ramp_steps = ramp_steps

    def images(self, step):
        share = np.interp(step, [1, self.ramp_steps], [self.start, 1])
        pool = self.easiest_first[: math.ceil(share * len(self.easiest_first))]
        chances = self.weights[pool] / self.weights[pool].sum()
        return np.random.default_rng([self.seed, step]).choice(pool, self.batch_size, p=chances)
