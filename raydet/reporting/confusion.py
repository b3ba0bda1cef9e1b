"""A confusion matrix as analysis.json keeps it and as the page shows it, for any number of classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_MOST_CLASSES = 40  # so many columns fit the page
_MOST_PAIRS = 15


@dataclass(frozen=True)
class Cell:
    """`share` is of its row. `kind` is `right`, `wrong`, or `mixed` where both are counted together."""

    count: int
    share: float
    kind: str
    column: str


def condensed(matrix: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """The entries of a set's analysis. `matrix` is true class by predicted class, with the background last in each.

    Classes that nothing was counted for are left out. Of too many, those in the most mistakes are kept, and the rest
    share one row and one column, so that no count is lost.
    """
    involved = (matrix.sum(0) + matrix.sum(1))[:-1]
    mistakes = involved - 2 * matrix.diagonal()[:-1]
    present = np.flatnonzero(involved)
    shown = np.sort(present[np.lexsort((-involved[present], -mistakes[present]))][:_MOST_CLASSES])
    others = len(present) - len(shown)
    size = len(shown) + (2 if others else 1)
    place = np.full(len(matrix), len(shown))
    place[shown] = np.arange(len(shown))
    place[-1] = size - 1
    rows, columns = np.nonzero(matrix)
    smaller = np.zeros((size, size), int)
    np.add.at(smaller, (place[rows], place[columns]), matrix[rows, columns])

    pairs = [
        [classes[row], classes[column], int(matrix[row, column])]
        for row, column in zip(rows, columns, strict=True)
        if row != column and max(row, column) < len(classes)
    ]
    return {
        "confusion": smaller.tolist(),
        "confusion_classes": [classes[label] for label in shown],
        "other_classes": others,
        "most_confused": sorted(pairs, key=lambda pair: -pair[2])[:_MOST_PAIRS],
    }


def as_table(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The `columns`, and the `rows` as names with cells. Up to format 2, the matrix had the classes of the curves."""
    classes = entry.get("confusion_classes", entry["classes"])
    others = entry.get("other_classes", 0)
    names = [*classes, f"{others:,} other classes" if others > 1 else "1 other class"] if others else classes
    columns = [*names, "background (missed)"]
    rows = []
    for row, (name, counts) in enumerate(zip([*names, "background (false alarm)"], entry["confusion"], strict=True)):
        cells = []
        for column, count in enumerate(counts):
            kind = "wrong"
            if row == column:
                kind = "right" if row < len(classes) else "mixed"
            cells.append(Cell(count, count / max(sum(counts), 1), kind, columns[column]))
        rows.append((name, cells))
    return {"columns": columns, "rows": rows}
