"""Reports evaluations and finished checkpoints to Ray Train."""

from collections.abc import Callable

from raydet.engine.control import Link
from raydet.engine.hooks.base import StepHook
from raydet.engine.hooks.control import ControlHook
from raydet.engine.run_writer import RunWriter
from raydet.utils import distributed


class ReportHook(StepHook):
    """A checkpoint is written in the background, so it is reported later, with the metrics of its own step."""

    activity = "reports"

    def __init__(
        self, link: Link, writer: RunWriter | None, control: ControlHook, is_scored: Callable[[int], bool]
    ) -> None:
        self._link = link
        self._writer = writer  # rank 0's
        self._control = control
        self._is_scored = is_scored

    def after_step(self) -> None:
        if self._control.has_new_checkpoint:
            self.report_checkpoint()
        if self._is_scored(self.step) and self.step < self.trainer.max_iter:  # the last goes with its checkpoint
            latest = dict(self._writer.metrics.latest) if self._writer else {}
            self._link.report(distributed.from_rank_zero(latest), None)

    def report_checkpoint(self) -> None:
        """The newest that has not been reported, if there is one. Every rank calls this together."""
        if newest := distributed.from_rank_zero(self._writer.take_unreported() if self._writer else None):
            self._link.report(*newest)
