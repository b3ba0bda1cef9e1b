"""TensorBoard's event files, in the run folder."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raydet.loggers.base import Logger, Picture, RunInfo
from raydet.utils import paths

_UPLOAD_SECONDS = 60


class TensorBoardLogger(Logger):
    """Each attempt writes the scalars anew from the run's history, so that a reader finds each of them once."""

    def start(self, run: RunInfo) -> None:
        self._folder = paths.join(run.folder, "tensorboard")
        self._local = paths.cache_path(self._folder)
        for folder in {self._folder, self._local}:
            for name in paths.listing(folder):
                if name.startswith("events.out.tfevents."):
                    paths.remove(paths.join(folder, name))
        self._scalars = _writer(self._local)
        self._images: Any = None
        self._step = run.step
        self._uploaded_at = time.monotonic()
        self._written = run.history.get(run.step, {})  # after a failure, that step may be finished again
        for step, scalars in run.history.items():
            for name, value in scalars.items():
                self._scalars.add_scalar(name, value, step)

    def log_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            if step != self._step or name not in self._written:
                self._scalars.add_scalar(name, value, step)
        self._scalars.flush()
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self._upload()

    def log_images(self, step: int, key: str, pictures: Sequence[Picture]) -> None:
        # In a folder of their own, as they cannot be written again.
        self._images = self._images or _writer(f"{self._local}/images", purge_step=self._step + 1)
        for number, picture in enumerate(pictures):
            pixels = picture.pixels.squeeze()
            self._images.add_image(f"{key}/{number}", pixels, step, dataformats="HWC"[: pixels.ndim])
        self._images.flush()

    def finish(self, failed: bool) -> None:
        for writer in filter(None, (self._scalars, self._images)):
            writer.close()
        self._upload()

    def _upload(self) -> None:
        self._uploaded_at = time.monotonic()
        for file in Path(self._local).rglob("events.*") if self._local != self._folder else ():
            paths.write_bytes(paths.join(self._folder, str(file.relative_to(self._local))), file.read_bytes())


def _writer(folder: str, **options: Any) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(folder, **options)
