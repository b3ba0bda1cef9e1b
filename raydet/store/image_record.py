"""images.json: which images a run held out and left out, and a checksum of each that it trains on."""

import base64
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from raydet.store import documents
from raydet.utils import paths

FORMAT_VERSION = 2  # 1 also counted the validation images that were `trained_on`


@dataclass(frozen=True)
class ImageRecord:
    held_out: dict[str, list[str]]  # by training set
    left_out: dict[str, dict[str, str]]  # by training set and image: the scored image that it is too like
    checksums: np.ndarray  # in the order of the training set; 0 for an image that could not be read
    lists_all_trained: bool = True  # false where an earlier release left images out only in mid-run

    @classmethod
    def read(cls, folder: str) -> Self | None:
        content = documents.read(paths.join(folder, "images.json"), FORMAT_VERSION)
        return None if content is None else cls.of(content)

    @classmethod
    def of(cls, content: dict[str, Any]) -> Self:
        """From the document, without its version."""
        checksums = np.frombuffer(base64.b64decode(content["checksums"]), "<u8")
        return cls(content["held_out"], content["left_out"], checksums, not content.get("saw_left_out"))

    @classmethod
    def in_weights(cls, parts: dict[str, Any], file: str) -> Self:
        """From the `run` of a weights file. Only format 2 of those listed images by name."""
        if "images.json" not in parts:
            return cls({}, {}, np.zeros(0, np.uint64))
        return cls.of(documents.opened(parts["images.json"], file, FORMAT_VERSION))

    def write(self, folder: str) -> None:
        checksums = base64.b64encode(self.checksums.astype("<u8").tobytes()).decode()
        content = {"held_out": self.held_out, "left_out": self.left_out, "checksums": checksums}
        documents.write(paths.join(folder, "images.json"), FORMAT_VERSION, content)
