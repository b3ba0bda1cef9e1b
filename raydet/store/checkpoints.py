"""Checkpoints: each has a folder of its own, and exists only once its manifest, written last, does."""

import hashlib
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from raydet.store import documents
from raydet.store.documents import Damaged
from raydet.store.weights import deserialise, serialise
from raydet.utils import paths

FORMAT_VERSION = 2  # adds the hooks that a failure kept from finishing the step
_NAME = re.compile(r"step-(\d+)-[0-9a-f]+")


def step_of(name: str) -> int:
    return int(name.split("-")[1])


class Checkpoints:
    def __init__(self, run_folder: str) -> None:
        self.folder = paths.join(run_folder, "checkpoints")

    def _all(self) -> list[str]:
        return sorted(filter(_NAME.fullmatch, paths.listing(self.folder)), key=step_of, reverse=True)

    def names(self) -> list[str]:
        """Those that were written to the end, newest first."""
        return [name for name in self._all() if paths.is_file(paths.join(self.folder, name, "manifest.json"))]

    def newest_step(self) -> int:
        return max(map(step_of, self.names()), default=0)

    def write(self, step: int, state: dict[str, Any], keep: int) -> str:
        """Returns the new checkpoint's folder."""
        name = f"step-{step:08}-{uuid.uuid4().hex[:8]}"
        folder, content = paths.join(self.folder, name), serialise(state)
        manifest = {"step": step, "bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        try:
            paths.write_bytes(paths.join(folder, "state.pt"), content)
            documents.write(paths.join(folder, "manifest.json"), FORMAT_VERSION, manifest)
        except OSError:
            with suppress(OSError):
                paths.remove(folder)
            raise
        # Any other at this step or later was damaged or cut off, or the run would have resumed from it.
        kept = [name, *(other for other in self.names() if step_of(other) < step)][:keep]
        for other in set(self._all()) - set(kept):
            paths.remove(paths.join(self.folder, other, "manifest.json"))
            paths.remove(paths.join(self.folder, other))
        return folder

    def read(self, name: str) -> dict[str, Any]:
        state: dict[str, Any] = deserialise(self._verified(name))
        return state

    def _verified(self, name: str) -> bytes:
        folder = paths.join(self.folder, name)
        manifest = documents.read(paths.join(folder, "manifest.json"), FORMAT_VERSION) or {}
        file = paths.join(folder, "state.pt")
        content = paths.read_bytes(file) if paths.is_file(file) else b""
        if hashlib.sha256(content).hexdigest() != manifest.get("sha256"):
            raise Damaged(f"{file} does not match its checksum.")
        return content

    def newest_sound(self, warn: Callable[[str], None]) -> str | None:
        """The checkpoint to resume from, or None if the run has never saved one."""
        names = self.names()
        for name in names:
            try:
                self._verified(name)
            except Damaged:
                warn(f"The checkpoint {name} is damaged, so the one before it is tried.")
            else:
                return name
        if names:
            raise Damaged(f"Every checkpoint in {self.folder} is damaged. Restore one, or start over with --fresh.")
        return None
