"""One page that puts several runs side by side: what changed, whether it got better, and AP by class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from raydet.evaluation.common_scores import CommonScores
from raydet.evaluation.compared_run import ComparedRun
from raydet.evaluation.intervals import Interval
from raydet.evaluation.paired import Gain, Paired
from raydet.evaluation.run_changes import RunChanges
from raydet.reporting import charts
from raydet.reporting.breakdown import INTERVAL_NOTE
from raydet.reporting.pages import points_of, render
from raydet.store.metrics import read_metrics
from raydet.utils.errors import some


@dataclass(frozen=True)
class ClassRow:
    """One class that the scored images have objects of."""

    name: str
    objects: int
    gain: Gain | None
    only_in: str | None  # the one run that can predict it


@dataclass(frozen=True)
class Verdict:
    """Of the `second` run against the `first`."""

    first: str
    second: str
    metric: str
    gain: Gain | None  # over the classes that both can predict
    with_all: Gain | None  # over all the classes, where that is another thing
    parts: dict[str, Interval]  # the difference by class frequency, set and source
    classes: list[ClassRow]

    @classmethod
    def of(cls, scores: CommonScores, first: str, second: str) -> Self:
        """`first` and `second` are names of runs."""
        paired: Paired = scores.paired(first, second)
        classes = []
        for label in np.flatnonzero(paired.objects).tolist():
            name = paired.classes[label]
            only_in = None
            if name in paired.apart:
                only_in = first if name in scores.learnt[first] else second
            classes.append(ClassRow(name, int(paired.objects[label]), paired.gain(np.array([label])), only_in))
        gain = with_all = None
        parts = {}
        if any(not row.only_in for row in classes):
            gain = paired.gain(paired.is_shared)
            parts = {title: part for title, part in paired.differences().items() if gain and part != gain.difference}
        if gain and any(row.only_in for row in classes):
            with_all = paired.gain(np.arange(len(paired.classes)))
        return cls(first, second, f"{paired.first.task}/AP", gain, with_all, parts, classes)

    @property
    def headline(self) -> str:
        """Which is better, or why that cannot be said."""
        if all(row.only_in for row in self.classes):
            return f"There is no verdict, as the labels have no class that both {self.first} and {self.second} learnt."
        if not self.gain:
            return "There is no verdict, as the images are all of one group, and an interval needs two or more."
        if self.gain.difference.low > 0:
            return f"{self.second} is better than {self.first}."
        if self.gain.difference.high < 0:
            return f"{self.second} is worse than {self.first}."
        return f"No significant difference between {self.first} and {self.second}."

    @property
    def figures(self) -> list[str]:
        """The sentences that give the scores."""
        lines = []
        if self.gain:
            scope = " on the classes that both can predict" if self.with_all else ""
            lines.append(f"{self.metric}{scope} goes {_as_text(self.gain)}.")
        if self.with_all:
            apart = some((f"{row.name} (only {row.only_in})" for row in self.classes if row.only_in), 5)
            lines.append(f"With {apart} counted too, {self.metric} goes {_as_text(self.with_all)}.")
        return lines


def _as_text(gain: Gain) -> str:
    difference = gain.difference
    interval = f"95% interval {difference.low:+.2f} to {difference.high:+.2f}"
    return f"from {gain.first:.2f} to {gain.second:.2f}: {difference.value:+.2f} ({interval})"


@dataclass(frozen=True)
class Comparison:
    """Each later run against the first."""

    runs: Sequence[ComparedRun]
    changes: Mapping[str, RunChanges]  # by the name of each but the first
    scores: CommonScores | None
    why_no_verdict: str = ""

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """One for each run but the first, or none."""
        first, *others = self.runs
        return [Verdict.of(self.scores, first.name, run.name) for run in others] if self.scores else []

    @property
    def notes(self) -> list[str]:
        """What the verdicts rest on."""
        if not self.scores:
            return []
        has_interval = any(verdict.gain for verdict in self.verdicts)
        return [*self.scores.notes, INTERVAL_NOTE] if has_interval else [*self.scores.notes]

    def summary(self) -> list[str]:
        """The lines for the terminal."""
        if not self.scores:
            return [f"There is no verdict. {self.why_no_verdict}".replace("`", "")]
        return [*(" ".join([verdict.headline, *verdict.figures]) for verdict in self.verdicts), *self.notes]


def write_comparison(comparison: Comparison, path: str) -> str:
    """Returns `path`."""
    rows = {run.name: read_metrics(run.folder) for run in comparison.runs}
    metrics = [run.result.best.metric for run in comparison.runs if run.result.best]
    figures = {}
    for metric in dict.fromkeys([*metrics, "total_loss", "total_val_loss"]):
        series = {name: points_of(own, metric) for name, own in rows.items()}
        if any(series.values()):
            figures[metric] = charts.curves(series, "step", metric)
    return render("comparison.html", path, " and ".join(rows), {"comparison": comparison, "figures": figures})
