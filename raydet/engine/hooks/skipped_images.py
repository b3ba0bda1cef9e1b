"""Keeps account of the images that `data.on_bad_image: skip` passes over."""

from collections.abc import Callable
from typing import Any

from raydet.data.images.reading import most_skipped
from raydet.engine.hooks.base import StepHook
from raydet.utils import distributed
from raydet.utils.errors import InputError, some
from raydet.utils.secrets import redact


class SkippedImagesHook(StepHook):
    """Names each of them once, and ends the run if there are too many."""

    def __init__(self, every: int, images: int, say: Callable[[str], None]) -> None:
        self._every = every
        self._images = images
        self._say = say
        self.files: dict[str, str] = {}  # why each was skipped, on all ranks

    def is_due(self, step: int) -> bool:
        return bool(step % self._every == 0 or step == self.trainer.max_iter)

    def after_step(self) -> None:
        if self.is_due(self.step):
            self.gather()
            if len(self.files) > most_skipped(self._images):
                raise InputError(
                    f"{len(self.files)} of {self._images:,} training images cannot be read, and "
                    f"data.on_bad_image: skip "
                    f"allows 5%. Fix them, and the same command resumes: {some(self.files, 5)}"
                )

    def gather(self) -> None:
        """Every rank calls this together."""
        for skipped in distributed.from_all_ranks(self.trainer.data_loader.skipped):
            for file, cause in skipped.items():
                if redact(file) not in self.files:
                    self.files[redact(file)] = cause
                    self._say(f"Skipped, and replaced by another image: {cause}")

    def state_dict(self) -> dict[str, Any]:
        # Past the limit they start from none, since the user must mend some before the run can go on.
        return {"files": self.files if len(self.files) <= most_skipped(self._images) else {}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.files = saved["files"]
