"""Trains or evaluates with no Ray, for `scaling.workers: 0`."""

import signal
import threading
from collections.abc import Callable
from typing import Any

import torch

from raydet.data.datasets import Datasets
from raydet.engine import assembly, session
from raydet.engine.control import Kind, Link, Order
from raydet.engine.restarts import AttemptFailed, with_restarts
from raydet.engine.spec import RunSpec
from raydet.model.speed import tuning
from raydet.reporting.events import Event
from raydet.store.checkpoints import Checkpoints
from raydet.store.result import Status
from raydet.utils import downloads, watchdog
from raydet.utils.background import handling, stop_requests


class _DirectLink(Link):
    def __init__(self, show: Callable[[Event], None], check: Callable[[], None], stop: threading.Event) -> None:
        self._show = show
        self._check = check
        self._stop = stop

    def send(self, event: Event) -> None:
        self._show(event)

    def order(self) -> Order:
        self._check()
        return Order.STOP if self._stop.is_set() else Order.NONE


def run_in_this_process(
    kind: Kind, spec: RunSpec, datasets: Datasets, show: Callable[[Event], None], check: Callable[[], None]
) -> Any:
    """Returns the run's status, or the scores of an evaluation."""
    scaling = spec.job.scaling
    threads = torch.get_num_threads()
    device = torch.device("cuda", torch.cuda.current_device()) if scaling.gpus_per_worker else torch.device("cpu")
    torch.set_num_threads(threads if scaling.cpus_per_worker == "auto" else max(int(scaling.cpus_per_worker), 1))
    tuning.keep_freed_memory()
    downloads.forget_checks()
    try:
        if kind == "evaluate":
            return assembly.evaluate(spec, datasets, device)
        with stop_requests() as stop:
            return _train_with_restarts(spec, datasets, device, _DirectLink(show, check, stop))
    finally:
        torch.set_num_threads(threads)


def _train_with_restarts(spec: RunSpec, datasets: Datasets, device: torch.device, link: _DirectLink) -> Status:
    """A signal breaks into a call that has blocked for too long, and the run goes on from its last checkpoint."""
    scaling = spec.job.scaling
    thread = threading.get_ident()
    stalls: list[str] = []

    def interrupt(number: int, frame: Any) -> None:
        raise watchdog.Stalled(stalls[-1])

    def give_up(text: str) -> None:
        stalls.append(text)
        if threading.main_thread().ident == thread:  # only that one can have a signal's handler
            signal.pthread_kill(thread, signal.SIGUSR2)

    def attempt() -> Status:
        try:
            with (
                handling([signal.SIGUSR2], interrupt),
                watchdog.watching(0, scaling.timeout_minutes * 60, link.say, give_up),
            ):
                return session.train(spec, datasets, device, link)
        except watchdog.Stalled:
            raise AttemptFailed("Training stalled", f"{stalls[-1]}, which is scaling.timeout_minutes") from None

    return with_restarts(attempt, Checkpoints(spec.job.folder).newest_step, scaling.max_failures, link.say)
