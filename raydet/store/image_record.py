"""images.json: which images a run held out and left out, and a checksum of each that it trains on."""

import base64
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from raydet.store import documents
from raydet.utils import paths

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ImageRecord:
    held_out: dict[str, list[str]]  # by training set
    left_out: dict[str, dict[str, str]]  # by training set and image: the validation image that it is a version of
    saw_left_out: bool  # a run that began under an earlier release has trained on them
    trained_on: dict[str, int]  # by validation set: how many of its images have a version in training
    checksums: np.ndarray  # in the order of the training set; 0 for an image that could not be read

    @classmethod
    def read(cls, folder: str) -> Self | None:
        content = documents.read(paths.join(folder, "images.json"), FORMAT_VERSION)
        return None if content is None else cls.of(content)

    @classmethod
    def of(cls, content: dict[str, Any]) -> Self:
        """From the document, without its version."""
        return cls(**content | {"checksums": np.frombuffer(base64.b64decode(content["checksums"]), "<u8")})

    def write(self, folder: str) -> None:
        checksums = base64.b64encode(self.checksums.astype("<u8").tobytes()).decode()
        documents.write(paths.join(folder, "images.json"), FORMAT_VERSION, asdict(self) | {"checksums": checksums})
