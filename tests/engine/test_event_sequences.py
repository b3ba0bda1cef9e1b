"""Random sequences of mistakes and faults. RAYDET_SEQUENCES sets how many."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import raydet
from raydet.store.checkpoints import Checkpoints
from raydet.store.result import RunResult
from tests.support.jobs import hook, tiny_job

SCORES = {1: 3, 2: 1, 3: 5, 4: 2, 5: 5, 6: 8, 7: 0, 8: 4}
TOY = {"imports": ["tests.support.toy"], "model.overrides.MODEL.META_ARCHITECTURE": "Toy", "loggers": []}


class Events(RuleBasedStateMachine):
    def __init__(self, shapes):
        super().__init__()
        self.shapes, self.storage = shapes, Path(tempfile.mkdtemp(dir=Path.cwd()))
        self.folder = self.storage / "runs/run"
        self.mode, self.steps, self.scored_to = "max", 5, 0
        self.saved, self.best, self.kept = 0, None, set()  # what should be on disk; the last two by their steps

    def train(self, *hooks, reaches, scores_to):
        scoring = hook("Scores", by_step=[[step, SCORES[step % 8 + 1]] for step in range(1, self.steps + 1)])
        overrides = {"training.steps": self.steps, "evaluation.best": {"metric": "score", "mode": self.mode}}
        job = tiny_job(self.shapes, self.storage, TOY | overrides | {"hooks": [scoring, *hooks], "checkpoint.every": 3})
        with suppress(KeyError, KeyboardInterrupt):
            raydet.train(job)
        if self.best and self.best[0] != self.mode:
            self.kept.add(self.best[1])
            self.best = None
        sign = 1 if self.mode == "max" else -1
        for step in range(self.scored_to + 1, scores_to + 1):
            if not self.best or sign * SCORES[step % 8 + 1] > sign * SCORES[self.best[1] % 8 + 1]:
                self.best = self.mode, step
        self.saved, self.scored_to = reaches, scores_to

    def ahead(self, by):
        self.steps = max(self.steps, self.saved + by + 2)
        return self.saved + by

    @rule(by=st.integers(1, 3))
    def a_hook_fails(self, by):
        step = self.ahead(by)
        self.train({"target": "tests.support.faults:FailOnRank", "step": step}, reaches=step, scores_to=step - 1)

    @rule(by=st.integers(1, 3), name=st.sampled_from(["SIGINT", "SIGHUP", "SIGTERM"]))
    def a_signal_comes(self, by, name):
        step = self.ahead(by)
        self.train(hook("Signal", step=step, name=name), reaches=step + 1, scores_to=step + 1)

    @rule()
    def the_folder_is_moved_and_the_run_finishes(self):
        step = self.ahead(1)
        self.train(
            {"target": "tests.support.faults:MoveFolder", "step": step}, reaches=self.steps, scores_to=self.steps
        )

    @rule()
    def the_metric_is_changed(self):
        self.mode = "min" if self.mode == "max" else "max"

    @precondition(lambda self: self.saved)
    @rule()
    def the_checkpoints_are_deleted_and_put_back(self):
        shutil.move(self.folder / "checkpoints", self.storage / "elsewhere")
        self.steps += 1
        try:
            self.train(reaches=None, scores_to=None)
        except raydet.InputError:
            shutil.move(self.storage / "elsewhere", self.folder / "checkpoints")

    @invariant()
    def no_saved_step_is_lost(self):
        assert Checkpoints(str(self.folder)).newest_step() == self.saved

    @invariant()
    def the_best_weights_are_on_disk_and_are_what_the_result_says(self):
        result, file = RunResult.read(str(self.folder)), self.folder / "model_best.pth"
        on_disk = torch.load(file)["raydet"]["step"] if file.exists() else None
        assert on_disk == (result and result.best and result.best.step) == (self.best and self.best[1])
        assert self.kept <= {torch.load(file)["raydet"]["step"] for file in self.storage.rglob("model_best*.pth")}


def test_no_sequence_of_events_loses_a_step_or_the_best_weights(shapes):
    count = int(os.environ.get("RAYDET_SEQUENCES", 8))
    run_state_machine_as_test(lambda: Events(shapes), settings=settings(max_examples=count, stateful_step_count=7))
