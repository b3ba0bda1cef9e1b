"""Runs a job's workers, on Ray or in this process, and passes on what they report."""

import signal
import threading
from collections.abc import Callable
from typing import Any, Literal

import torch

from raydet.cluster.background import Background, handling, stop_requests
from raydet.data.datasets import Datasets
from raydet.engine import assembly, session
from raydet.engine.spec import RunSpec
from raydet.model import tuning
from raydet.store.checkpoints import Checkpoints
from raydet.tracking.events import Event, Order
from raydet.utils import downloads, watchdog

Task = Literal["train", "evaluate"]
SAVING = "Saving before stopping. Press Ctrl-C again to stop at once."


def launch(
    task: Task, spec: RunSpec, datasets: Datasets, show: Callable[[Event], None], check: Callable[[], None]
) -> Any:
    """Returns what rank 0 did. `check` is called often, and raises if the run may not go on."""
    if spec.recipe.job.scaling.workers == 0:
        return _in_this_process(task, spec, datasets, show, check)
    import ray

    from raydet.cluster.mailbox import POLL_SECONDS, open_mailbox
    from raydet.cluster.supervisor import Supervisor
    from raydet.cluster.ticket import Ticket

    with open_mailbox() as mailbox, stop_requests() as stop:
        ticket = Ticket.of(task, spec, ray.put(datasets), mailbox)
        running, has_ended, is_stopping = Background(Supervisor(ticket).run), False, False
        while not has_ended:
            has_ended = running.wait(POLL_SECONDS)
            for _, event in ray.get(mailbox.collect.remote()):
                show(event)
            check()
            if stop.is_set() and not is_stopping:
                if task == "evaluate":
                    raise KeyboardInterrupt
                is_stopping = True
                mailbox.order.remote(ticket.job.name, Order.STOP)
                show(Event.note(SAVING))
        return running.result()


class _DirectLink:
    def __init__(self, show: Callable[[Event], None], check: Callable[[], None], stop: threading.Event) -> None:
        self._show, self._check, self._stop = show, check, stop

    def send(self, event: Event) -> None:
        self._show(event)

    def order(self) -> Order:
        self._check()
        return Order.STOP if self._stop.is_set() else Order.NONE

    def is_preempted(self) -> bool:
        return False

    def may_go_on(self, step: int, score: float) -> bool:
        return True


def _in_this_process(
    task: Task, spec: RunSpec, datasets: Datasets, show: Callable[[Event], None], check: Callable[[], None]
) -> Any:
    scaling, threads = spec.recipe.job.scaling, torch.get_num_threads()
    device = torch.device("cuda", torch.cuda.current_device()) if scaling.gpus_per_worker else torch.device("cpu")
    torch.set_num_threads(threads if scaling.cpus_per_worker == "auto" else max(int(scaling.cpus_per_worker), 1))
    tuning.keep_freed_memory()
    downloads.forget_checks()
    try:
        if task == "evaluate":
            return assembly.evaluate(spec, datasets, device)
        with stop_requests() as stop:
            return _train_with_restarts(spec, datasets, device, _DirectLink(show, check, stop))
    finally:
        torch.set_num_threads(threads)


def _train_with_restarts(spec: RunSpec, datasets: Datasets, device: torch.device, link: _DirectLink) -> Any:
    """A signal breaks into a call that has blocked for too long, and the run goes on from its last checkpoint."""
    scaling, thread = spec.recipe.job.scaling, threading.get_ident()
    stalls: list[str] = []
    checkpoints, failures = Checkpoints(spec.recipe.job.folder), 0

    def warn(text: str) -> None:
        link.send(Event.note(text))

    def interrupt(number: int, frame: Any) -> None:
        raise watchdog.Stalled(f"{stalls[-1]}, which is scaling.timeout_minutes. The same command resumes.")

    def give_up(text: str) -> None:
        stalls.append(text)
        if can_interrupt:
            signal.pthread_kill(thread, signal.SIGUSR2)

    while True:
        saved = checkpoints.newest_step()
        try:
            with (
                handling([signal.SIGUSR2], interrupt) as can_interrupt,
                watchdog.watching(0, scaling.timeout_minutes * 60, warn, give_up),
            ):
                return session.train(spec, datasets, device, link)
        except watchdog.Stalled:
            failures = 1 if checkpoints.newest_step() > saved else failures + 1
            if failures > scaling.max_failures:
                raise
            warn(f"{stalls[-1]}. Restart {failures} of {scaling.max_failures}.")
