"""Sweeps whose runs are drawn and not trained. The budget, the race and the verdict are a real sweep's."""

import math
import re
from collections import deque
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from raydet.cluster.tune.budget import SEARCH_SHARE, Budget
from raydet.cluster.tune.confirmation import Confirmer
from raydet.evaluation.selection import SPLITS, held_out_gain
from raydet.reporting.conclusion import verdict_of
from raydet.store.sweep import SweepResult, Trial

STEPS = 100
KEY = "training.lr"  # its value is the setting's number


@dataclass
class World:
    """Setting 0 is the job's own. All noises are standard deviations, and that of a run alone is 1."""

    means: list
    image_luck: float = 0  # of a setting on the validation images, which is the same with every seed
    seed_luck: float = 0  # of a seed, which is the same for every setting
    run_luck: list = field(default_factory=list)  # for each setting, in place of 1
    evaluations: list = field(default_factory=list)  # for each setting. Each has a noise of 1 of its own.
    diverges: float = 0  # the chance of that, for each run
    has_job_in_space: bool = True


class SimulatedSweep:
    def __init__(self, world, random, mode="max", metric="bbox/AP"):
        self._world, self._random = world, random
        self._on_the_images = [self._noise(world.image_luck) for _ in world.means]
        self._of_the_seeds = random.normal(0, world.seed_luck, 1000)
        self._untried = deque(random.permutation(len(world.means)).tolist())
        if not world.has_job_in_space:
            self._untried.remove(0)
        self.state = SweepResult("", metric, mode, {}, own_values={KEY: 0}, length=STEPS)

    def _noise(self, size):
        """An error of the score on all the images, and half the gap between two halves for each split."""
        return self._random.normal(0, size, 1 + SPLITS)

    def run(self, budget=math.inf, confirm=0, concurrency=1):
        """Goes on from where it is, and returns the verdict."""
        state, limits = self.state, Budget(STEPS, budget, search_share=SEARCH_SHARE, takes_leftovers=not confirm)
        self._search(limits)
        self._confirm(limits, confirm, concurrency)
        while state.untried and limits.has_leftovers(state, STEPS):
            self._search(limits)
            self._confirm(limits, confirm, concurrency)
        return verdict_of(state, confirm) if state.best else None

    def _search(self, limits):
        while self._untried and limits.can_search(self.state, trial := self._new({KEY: self._untried[0]})):
            self._untried.popleft()
            self.state.trials.append(trial)
            self._train(trial)
        self.state.untried = len(self._untried)

    def _confirm(self, limits, confirm, concurrency):
        state = self.state
        confirmer, running = Confirmer(state, 0, confirm), deque()
        while True:
            values = confirmer.propose() if len(running) < concurrency else None
            if values and limits.can_pay(state, trial := self._new(values)):
                state.confirmation.append(trial)
                running.append(trial)
            elif running:
                self._train(running.popleft())
            else:
                return

    def _new(self, values):
        name = f"run-{len(self.state.runs)}"
        return Trial(name, values, name, length=STEPS, is_own=not values.get(KEY))

    def _train(self, trial):
        world, number = self._world, trial.values.get(KEY, 0)
        if self._random.random() < world.diverges:
            trial.status, trial.step = "failed", STEPS // 2
            return
        errors = self._on_the_images[number] + self._noise(world.run_luck[number] if world.run_luck else 1)
        score = world.means[number] + self._of_the_seeds[trial.values.get("seed", 0)] + errors[0]
        trial.status, trial.step, trial.score, trial.fair_score = "finished", STEPS, score, score
        trial.half_gaps, trial.image_groups = (2 * errors[1:]).tolist(), 500
        if world.evaluations:
            self._evaluate_often(trial, world.evaluations[number])

    def _evaluate_often(self, trial, times):
        """The checkpoints are equally good, and each image favours some of them."""
        by_part = trial.score + self._random.normal(0, 4, (times, 16))
        firsts = np.array([self._random.permutation(16) < 8 for _ in range(SPLITS)])
        halves = by_part @ np.stack([firsts, ~firsts], 1).reshape(-1, 16).T / 8
        trial.tries = by_part.mean(1).tolist()
        trial.score, trial.fair_score = max(trial.tries), trial.tries[-1] + held_out_gain(halves.tolist())


def outcomes(world, sweeps, budgets=(30,), seed=0, confirms=(), concurrency=1):
    """Shares of the sweeps, and the mean of their trainings. A sweep gets each budget until it has a winner."""
    random, found = np.random.default_rng(seed), []
    best = int(np.argmax(world.means))
    for _ in range(sweeps):
        sweep, is_false = SimulatedSweep(world, random), False
        for budget, confirm in zip_longest(budgets, confirms, fillvalue=0):
            verdict = sweep.run(budget, confirm, concurrency)
            if verdict and verdict.low is not None:
                named = int(re.search(r"lr (\d+)", verdict.text)[1])
                is_false |= not verdict.low <= world.means[named] - world.means[0] <= verdict.high
            if is_better := bool(verdict) and verdict.outcome == "better":
                break
        winner = verdict.values[KEY] if is_better else None
        is_wrong = is_better and world.means[winner] <= world.means[0]
        found.append([winner == best, is_wrong, is_false, sweep.state.steps_trained / STEPS])
    return dict(
        zip(("best named", "false winner", "false bound", "trainings"), np.mean(found, 0).tolist(), strict=True)
    )


ONE_AHEAD = World([30] * 11 + [32])
# Each with the options of `outcomes`.
NO_WINNER = {
    "12 equal settings": (World([30] * 12), {}),
    "luck on the images as large as the seeds'": (World([30] * 12, image_luck=1), {}),
    "2 evaluations for the job and 20 for the others": (World([30] * 12, evaluations=[2] + [20] * 11), {}),
    "one run in five diverges": (World([30] * 12, diverges=0.2), {}),
    "a seed moves all settings alike": (World([30] * 12, seed_luck=3), {}),
    "one setting is three times as noisy": (World([30] * 12, run_luck=[1] * 11 + [3]), {}),
    "the budget is raised from 10 to 60, by 5": (World([30] * 12), {"budgets": range(10, 61, 5)}),
    "2 equal settings, and the budget is raised from 6 to 40, by 2": (World([30] * 2), {"budgets": range(6, 41, 2)}),
    "confirm is raised from 2 to 10": (World([30] * 12), {"budgets": [math.inf] * 9, "confirms": range(2, 11)}),
}
