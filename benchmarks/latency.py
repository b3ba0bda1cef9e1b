"""What Ray costs: the time to the first step, the gap between two trials, and the overhead of a step."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import common
import torch
from clock_hook import Clock

from raydet.engine import assembly
from raydet.engine.spec import RunSpec
from raydet.job import jobfile
from raydet.model.speed import tuning
from raydet.run.resolve import Resolver
from raydet.store.result import RunResult

HERE = Path(__file__).resolve().parent


def clocked(job, command, *other_hooks):
    """The start, and the (step, time) of each step."""
    clock = Path(job.storage, "clock")
    clock.unlink(missing_ok=True)
    hooks = [{"target": "clock_hook:Clock", "file": str(clock)}, *other_hooks]
    Path(job.storage, "job.yaml").write_text(
        jobfile.dump_job(jobfile.override(job, {"hooks": hooks, "python_path": [str(HERE)]}))
    )
    start = time.time()
    subprocess.run(
        [sys.executable, *command],
        cwd=job.storage,
        env=os.environ | {"RAYDET_DATA": str(common.DATA)},
        check=True,
        capture_output=True,
    )
    return start, [(int(line.split()[0]), float(line.split()[1])) for line in clock.read_text().splitlines()]


def start_up(rounds):
    settings = {
        "training": {"steps": 2, "batch_size": 2},
        "scaling.workers": 2,
        "wandb.mode": "offline",
        "data.limit": 4,
    }
    job = common.bccd_job(
        "raydet/retinanet_r18", settings | {"sweep": {"space": {"seed": [0, 1, 2]}, "scheduler": "none"}}
    )
    plain = [str(HERE / "plain_ray.py"), "MODE", f"{job.folder}/config.yaml", f"{job.storage}/clock"]
    first, gaps = {"raydet": [], "plain": []}, {}
    for mode in [*["train"] * rounds, "sweep"]:
        for kind, command in (
            ("raydet", ["-m", "raydet", mode, "job.yaml", "--fresh"]),
            ("plain", [plain[0], mode, *plain[2:]]),
        ):
            start, steps = clocked(job, command)
            if mode == "train":
                first[kind].append(steps[0][1] - start)
            else:
                gaps[kind] = [after - before for (_, before), (step, after) in pairwise(steps) if step == 1]
    for title, times in (("to the first step", first), ("between trials", gaps)):
        ratio = statistics.median(times["raydet"]) / statistics.median(times["plain"])
        both = ", ".join(f"{kind} {common.spread(own)}" for kind, own in times.items())
        print(f"seconds {title}: {both}, ratio {ratio:.2f}")


def bare_engine(device, job):
    common.use_fork()
    torch.set_num_threads(1)
    tuning.keep_freed_memory()
    resolved = Resolver()(job)
    trainer, _ = assembly.build_trainer(
        RunSpec(resolved.job, resolved.builder, resolved.traits), resolved.datasets, device
    )
    trainer.register_hooks([*assembly.loader_hooks(job, trainer), Clock(f"{job.storage}/clock")])
    trainer.train(0, resolved.steps)


def step_overhead(rounds, workers):
    """Validation and evaluation fall on the last step, which is not timed, and nor are those in which wandb starts."""
    settings = {
        "training": {"steps": 21, "batch_size": 4 * workers, "log_every": 5},
        "scaling": {"workers": workers, "cpus_per_worker": 1},
        "wandb.mode": "offline",
    }
    settings |= {"random_size": {"ratio_range": [8, 8], "base": [256, 320]}, "validation_loss.max_images": 2}
    job = common.bccd_job(
        "raydet/retinanet_r18", settings | {"sampling": {"repeat_threshold": 0.8, "balance": True}, "data.limit": 16}
    )
    seconds = {"Ray and hooks": [], "bare engine": []}
    cores, cores_file = [], Path(job.storage, "cores")
    # It looks at the processes before the first timed step and after the last.
    watch = {"target": "clock_hook:Bystanders", "file": str(cores_file), "parent": os.getpid(), "first": 9, "last": 20}
    for _ in range(rounds):
        steps = dict(clocked(job, ["-m", "raydet", "train", "job.yaml", "--fresh"], watch)[1])
        cores.append(float(cores_file.read_text()))
        seconds["Ray and hooks"].append((steps[20] - steps[10]) / 10)
        Path(job.storage, "clock").unlink()
        common.on_ranks(workers, bare_engine, job)
        steps = dict(tuple(map(float, line.split())) for line in Path(job.storage, "clock").read_text().splitlines())
        seconds["bare engine"].append((steps[20] - steps[10]) / 10)
    full, bare = (statistics.median(own) for own in seconds.values())
    both = ", ".join(f"{kind} {common.spread(own)}" for kind, own in seconds.items())
    print(f"seconds a step: {both}; overhead {full / bare - 1:+.1%}")
    print(f"cores used by the driver, wandb and Ray's own processes: {common.spread(cores)}")
    spent = RunResult.read(job.folder).seconds
    print(f"by the run's own clock, hooks took {spent['hooks'] / (spent['compute'] + spent['data']):.2%} of a step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["start", "step"])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2, help="for step")
    options = parser.parse_args()
    print(common.hardware())
    if options.part == "start":
        start_up(options.rounds)
    else:
        step_overhead(options.rounds, options.workers)
