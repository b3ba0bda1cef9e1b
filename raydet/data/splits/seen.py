"""What a model's weights have seen: the images that they, or any weights that they started from, were made with."""

import base64
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from raydet.data.images.hashes import HASH_BYTES
from raydet.data.records import Blobs
from raydet.utils import paths

# An image's uses, as bits.
TRAINED = 1
VALIDATED = 2  # so the best weights and their thresholds were chosen on it
UNSCORED = 4  # it is in a validation set of this very run, and is left out of the score
SHARED = 8  # it is to be scored, and others of its group were trained on
SCORED = 16  # this very run is validated on it

# Runs and weights files store these rows, so they are fixed. A hash is 0 where there is nothing to take it of.
ROW = np.dtype(
    [
        ("checksum", "<u8"),
        ("hash", "u1", (HASH_BYTES,)),  # perceptual
        ("layout", "<f4", (5,)),  # of its labels
        ("group", "<u8"),  # a `text_hash`
        ("roboflow_name", "<u8"),  # likewise
        ("uses", "u1"),
    ]
)


def text_hash(text: str | None) -> int:
    """What a row holds in place of a name."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8]) if text else 0


@dataclass(frozen=True)
class Seen:
    """A weights file has only the rows, and so nothing for the files and the labels."""

    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, ROW))
    _files: Blobs = field(default_factory=lambda: Blobs.of([]))
    _boxes: Blobs = field(default_factory=lambda: Blobs.of([]))

    @classmethod
    def of(cls, rows: np.ndarray, files: Sequence[str] = (), boxes: Sequence[bytes] = ()) -> Self:
        """`boxes` has each image's labels, as rows of four doubles."""
        nothing = [b""] * len(rows)
        return cls(rows, Blobs.of(list(map(os.fsencode, files)) or nothing), Blobs.of(boxes or nothing))

    def __len__(self) -> int:
        return len(self.rows)

    def files(self) -> list[str]:
        """Where each image was, so that its pixels can be compared while it is still there."""
        return [os.fsdecode(self._files.item(row)) for row in range(len(self))]

    def boxes(self, row: int) -> np.ndarray:
        """An image's labels."""
        return np.frombuffer(self._boxes.item(row)).reshape(-1, 4)

    def __repr__(self) -> str:
        """It tells one from another, since data that has been read is kept under the `repr` of its inputs."""
        return f"Seen({hashlib.sha256(self.rows.tobytes()).hexdigest()[:16]})"

    def __add__(self, later: Self) -> Self:
        """Both, with an image that has kept its content and its name listed once, at its later place."""
        if not len(self):
            return later
        rows = np.concatenate([self.rows, later.rows])
        files, boxes = self.files() + later.files(), Blobs.join([self._boxes, later._boxes])
        keys = list(zip(rows["checksum"].tolist(), map(paths.name, files), strict=True))
        last = {key: place for place, key in enumerate(keys)}
        np.bitwise_or.at(rows["uses"], np.array([last[key] for key in keys], int), rows["uses"].copy())
        kept = sorted(last.values())
        return self.of(rows[kept], [files[place] for place in kept], [boxes.item(place) for place in kept])

    def found_among(self, others: Self) -> Self:
        """With the file and the labels of each image that `others` has too."""
        files, row_of = others.files(), {checksum: row for row, checksum in enumerate(others.rows["checksum"].tolist())}
        rows = [row_of.get(checksum) for checksum in self.rows["checksum"].tolist()]
        boxes = [b"" if row is None else others._boxes.item(row) for row in rows]
        return self.of(self.rows, ["" if row is None else files[row] for row in rows], boxes)

    def handed_on(self) -> Self:
        """Without what holds only for the run itself."""
        rows = self.rows.copy()
        rows["uses"] &= TRAINED | VALIDATED | SHARED
        return replace(self, rows=rows)

    def as_document(self) -> dict[str, Any]:
        """For `seen.json`."""
        boxes = [_as_text(self._boxes.item(row)) for row in range(len(self))]
        return {"rows": _as_text(self.rows.tobytes()), "files": self.files(), "boxes": boxes}

    @classmethod
    def of_document(cls, content: dict[str, Any]) -> Self:
        """From `seen.json`, or from the part of it that a weights file has."""
        rows = np.frombuffer(base64.b64decode(content["rows"]), ROW)
        return cls.of(rows, content.get("files", ()), list(map(base64.b64decode, content.get("boxes", ()))))


def _as_text(content: bytes) -> str:
    return base64.b64encode(content).decode()
