"""The live display of a run or a sweep: one that redraws itself at a terminal, and plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from raydet.reporting.console import Screen
from raydet.reporting.events import Event
from raydet.reporting.text import duration, printable
from raydet.utils.errors import counted

_PLAIN_SECONDS = 10


@contextmanager
def live(screen: Screen, render: Callable[[], Any], wanted: bool = True) -> Iterator[bool]:
    """Yields whether the display redraws itself."""
    redraws = wanted and screen.console.is_terminal
    options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
    with Live(console=screen.console, get_renderable=render, **options) if redraws else nullcontext():
        yield redraws


class RunProgress:
    def __init__(self, screen: Screen, steps: int, metric: str | None, folder: str | None = None) -> None:
        self._screen, self._steps, self._metric = screen, steps, metric
        self._folder = folder
        self._step, self._first = 0, (0, 0.0)
        self._latest: dict[str, Any] = {}
        self._last_line = 0.0
        self.redraws = False

    def __call__(self, event: Event) -> None:
        if event.is_standing:
            self._screen.warn_once([event.data["text"]], self._folder)
            return
        if event.kind == "note":
            self._screen.warn(event.data["text"])
            return
        self._step = event.step
        if event.kind == "start":
            self._first = event.step, time.monotonic()
            workers = counted(event.data["workers"], f"{event.data['device']} worker")
            threads = counted(event.data["threads"], "thread")
            action = f"Resuming from step {event.step:,}" if event.step else "Training"
            self._screen.say(f"{action} on {workers} with {threads}, in {event.data['precision']}")
        elif event.kind == "row":
            self._latest |= event.data
            is_news = self._metric in event.data
            if is_news or (not self.redraws and time.monotonic() - self._last_line > _PLAIN_SECONDS):
                self._last_line = time.monotonic()
                self._screen.say(self._line())

    def _line(self) -> str:
        if not self._first[1]:
            return "starting workers"
        parts = [f"step {self._step:,}/{self._steps:,}"]
        forms = {
            "total_loss": "loss {:.3f}",
            "total_val_loss": "val loss {:.3f}",
            "images_per_second": "{:.1f} images/s",
        }
        parts += [form.format(self._latest[name]) for name, form in forms.items() if name in self._latest]
        if self._metric in self._latest and self._metric not in forms:
            parts.append(f"{self._metric} {self._latest[self._metric]:.2f}")
        if (done := self._step - self._first[0]) > 0 and self._step < self._steps:
            parts.append(f"{duration((time.monotonic() - self._first[1]) / done * (self._steps - self._step))} left")
        return "  ".join(parts)

    def render(self) -> Table:
        row = Table.grid(padding=(0, 1))
        row.add_row(
            ProgressBar(self._steps, self._step, width=16, pulse=not self._first[1]), Text(printable(self._line()))
        )
        return row


@contextmanager
def counting(screen: Screen, total: int, what: str) -> Iterator[Callable[[int], None]]:
    """Yields a function that adds to the count. It shows as a bar at a terminal, and as plain lines elsewhere."""
    columns = (BarColumn(), MofNCompleteColumn(), what, TimeRemainingColumn())
    options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
    bar = Progress(*columns, console=screen.console, disable=not screen.console.is_terminal, **options)
    task, last_line = bar.add_task(what, total=total), time.monotonic()

    def advance(count: int) -> None:
        nonlocal last_line
        bar.advance(task, count)
        if bar.disable and time.monotonic() - last_line > _PLAIN_SECONDS:
            last_line = time.monotonic()
            screen.say(f"{bar.tasks[0].completed:,.0f}/{total:,} {what}")

    with nullcontext() if bar.disable else bar:
        yield advance
