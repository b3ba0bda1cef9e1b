"""Hooks that watch a run, or do to it what a bad day would."""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
from detectron2.engine import HookBase
from detectron2.utils import comm

from raydet.cluster import ray_versions
from raydet.engine.hooks import put_images


class _Hook(HookBase):
    @property
    def step(self):
        return self.trainer.iter + 1

    @property
    def model(self):
        return getattr(self.trainer.model, "module", self.trainer.model)


class Watch(_Hook):
    """Writes a line to <folder>/<rank>.jsonl for each training batch that reaches the model."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def before_train(self):
        self._folder.mkdir(exist_ok=True)
        self.model.register_forward_pre_hook(self._write)

    def _write(self, model, inputs):
        if torch.is_grad_enabled():
            images = [[Path(item["file_name"]).name, int(item["image"][..., :8].sum())] for item in inputs[0]]
            sizes = [list(item["image"].shape[1:]) for item in inputs[0]]
            line = {"step": self.step, "images": images, "sizes": sizes, "threads": torch.get_num_threads()}
            with (self._folder / f"{comm.get_rank()}.jsonl").open("a") as file:
                print(json.dumps(line | {"local_rank": comm.get_local_rank()}), file=file)


def watched(folder):
    return [json.loads(line) for file in sorted(Path(folder).iterdir()) for line in file.read_text().splitlines()]


def images_by_step(folder):
    by_step = {}
    for line in watched(folder):
        by_step[line["step"]] = sorted(by_step.get(line["step"], []) + line["images"])
    return by_step


class Signal(_Hook):
    """Sends a signal after a step, to this worker or to the process whose id is in a file. With `marker`, only once."""

    def __init__(self, step, rank=0, name="SIGKILL", marker=None, pid_file=None):
        self._step, self._rank, self._signal, self._marker, self._pid_file = (
            step,
            rank,
            signal.Signals[name],
            marker,
            pid_file,
        )

    def after_step(self):
        if (self.step, comm.get_rank()) == (self._step, self._rank) and not (
            self._marker and os.path.exists(self._marker)
        ):
            if self._marker:
                Path(self._marker).touch()
            os.kill(int(Path(self._pid_file).read_text()) if self._pid_file else os.getpid(), self._signal)


class SpoilLoss(_Hook):
    """Makes one rank's loss NaN at one step."""

    def __init__(self, step, rank=0, training=True):
        self._step, self._rank, self._training = step, rank, training

    def before_train(self):
        self.model.register_forward_hook(self._spoil)

    def _spoil(self, model, inputs, losses):
        if (torch.is_grad_enabled(), self.step, comm.get_rank()) == (self._training, self._step, self._rank):
            losses["loss_cls"] = losses["loss_cls"] * float("nan")


class Scores(_Hook):
    """Puts `score` at the given steps."""

    def __init__(self, by_step):
        self._by_step = {int(step): value for step, value in by_step}

    def after_step(self):
        if self.step in self._by_step:
            self.trainer.storage.put_scalar("score", float(self._by_step[self.step]))


class NameModel(_Hook):
    """Writes the name of the model's class to a file."""

    def __init__(self, file):
        self._file = file

    def before_train(self):
        Path(self._file).write_text(type(self.model).__name__)


class Counter(_Hook):
    def __init__(self, name, by):
        self._name, self._by, self._count = name, by, 0

    def after_step(self):
        self._count += self._by
        self.trainer.storage.put_scalar(self._name, self._count)

    def state_dict(self):
        return {"count": self._count}

    def load_state_dict(self, saved):
        self._count = saved["count"]


class UnsafeState(_Hook):
    def state_dict(self):
        return {"path": Path("somewhere")}


class Pictures(_Hook):
    """Puts a blue and a red image at step 3, and a green one through detectron2 at step 5."""

    def after_step(self):
        if self.step == 3:
            blue, red = (np.full((4, 4, 3), colour, np.uint8) for colour in ((255, 0, 0), (0, 0, 255)))
            put_images("samples", [blue, red], [{"ori_filename": "blue.jpg"}, {}])
        if self.step == 5:
            self.trainer.storage.put_image("green", torch.tensor([0.0, 1.0, 0.0])[:, None, None].expand(3, 4, 4))


class Fail(_Hook):
    def __init__(self, step):
        self._step = step

    def after_step(self):
        if self.step == self._step:
            raise KeyError("a mistake in a hook")


class Dawdle(_Hook):
    """Slows a run down while it has so many workers, so that a test has time to act on it."""

    def __init__(self, workers=1):
        self._workers = workers

    def after_step(self):
        time.sleep(0.5 if comm.get_world_size() == self._workers else 0)


class StandStill(_Hook):
    """Undoes each step: the weights stay, and only rank 0 gets the loss normaliser that one worker would have."""

    def before_step(self):
        for group in self.trainer.optimizer.param_groups:
            group["lr"] = 0
        self.model.register_forward_hook(self._set_normaliser)

    def _set_normaliser(self, model, inputs, losses):
        if torch.is_grad_enabled():
            model.loss_normalizer = 50.0 + comm.get_rank()


class PatchLosses(HookBase):
    def before_train(self):
        stock = self.trainer.model.losses
        self.trainer.model.losses = lambda *given: stock(*given) | {"loss_patched": torch.ones(())}


class WithLogin(HookBase):
    def __init__(self, api_key):
        assert api_key


class SpotNotice(HookBase):
    """The first workers that run this hear, at their next look, that their node is about to go."""

    def __init__(self, marker):
        self._marker = Path(marker)

    def before_train(self):
        if not self._marker.exists():
            self._marker.touch()
            ray_versions.is_preempted = lambda: True


class EmaHook(HookBase):
    """A user's, which has the name of one of ours. It logs its count of steps, and of the hooks like it."""

    steps = 0

    def after_step(self):
        self.steps += 1
        alike = sum(isinstance(other, EmaHook) for other in self.trainer._hooks)
        self.trainer.storage.put_scalars(counted=self.steps, alike=alike, smoothing_hint=False)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, saved):
        self.steps = saved["steps"]
