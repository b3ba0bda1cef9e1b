"""`raydet init`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import torch

from raydet.api.init.job_file import write_starter
from raydet.api.init.project import read_project
from raydet.cluster import connect
from raydet.cluster.capacity import Capacity
from raydet.cluster.first_look import looking_at_images
from raydet.job.schema import Scaling
from raydet.model.speed.gpu import machine_has_gpu
from raydet.reporting import logs
from raydet.reporting.console import Screen
from raydet.utils.errors import InputError, counted, one_line


def init(
    data: str,
    out: Path,
    skip: Sequence[str],
    gpus: int | None,
    script: str | None = None,
    config: str | None = None,
    imports: Sequence[str] = (),
) -> None:
    """Writes a job file for so many GPUs, or with None for those that a job started here would get.

    With a project's `script` and `config`, the job runs that project. The files of `imports` are imported before it.
    """
    if script and not config:
        raise InputError(f"--project needs --config: the .yaml or .py file that you would give {script} to train.")
    if not script and (config or imports):
        raise InputError(
            f"{'--config' if config else '--import'} is for a project. Add --project path/to/train_net.py."
        )
    screen = Screen()
    whose = ""
    with logs.quiet():
        project = read_project(script, config, imports) if script and config else None
        if gpus is None and connect.will_be_local():
            gpus = torch.cuda.device_count() or int(machine_has_gpu())  # a CPU build of torch counts none
            whose = ", as on this machine. For another, use --gpus"
        elif gpus is None:
            gpus = _gpus_of_the_cluster()
            whose = ", as on the cluster now. For another number, use --gpus"
        with looking_at_images(None, screen):
            datasets = write_starter(data, out, skip, screen.say, gpus, project)
    has_warnings = False
    for problem in datasets.problems:
        if problem.severity == "error":
            screen.warn(str(problem))
        elif problem.kind != "rotated_box":  # it is about the model, which the data was read without
            has_warnings = True
    if project:
        setups = ", ".join(setup.target for setup in project.setups)
        screen.say(f"The project's trainer: {project.trainer or 'none'}. Its setup: {setups or 'none'}.")
        for note in project.notes:
            screen.warn(note)
    screen.say(f"Wrote {out}: {len(datasets.train):,} training images, {len(datasets.classes):,} classes.")
    screen.say(f"The job is for {counted(gpus, 'GPU') if gpus else 'CPUs'}{whose}.")
    if has_warnings:
        screen.warn("The data has warnings, which `raydet check` lists.")
    screen.say(f"Next: raydet check {shlex.quote(str(out))}, then raydet train {shlex.quote(str(out))}")


def _gpus_of_the_cluster() -> int:
    """Where none is up yet, those of the largest node that its autoscaler can start, which only a node is told."""
    try:
        if connect.is_outside_the_cluster():
            capacity = Capacity.of_a_cluster_at(str(connect.cluster_address()))
        else:
            with connect.connected():
                capacity = Capacity.of_the_cluster()
    except Exception as error:  # Ray's clients have errors of many kinds
        cause = str(error) if isinstance(error, InputError) else f"Ray cannot be reached: {one_line(error):.300}"
        raise InputError(f"{cause}\nTo write the job without asking the cluster, use --gpus N.") from None
    capacity = capacity.suiting(Scaling())
    return capacity.gpus or max((int(node.gpus) for node in capacity.startable), default=0)
