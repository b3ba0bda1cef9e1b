"""Rank 0's wandb run, and a buffer in which any hook or model can leave images for it."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, get_event_storage

from raydet.engine.hooks.base import StepHook
from raydet.engine.scalars import ScalarReader
from raydet.job.schema import Wandb
from raydet.loggers.base import Logger, Picture
from raydet.loggers.wandb_run import WandbRun
from raydet.utils import private

# A storage has a buffer only while a hook empties it.
_buffers: WeakKeyDictionary[EventStorage, list[tuple[int, str, list[Picture]]]] = WeakKeyDictionary()


def put_images(key: str, images: Sequence[np.ndarray], metadata: Sequence[Mapping[str, Any]] | None = None) -> None:
    """Logs images at the current step. Call it on rank 0, from a hook or a model.

    Args:
        key: The name to log them under.
        images: BGR arrays of shape (height, width, 3).
        metadata: A dict for each image, whose `ori_filename` becomes its caption.
    """
    if metadata is not None and len(metadata) != len(images):
        raise ValueError(f"put_images('{key}') got {len(images)} images and metadata for {len(metadata)}.")
    storage = get_event_storage()
    if storage in _buffers:
        pictures = [
            Picture(
                _as_bytes(np.asarray(image)[..., ::-1] if np.ndim(image) == 3 else image), _caption(metadata, index)
            )
            for index, image in enumerate(images)
        ]
        _buffers[storage].append((storage.iter + 1, key, pictures))


def _caption(metadata: Sequence[Mapping[str, Any]] | None, index: int) -> str:
    return str(((metadata and metadata[index]) or {}).get("ori_filename", f"image_{index}"))


def _as_bytes(image: Any) -> np.ndarray:
    """A copy, as its owner may draw on it again."""
    return np.clip(image, 0, 255).astype(np.uint8)


class WandbHook(StepHook):
    """Logs scalars and images to wandb from rank 0, each under its own step.

    Args:
        folder: Where wandb keeps its files.
        name: The run's name.
        run_id: Give the same id again to continue a run.
        config: The run's config.
        period: The number of steps between logs of scalars. Images are logged when they are put.
        settings: `project`, `entity`, `group`, `tags`, `mode` and `upload_images`, as in a job's `wandb` section.
    """

    def __init__(
        self,
        folder: str,
        *,
        name: str | None = None,
        run_id: str | None = None,
        config: Mapping[str, Any] | None = None,
        period: int = 20,
        **settings: Any,
    ) -> None:
        self._period = period
        checked = Wandb(**settings)
        self.run = WandbRun(checked, folder, name, run_id, config or {}) if comm.is_main_process() else None
        self._loggers: list[Logger] = [self.run] if self.run else []

    def before_train(self) -> None:
        self._scalars = ScalarReader(self.trainer.iter)
        if self.run:
            _buffers.setdefault(self.trainer.storage, [])
            self.run.start()

    def after_step(self) -> None:
        self._log_images()
        if self.step % self._period == 0:
            self.flush()

    def after_train(self) -> None:
        self.finish(failed=isinstance(sys.exception(), Exception))

    def finish(self, failed: bool) -> None:
        self.flush()
        for logger in self._loggers:
            logger.finish(failed)

    def flush(self) -> None:
        self._log_images()
        if self.run:
            for step, scalars in self._scalars.read(self.trainer.storage).items():
                for logger in self._loggers:
                    logger.log_scalars(step, scalars)

    def _log_images(self) -> None:
        storage = self.trainer.storage
        from_detectron2 = private.take_images(storage)
        if not self.run or storage not in _buffers:
            return
        entries = _buffers[storage]
        _buffers[storage] = []
        for name, image, iteration in from_detectron2:
            pixels = torch.as_tensor(image).detach().cpu()
            pixels = pixels.float() * 255 if pixels.is_floating_point() else pixels
            entries.append((iteration + 1, name, [Picture(_as_bytes(pixels.permute(1, 2, 0).numpy()), name)]))
        for step, key, pictures in entries:
            for logger in self._loggers:
                logger.log_images(step, key, pictures)
