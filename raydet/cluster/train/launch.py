"""Runs a job's workers, on Ray or in this process, and passes on what they report."""

from collections.abc import Callable, Sequence
from typing import Any

from raydet.data.datasets import Datasets
from raydet.engine.control import Kind
from raydet.engine.in_process import run_in_this_process
from raydet.engine.spec import RunSpec
from raydet.reporting.events import Event
from raydet.utils.background import Background, stop_requests

SAVING = "Saving before stopping. Press Ctrl-C again to stop at once."


def launch(
    kind: Kind,
    spec: RunSpec,
    datasets: Datasets,
    show: Callable[[Event], None],
    check: Callable[[], None],
    callbacks: Sequence[Any] = (),
) -> tuple[Any, Any]:
    """Returns what rank 0 did, and Ray Train's `Result`.

    `check` is called often, and raises if the run may not go on.
    """
    if spec.job.scaling.workers == 0:
        return run_in_this_process(kind, spec, datasets, show, check), None
    import ray

    from raydet.cluster.mailbox import POLL_SECONDS, open_mailbox
    from raydet.cluster.train.supervisor import Supervisor
    from raydet.cluster.train.task import DriversCode, Task

    with open_mailbox() as mailbox, stop_requests() as stop:
        job = spec.job
        supervisor = Supervisor(Task.of(kind, spec, ray.put(datasets), mailbox, DriversCode.of(job)), callbacks)
        running = Background(supervisor.run)
        has_ended = False
        is_stopping = False
        while not has_ended:
            has_ended = running.wait(POLL_SECONDS)
            for _, event in ray.get(mailbox.collect.remote()):
                show(event)
            check()
            if stop.is_set() and not is_stopping:
                if kind == "evaluate":
                    raise KeyboardInterrupt
                is_stopping = True
                mailbox.stop_all.remote()
                show(Event.note(SAVING))
        return running.result(), supervisor.workers and supervisor.workers.ray_result
