"""What the ranks exchange in a step, counted by torch's profiler over 20 steps on two ranks."""

import math
from collections import Counter

import common
import torch
from detectron2.engine import HookBase
from throughput import MODELS

from raydet.engine import session
from raydet.engine.control import Link
from raydet.engine.spec import RunSpec
from raydet.run.resolve import Resolver

STEPS = 20


class Count(HookBase):
    """Leaves out the first step and the last, which also start and save the run."""

    profile = torch.profiler.profile(record_shapes=True)

    def after_step(self):
        if self.trainer.iter == 0:
            self.profile.start()
        elif self.trainer.iter == STEPS:
            self.profile.stop()


def count(device, job):
    common.use_fork()
    resolved = Resolver()(job)
    running = session.Session(
        [RunSpec(resolved.job, resolved.builder, resolved.traits)], resolved.datasets, device, Link()
    )
    running.trainer.register_hooks([Count()])
    running.train()
    calls, values = Counter(), Counter()
    for event in Count.profile.events():
        if event.name.startswith(("gloo:", "nccl:")):
            calls[event.name] += 1
            values[event.name] += sum(math.prod(shape) for shape in event.input_shapes if shape)
    return {name: f"{calls[name] / STEPS:g} calls with {values[name] / STEPS:,.0f} values" for name in calls}


if __name__ == "__main__":
    for config in list(MODELS)[:2]:
        settings = {"training": {"steps": STEPS + 2, "batch_size": 2, "lr": 1e-7}, "data.val": [], "scaling.workers": 2}
        print(config, common.on_ranks(2, count, common.bccd_job(config, settings, side=48))[0])
