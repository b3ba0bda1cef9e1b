"""The report's charts, as SVG. Text stays text, so the browser's fonts draw any script."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import matplotlib
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter
from matplotlib.transforms import Bbox

from raydet.reporting.text import printable

Points = Sequence[tuple[float, float]]
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "axes.prop_cycle": cycler(
        color=[*matplotlib.color_sequences["tab20"][::2], *matplotlib.color_sequences["tab20"][1::2]]
    ),
}


def chart(plot: Callable[..., None]) -> Callable[..., str]:
    """Turns a function that draws on axes into one that returns a data URL."""

    @wraps(plot)
    def as_url(*arguments: Any, height: float = 3.2, **options: Any) -> str:
        with (
            matplotlib.rc_context(_STYLE),
            warnings.catch_warnings(action="ignore"),
        ):  # of glyphs that its own font lacks
            figure = Figure((5.6, height), layout="constrained")
            plot(figure.subplots(), *arguments, **options)
            buffer = io.BytesIO()
            figure.savefig(buffer, format="svg")
        return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"

    return as_url


def _label(text: object) -> str:
    text = printable(text)
    return text if len(text) <= 40 else f"{text[:39]}…"


@chart
def curves(
    axes: Axes, series: Mapping[str, Points], x: str, y: str, best: tuple[float, float] | None = None, **limits: Any
) -> None:
    drawn = {
        name: axes.plot(*zip(*points, strict=True), marker="." if len(points) < 30 else "")[0]
        for name, points in series.items()
        if points
    }
    if best:
        drawn["best"] = axes.plot(*best, "k*", markersize=11)[0]
    axes.set(xlabel=x, ylabel=_label(y), **limits)
    outside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": 7} if len(drawn) > 5 else {}
    axes.legend(list(drawn.values())[:20], list(map(_label, drawn))[:20], **outside)


@chart
def against_frequency(axes: Axes, classes: Mapping[str, tuple[int, float]]) -> None:
    counts, scores = np.array(list(classes.values())).T
    axes.scatter(counts.clip(0.5), scores, s=28 if len(classes) < 100 else 6)
    axes.set(xscale="log", xlabel="training images with the class", ylabel="box AP", ylim=(-3, 105))
    axes.xaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter(minor_thresholds=(2, 1)))
    axes.margins(x=0.2)
    if len(classes) > 20:
        return
    axes.autoscale_view()
    taken: list[Bbox] = []
    for name, (images, ap) in classes.items():
        text = axes.annotate(_label(name), (max(images, 0.5), ap), (4, 4), textcoords="offset points")
        if (place := text.get_window_extent()).count_overlaps(taken):
            text.remove()  # neither name could be read, and the table has both
        else:
            taken.append(place)


@chart
def effect(axes: Axes, points: Sequence[tuple[Any, float]], y: str) -> None:
    """A dot for each trial. Settings that are not numbers get a row each, with a bar at their mean."""
    if all(isinstance(value, float | int) for value, _ in points):
        axes.scatter(*zip(*points, strict=True))
        axes.set(ylabel=_label(y))
        return
    values = list(dict.fromkeys(value for value, _ in points))
    for row, value in enumerate(values):
        scores = [score for own, score in points if own == value]
        axes.plot(scores, [row] * len(scores), "o", color="C0", alpha=0.7)
        axes.plot(np.mean(scores), row, "k|", markersize=18)
    axes.set_yticks(range(len(values)), list(map(_label, values)))
    axes.set(xlabel=_label(y), ylim=(len(values) - 0.5, -0.5))
