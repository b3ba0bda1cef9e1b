"""Code of a user's that goes wrong."""

import os
import time
from pathlib import Path

import torch
from detectron2.data import DatasetMapper
from detectron2.engine import HookBase
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage


class FailsInTraining(DatasetEvaluator):
    """It passes the dry run, and then fails on rank 0 alone."""

    def __init__(self, cfg, dataset_name):
        pass

    def evaluate(self):
        if get_event_storage().iter and comm.is_main_process():
            raise KeyError("a mistake in an evaluator")


class FailOnRank(HookBase):
    def __init__(self, step, rank=0):
        self._when = step, rank

    def after_step(self):
        if (self.trainer.iter + 1, comm.get_rank()) == self._when:
            raise KeyError("a mistake in a hook")


class FailInForward(HookBase):
    """Fails once BatchNorm's statistics and the loss normaliser have already moved."""

    def __init__(self, step):
        self._step = step

    def before_train(self):
        self.trainer.model.register_forward_hook(self._fail)

    def _fail(self, model, inputs, losses):
        if torch.is_grad_enabled() and self.trainer.iter + 1 == self._step:
            raise KeyError("a mistake in a model")


class MoveFolder(HookBase):
    def __init__(self, cfg, step):
        self._folder, self._step = cfg.OUTPUT_DIR, step

    def after_step(self):
        if self.trainer.iter + 1 == self._step:
            os.rename(self._folder, f"{self._folder}-moved-{time.time_ns()}")


class BlocksOnce(DatasetMapper):
    def __init__(self, cfg, is_train, marker, call):
        super().__init__(cfg, is_train)
        self._marker, self._calls_left = Path(marker), call

    def __call__(self, record):
        self._calls_left -= 1
        if self._calls_left == 0 and not self._marker.exists():
            self._marker.touch()
            time.sleep(1000)
        return super().__call__(record)


class Outage(HookBase):
    """Sets the test's event from one step to another. Training has to reach the second for it to end."""

    is_down = None

    def __init__(self, steps):
        self._steps = steps

    def after_step(self):
        if self.trainer.iter + 1 in self._steps:
            self.is_down.set() if self.trainer.iter + 1 == self._steps[0] else self.is_down.clear()
