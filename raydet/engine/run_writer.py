"""Writes a run's files from rank 0, in the background."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from raydet.job.schema import Job
from raydet.store import weights
from raydet.store.checkpoints import Checkpoints
from raydet.store.metrics import MetricsLog
from raydet.store.result import BestScore, RunResult
from raydet.store.writer import BackgroundWriter
from raydet.utils import paths

_METRICS_SECONDS = 5


class RunWriter:
    def __init__(self, job: Job, classes: list[str], step: int) -> None:
        self._folder, self._keep, self._classes = job.folder, job.checkpoint.keep, classes
        self._writer = BackgroundWriter(job.folder)
        self._metrics_written = time.monotonic()
        self.metrics = MetricsLog(job.folder, step)
        self.result = RunResult.read(job.folder) or RunResult(job.folder, classes=classes)

    def refresh_metrics(self) -> None:
        """Between checkpoints, and only when it costs no wait."""
        if self._writer.is_idle() and time.monotonic() - self._metrics_written > _METRICS_SECONDS:
            self._metrics_written, content = time.monotonic(), self.metrics.content()
            self._writer.submit("metrics.jsonl", lambda: paths.write_bytes(self.metrics.path, content))

    def save_weights(
        self, which: str, state: dict[str, Any], then: Callable[[], None] | None = None, **about: Any
    ) -> None:
        def write() -> None:
            weights.write_weights(self._folder, which, state, {"classes": self._classes, **about})
            if then:
                then()

        self._writer.submit(f"model_{which}.pth", write)

    def save_best(self, state: dict[str, Any], best: BestScore, basis: str, then: Callable[[], None]) -> None:
        self.save_weights("best", state, then, step=best.step, best=asdict(best), basis=basis)

    def stored_best(self, basis: str) -> BestScore | None:
        """The file is the truth: it may be newer than the checkpoint that the run resumes from."""
        file = paths.join(self._folder, "model_best.pth")
        about = weights.read_weights(file)[1] if paths.is_file(file) else {}
        return BestScore(**about["best"]) if about.get("basis") == basis else None

    def save(self, snapshot: dict[str, Any] | None, then: Callable[[], None], **changes: Any) -> None:
        """The metrics go first and the result last, so that neither promises more than the checkpoint holds."""
        latest = {name: value for name, value in self.metrics.latest.items() if name != "step"}
        result = self.result = replace(self.result, metrics=latest, **changes)
        content = self.metrics.content()

        def write() -> None:
            paths.write_bytes(self.metrics.path, content)
            if snapshot:
                Checkpoints(self._folder).write(result.step, snapshot, self._keep)
            result.write()
            then()

        self._writer.submit(f"the checkpoint of step {result.step}", write)

    def wait(self) -> None:
        self._writer.wait()

    def close(self) -> None:
        self._writer.close()
