"""An evaluation as the run folder keeps it, so that runs can be compared and audited without predicting again."""

import hashlib
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from raydet.data.records import Records
from raydet.evaluation.evaluator import Evaluation, counts_by_class
from raydet.evaluation.matches import Matches
from raydet.evaluation.scoring import Scored
from raydet.store.detections import read_arrays, write_arrays
from raydet.utils import paths

_MATCH_ARRAYS = [item.name for item in fields(Matches) if item.name not in ("images", "classes")]


@dataclass(frozen=True)
class KeptSet:
    """One validation set. Shapes such as masks are not kept, only what they matched."""

    name: str
    truth: str  # the same for the same labels on the same images, however the classes are numbered
    classes: list[str]
    groups: list[str]  # r, c or f for each class
    sources: list[str]
    source: np.ndarray  # of each image
    rows: np.ndarray  # of `Detections`
    matches: Matches

    @classmethod
    def of(cls, scored: Scored) -> Self:
        records = scored.scorer.val.records
        names = list(records.classes), scored.scorer.groups.tolist(), list(records.sources)
        arrays = records.images.source, scored.detections.rows, scored.matches
        return cls(scored.scorer.val.name, truth_checksum(records), *names, *arrays)


@dataclass(frozen=True)
class KeptEvaluation:
    """That of one step's weights."""

    step: int
    task: str
    counts_by_class: bool
    sets: list[KeptSet]

    @classmethod
    def of(cls, evaluation: Evaluation, step: int) -> Self:
        sets = evaluation.sets
        return cls(step, sets[0].task, counts_by_class(sets), [KeptSet.of(scored) for scored in sets])

    def write(self, folder: str) -> None:
        about: dict[str, Any] = {"step": self.step, "task": self.task, "counts_by_class": self.counts_by_class}
        about["sets"] = []
        arrays: dict[str, np.ndarray] = {}
        for number, item in enumerate(self.sets):
            about["sets"].append({key: getattr(item, key) for key in ("name", "truth", "classes", "groups", "sources")})
            arrays |= {f"{number}/source": item.source, f"{number}/rows": item.rows}
            arrays |= {f"{number}/matches/{name}": getattr(item.matches, name) for name in _MATCH_ARRAYS}
        write_arrays(folder, about, arrays)

    @classmethod
    def read(cls, folder: str) -> Self | None:
        stored = read_arrays(folder)
        if stored is None:
            return None
        about, arrays = stored
        sets = []
        for number, names in enumerate(about.pop("sets")):
            source, rows = arrays[f"{number}/source"], arrays[f"{number}/rows"]
            matched = {name: arrays[key] for name in _MATCH_ARRAYS if (key := f"{number}/matches/{name}") in arrays}
            matches = Matches(len(source), len(names["classes"]), **matched)
            sets.append(KeptSet(**names, source=source, rows=rows, matches=matches))
        return cls(**about, sets=sets)


def truth_checksum(records: Records) -> str:
    """Of the images' names and sizes, and of the objects' boxes and class names."""
    objects = records.objects
    used = np.unique(objects.label[objects.label >= 0]).tolist()
    names = sorted(records.classes[label] for label in used)
    by_name = np.full(len(records.classes) + 1, -1)  # the last is for a region to ignore
    by_name[used] = [names.index(records.classes[label]) for label in used]
    digest = hashlib.sha256(ascii([names, [paths.name(file) for file in records.files()]]).encode())
    for column in (records.images.size, objects.image, objects.box, by_name[objects.label], objects.crowd):
        digest.update(np.ascontiguousarray(column, np.float64).tobytes())
    return digest.hexdigest()[:16]
