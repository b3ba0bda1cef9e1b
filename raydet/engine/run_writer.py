"""Writes a run's files from rank 0, in the background."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from raydet.data.validation import ValSet
from raydet.evaluation.evaluator import Evaluation
from raydet.job.jobfile import is_copy_of_decisions
from raydet.job.schema import Job
from raydet.reporting import analysis
from raydet.store import weights
from raydet.store.checkpoints import Checkpoints
from raydet.store.metrics import MetricsLog
from raydet.store.result import BestScore, RunResult, Status
from raydet.store.writer import BackgroundWriter
from raydet.utils import paths

_METRICS_SECONDS = 5
_WRITTEN_ONCE = (
    "job.yaml",
    "config.yaml",
    "model_best.pth",
    "analysis.json",
    "validation.npz",
    "images.json",
    "seen.json",
    "overview.json",
    "labels.npz",
    "warnings.json",
)


class RunWriter:
    """It keeps the files that are written only once, to make the folder whole again if it is deleted or moved."""

    def __init__(self, job: Job, classes: list[str], step: int, say: Callable[[str], None]) -> None:
        self._folder = job.folder
        self._keep = job.checkpoint.keep
        self._classes = classes
        self._say = say
        self._writer = BackgroundWriter(job.folder)
        self._metrics_written = time.monotonic()
        self.metrics = MetricsLog(job.folder, step)
        self.result = RunResult.read(job.folder) or RunResult(job.folder, classes=classes)
        self._run = weights.describe_run(job.folder)
        self.lacks_checkpoint = False
        self.unreported: deque[tuple[dict[str, Any], str]] = deque(maxlen=1)  # a checkpoint's metrics and folder
        self._kept: dict[str, bytes | memoryview] = {}
        lazy_config = (f"config/{name}" for name in paths.listing(paths.join(job.folder, "config"), recursive=True))
        decisions = filter(is_copy_of_decisions, paths.listing(job.folder))
        for name in (*_WRITTEN_ONCE, *lazy_config, *decisions, "run.json"):
            self._remember(name)

    def _remember(self, name: str) -> None:
        if paths.is_file(file := paths.join(self._folder, name)):
            self._kept[name] = paths.read_bytes(file)

    def _submit(self, what: str, write: Callable[[], object], kind: str | None = None) -> None:
        def into_a_whole_folder() -> None:
            for _ in range(2):  # it may also vanish in the middle of the write
                self._restore_folder()
                try:
                    write()
                except FileNotFoundError:
                    if self._is_there():
                        raise
                if self._is_there():
                    return

        self._writer.submit(what, into_a_whole_folder, kind)

    def _is_there(self) -> bool:
        return "run.json" not in self._kept or paths.is_file(paths.join(self._folder, "run.json"))

    def _restore_folder(self) -> None:
        if not self._is_there():
            self._say(f"{self._folder} was deleted or moved during training, so the whole run is saved there again.")
            for name in sorted(self._kept, key=lambda name: name == "run.json"):
                paths.write_bytes(paths.join(self._folder, name), self._kept[name])
            self.result.write()
            self.lacks_checkpoint = True

    def refresh_metrics(self) -> None:
        """Between checkpoints, and only when it costs no wait."""
        if self._writer.is_idle() and time.monotonic() - self._metrics_written > _METRICS_SECONDS:
            self._metrics_written = time.monotonic()
            content = self.metrics.content()
            self._submit("metrics.jsonl", lambda: paths.write_bytes(self.metrics.path, content))

    def _about(self, step: int, evaluation: Evaluation | None) -> dict[str, Any]:
        """Finding the thresholds is slow, so this is called on the writer's thread."""
        about = {"classes": self._classes, "step": step, "run": self._run, "thresholds": None}
        if evaluation:
            about |= {"thresholds": evaluation.thresholds, "class_prior": evaluation.scores.get("class_prior", 0)}
        return about

    def save_final(self, state: dict[str, Any], step: int, evaluation: Evaluation | None = None) -> None:
        """`evaluation` is there if these very weights have been scored."""

        def write() -> None:
            weights.write_weights(self._folder, "final", state, self._about(step, evaluation))

        self._submit("model_final.pth", write)

    def save_best(self, state: dict[str, Any], best: BestScore, basis: str, evaluation: Evaluation | None) -> None:
        """result.json follows at once, so that the two agree however the run ends."""
        result = self.result = replace(self.result, best=best)

        def write() -> None:
            about = self._about(best.step, evaluation) | {"best": asdict(best), "basis": basis}
            self._kept["model_best.pth"] = weights.write_weights(self._folder, "best", state, about)
            result.write()

        self._submit("model_best.pth", write)

    def save_analysis(self, evaluation: Evaluation, step: int) -> None:
        """What the report shows of the `evaluation` of this `step`."""
        if evaluation.sets or evaluation.maps:
            self._write_analysis(lambda: analysis.write_analysis(self._folder, evaluation, step))

    def save_pictures(self, sets: Sequence[ValSet]) -> None:
        """Adds crops of the validation `sets` to the analysis, and waits until all is written."""
        self.wait()
        self._write_analysis(lambda: analysis.add_pictures(self._folder, sets))
        self.wait()

    def _write_analysis(self, analyse: Callable[[], None]) -> None:
        def write() -> None:
            analyse()
            self._remember("analysis.json")
            self._remember("validation.npz")

        self._submit("analysis.json", write)

    def update(self, **changes: Any) -> None:
        """Sets fields of result.json, for the next time that it is written."""
        self.result = replace(self.result, **changes)

    def save_status(self, status: Status, reason: str | None) -> None:
        """After all else, and waits until it is written."""
        self.wait()
        self.update(status=status, reason=reason)
        self._submit("result.json", self.result.write)
        self.wait()

    def stored_best(self, basis: str) -> BestScore | None:
        """The file is the truth: it may be newer than the checkpoint that the run resumes from.

        A best that was chosen by another metric or on other data cannot compete, and is kept under another name.
        """
        file = paths.join(self._folder, "model_best.pth")
        about = weights.read_weights(file)[1] if paths.is_file(file) else {}
        best = BestScore(**about["best"]) if about.get("basis") == basis else None
        if about and not best:
            del self._kept["model_best.pth"]
            kept = weights.keep_aside(self._folder, "best")
            self._say(f"The validation data or the best metric has changed, so the best so far is kept as {kept}.")
        if best != self.result.best:
            self.result = replace(self.result, best=best)
            self._submit("result.json", self.result.write)
        return best

    def save(self, snapshot: dict[str, Any] | None, then: Callable[[], None]) -> None:
        """The metrics go first and the result last, so that neither promises more than the checkpoint holds."""
        latest = {name: value for name, value in self.metrics.latest.items() if name != "step"}
        result = self.result = replace(self.result, metrics=latest)
        content = self.metrics.content()

        def write() -> None:
            paths.write_bytes(self.metrics.path, content)
            if snapshot:
                folder = Checkpoints(self._folder).write(result.step, snapshot, self._keep)
                self.unreported.append(({**latest, "step": result.step}, folder))
                self.lacks_checkpoint = False
            result.write()
            then()

        self._submit(f"the checkpoint of step {result.step}", write, "checkpoint" if snapshot else "result")

    def take_unreported(self) -> tuple[dict[str, Any], str] | None:
        return self.unreported.pop() if self.unreported else None

    def wait(self) -> None:
        self._writer.wait()

    def close(self) -> None:
        self._writer.close()
