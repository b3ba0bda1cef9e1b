"""Asks a Tune scheduler whether a trial may go on.

Tune would carry a stop out by killing the trial's workers. So the driver asks, and the trial stops itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler, PopulationBasedTraining, TrialScheduler

from raydet.cluster import private
from raydet.cluster.sweep.search import SCORE
from raydet.store.sweep import Rung
from raydet.utils.errors import InputError

_CLOCK = "rung_time"


@dataclass(frozen=True)
class _Entrant:
    """As much of Tune's `Trial` as a scheduler that only stops trials looks at."""

    trial_id: str
    status: str = "RUNNING"
    config: dict[str, Any] = field(default_factory=dict, compare=False)


class Referee:
    def __init__(
        self, scheduler: TrialScheduler | None, steps: Sequence[int], reduction_factor: float, mode: str
    ) -> None:
        if isinstance(scheduler, PopulationBasedTraining | HyperBandScheduler):
            raise InputError(f"{type(scheduler).__name__} pauses trials. Use one that only stops them, such as ASHA.")
        if (clock := private.time_attribute(scheduler)) not in ("step", "training_iteration", None):
            raise InputError(f"The scheduler's time_attr is '{clock}'. Use 'step', so that trials are compared fairly.")
        self._steps, self._factor = list(steps), reduction_factor
        # ASHA's rungs are powers of its factor. Ours are at any steps, so rung k is told as time factor ** k.
        self._scheduler = scheduler or ASHAScheduler(
            _CLOCK, max_t=math.ceil(reduction_factor ** len(steps)) + 1, reduction_factor=reduction_factor
        )
        self._scheduler.set_search_properties(None if self._scheduler.metric else SCORE, mode)
        self._entrants: dict[str, _Entrant] = {}
        self._decided: dict[tuple[str, int], Rung] = {}

    def replay(self, rungs: Sequence[Rung]) -> None:
        """A scheduler's state is the scores that it has heard."""
        for rung in rungs:
            self.decide(rung.trial, rung.step, rung.score)
            self._decided[rung.trial, rung.step] = rung

    def decide(self, trial: str, step: int, score: float | None) -> Rung:
        """A trial that restarts and comes to a rung again gets the same answer."""
        if (trial, step) not in self._decided:
            score = score if score is not None and math.isfinite(score) else None
            self._decided[trial, step] = Rung(trial, step, score, score is not None and self._ask(trial, step, score))
        return self._decided[trial, step]

    def _ask(self, trial: str, step: int, score: float) -> bool:
        controller: Any = self
        if trial not in self._entrants:
            self._entrants[trial] = _Entrant(trial)
            self._scheduler.on_trial_add(controller, self._entrants[trial])  # type: ignore[arg-type]
        number = self._steps.index(step)
        result = {
            self._scheduler.metric: score,
            "step": step,
            "training_iteration": number + 1,
            _CLOCK: self._factor**number,
        }
        return self._scheduler.on_trial_result(controller, self._entrants[trial], result) != TrialScheduler.STOP  # type: ignore[arg-type]

    def get_live_trials(self) -> list[_Entrant]:
        """The one thing that such a scheduler asks of Tune's controller."""
        return []
