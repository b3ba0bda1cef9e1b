"""All that rank 0 does for a run and the others do not: its files, its loggers, and the hooks that feed those."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from detectron2.engine import HookBase

from raydet.data.datasets import Datasets
from raydet.engine.control import Link
from raydet.engine.hooks.loggers import DropImagesHook, LoggersHook
from raydet.engine.hooks.metrics import MetricsHook
from raydet.engine.hooks.predictions import PredictionsHook
from raydet.engine.hooks.selection import SelectionHook
from raydet.engine.run_writer import RunWriter
from raydet.engine.scoring import Scoring
from raydet.engine.spec import RunSpec
from raydet.evaluation.evaluator import Evaluation
from raydet.job.metrics import is_score
from raydet.reporting import analysis
from raydet.reporting.events import Event
from raydet.store.result import BestScore

Exported = Callable[[], dict[str, Any]]  # copies the weights to save


class Recorder:
    """That of a rank other than 0, which has nothing to do. `RankZeroRecorder` says what each method is for."""

    lacks_checkpoint = False
    has_unreported = False

    def scoring_hooks(self) -> list[HookBase]:
        return []

    def logging_hooks(self) -> list[HookBase]:
        return [DropImagesHook()]

    def stored_best(self, basis: str) -> BestScore | None:
        return None

    def latest_metrics(self) -> dict[str, Any]:
        return {}

    def take_unreported(self) -> tuple[dict[str, Any], str] | None:
        return None

    def keep_starting_scores(self, scores: dict[str, float]) -> None: ...

    def flush(self) -> None: ...

    def save_best(self, exported: Exported, best: BestScore) -> None: ...

    def save_final(self, exported: Exported, step: int) -> None: ...

    def save_checkpoint(self, snapshot: dict[str, Any] | None, **changes: Any) -> None: ...

    def conclude(self, is_over: bool) -> None: ...

    def wait(self) -> None: ...

    def close(self, failed: bool) -> None: ...


class RankZeroRecorder(Recorder):
    """`step` is the one that the run resumes from."""

    def __init__(self, spec: RunSpec, datasets: Datasets, scoring: Scoring, link: Link, step: int) -> None:
        self._job, self._val, self._scoring = spec.builder.job, datasets.val, scoring

        def say(text: str) -> None:
            link.send(Event.note(text))

        self._writer = RunWriter(self._job, list(datasets.classes), step, say)
        self._loggers = LoggersHook(spec, step, say)
        self._metrics = MetricsHook(self._writer.metrics, link, [self._loggers.flush, self._writer.refresh_metrics])
        self._selection: SelectionHook | None = None

    @property
    def lacks_checkpoint(self) -> bool:  # type: ignore[override]
        """Whether the folder has been made again, without its checkpoints."""
        return self._writer.lacks_checkpoint

    @property
    def has_unreported(self) -> bool:  # type: ignore[override]
        """Whether a checkpoint is finished that Ray has yet to hear of."""
        return bool(self._writer.unreported)

    def scoring_hooks(self) -> list[HookBase]:
        """Those that follow an evaluation."""
        if not (self._scoring.evaluation and self._scoring.best):
            return []
        hooks: list[HookBase] = [PredictionsHook(self._evaluation_at, self._loggers.run, self._job.wandb.images)]
        if self._job.evaluation.best.mode == "max":
            self._selection = SelectionHook(self._scoring.best, self._evaluation_at)
            hooks.append(self._selection)
        return hooks

    def _evaluation_at(self, step: int) -> Evaluation | None:
        return self._scoring.current if self._scoring.is_due(step) else None

    def logging_hooks(self) -> list[HookBase]:
        """Those that take what all the others have put."""
        return [self._loggers, self._metrics]

    def stored_best(self, basis: str) -> BestScore | None:
        return self._writer.stored_best(basis)

    def latest_metrics(self) -> dict[str, Any]:
        return dict(self._writer.metrics.latest)

    def take_unreported(self) -> tuple[dict[str, Any], str] | None:
        return self._writer.take_unreported()

    def keep_starting_scores(self, scores: dict[str, float]) -> None:
        self._writer.result = replace(self._writer.result, starting_scores=scores)

    def flush(self) -> None:
        """Logs what has been put so far."""
        self._metrics.flush()

    def save_best(self, exported: Exported, best: BestScore) -> None:
        assert self._scoring.best
        self._writer.save_best(exported(), best, self._scoring.best.basis, self._scoring.current)
        self._save_analysis()

    def _save_analysis(self) -> None:
        evaluation, step = self._scoring.latest, self._scoring.measured_at
        if evaluation.sets or evaluation.maps:
            self._writer.save_analysis(lambda: analysis.write_analysis(self._job.folder, evaluation, step))

    def save_final(self, exported: Exported, step: int) -> None:
        self._writer.save_final(exported(), step, self._scoring.current)

    def save_checkpoint(self, snapshot: dict[str, Any] | None, **changes: Any) -> None:
        """`changes` are fields of result.json. With no snapshot, only that and the metrics are written."""
        fair_score = self._selection.fair_score if self._selection else None
        self._writer.save(snapshot, self._loggers.run.upload_offline_files, fair_score=fair_score, **changes)

    def conclude(self, is_over: bool) -> None:
        """After the last checkpoint. `is_over` unless the run is to be resumed."""
        if self._scoring.best and not is_score(self._scoring.best.metric):
            self._save_analysis()  # the best loss need not fall on a step that has detections
        self._writer.wait()
        if is_over:  # cutting them out takes too long to do for each new best
            self._writer.save_analysis(lambda: analysis.add_pictures(self._job.folder, self._val))
            self._writer.wait()
        if is_over and self._job.wandb.log_model:
            self._loggers.run.log_model()

    def wait(self) -> None:
        """Until all is written. Raises if a write has failed."""
        self._writer.wait()

    def close(self, failed: bool) -> None:
        self._writer.close()
        self._loggers.finish(failed)
