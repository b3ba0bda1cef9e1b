"""Reads and writes videos frame by frame, with OpenCV."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from raydet.utils import downloads, paths
from raydet.utils.errors import InputError

VIDEO_SUFFIXES = (".mp4", ".mov", ".avi", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg")


def is_video(file: str) -> bool:
    return paths.suffix(file) in VIDEO_SUFFIXES


class Video:
    """Iterating gives its frames, upright."""

    def __init__(self, file: str) -> None:
        self._file, self._capture = file, cv2.VideoCapture(downloads.local_copy(file))
        if not self._capture.isOpened():
            raise InputError(f"{file} cannot be read as a video. Replace it.")
        self.rate = self._capture.get(cv2.CAP_PROP_FPS) or 25
        self._announced, self._count = int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0

    def __iter__(self) -> Iterator[Image.Image]:
        while (frame := self._capture.read()[1]) is not None:
            self._count += 1
            yield Image.fromarray(frame[..., ::-1])
        self._capture.release()

    def require_whole(self) -> None:
        """After the last frame. Some formats only estimate their length, so a few may be missing."""
        if self._count < max(0.9 * self._announced - 1, 1):
            raise InputError(f"{self._file} ends after {self._count:,} of {self._announced:,} frames. Replace it.")


@contextmanager
def video_writer(file: str, rate: float) -> Iterator[Any]:
    """Yields a function that adds a picture. The file appears at the end, with the frames so far."""
    with tempfile.TemporaryDirectory() as folder:
        local, writer = Path(folder, "video.mp4"), cv2.VideoWriter()

        def add(picture: Image.Image) -> None:
            if not writer.isOpened():
                writer.open(str(local), cv2.VideoWriter.fourcc(*"mp4v"), rate, picture.size)
            writer.write(np.ascontiguousarray(np.asarray(picture)[..., ::-1]))

        try:
            yield add
        finally:
            writer.release()
            if local.exists():
                paths.write_bytes(file, local.read_bytes())
