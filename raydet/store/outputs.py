"""The rule for every command's output: raydet overwrites only files that it wrote, and never an input.

A hidden list in each output folder names those files, with their checksums. One that was edited since is the user's.
"""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import PurePosixPath

import msgspec

from raydet.store import documents
from raydet.utils import paths
from raydet.utils.errors import InputError, some

FORMAT_VERSION = 1
LIST_NAME = ".raydet-outputs.json"
_BEING_WRITTEN = ""  # in place of a checksum, until the command has ended


class Outputs:
    """One command's files in a folder. Names are relative to it. `flag` is how the user names another place."""

    def __init__(self, folder: str, command: str, flag: str = "--out") -> None:
        self.folder = folder
        self._command = command
        self._flag = flag
        self._listed = _read_list(folder).get(command, {})

    def path(self, name: str) -> str:
        return paths.join(self.folder, name)

    def is_ours(self, name: str) -> bool:
        """Whether the file is there as this command left it."""
        if name not in self._listed or not _is_plain_file(self.path(name)):
            return False
        return self._listed[name] in (_BEING_WRITTEN, _checksum(self.path(name)))

    def earlier(self) -> list[str]:
        """The files that this command has left here before."""
        return [name for name in self._listed if self.is_ours(name)]

    def adopt(self, names: Iterable[str]) -> None:
        """Takes files for ours that say so themselves."""
        self._listed |= {name: _BEING_WRITTEN for name in names if name not in self._listed}

    def require_free(self, names: Iterable[str], inputs: Iterable[str] = ()) -> None:
        """Refuses, before any work, if one of `names` cannot be written, or if an input would be moved or replaced."""
        names = list(names)
        subfolders = () if paths.is_remote(self.folder) else map(os.path.dirname, names)  # a bucket has none
        for folder in sorted({"", *subfolders}):
            require_writable(self.path(folder), f"Name another place with {self._flag}.")
        present = [name for name in {*names, *self._listed} if paths.exists(self.path(name))]
        by_identity = {_identity(self.path(name)): name for name in present}
        if by_identity and (read := [file for file in inputs if _identity(file) in by_identity]):
            raise InputError(f"The output would replace the input {some(read)}. Name another place with {self._flag}.")
        if taken := sorted(self.path(name) for name in set(names) & set(present) if not self.is_ours(name)):
            raise InputError(
                f"{some(taken)} already exists, and raydet did not write it as it is now. "
                f"Move it, or name another place with {self._flag}."
            )

    @contextmanager
    def writing(self, names: Iterable[str]) -> Iterator[None]:
        """For the block that writes some of `names`. They are listed first, so a killed command leaves no stranger."""
        names = list(names)
        self._listed |= dict.fromkeys(names, _BEING_WRITTEN)
        self._save()
        try:
            yield
        finally:
            for name in names:
                self._listed.pop(name, None)
                if _is_plain_file(self.path(name)):
                    self._listed[name] = _checksum(self.path(name))
            self._save()

    def write(self, name: str, content: bytes) -> None:
        """Writes one file, if the rule allows it."""
        self.require_free([name])
        with self.writing([name]):
            paths.write_bytes(self.path(name), content)

    def remove_earlier(self) -> None:
        """Deletes what this command has left here before."""
        names = self.earlier()
        for name in names:
            paths.remove(self.path(name))
        self._forget(names)

    def set_earlier_aside(self) -> str | None:
        """Moves it to a folder of its own, and returns that.

        It is beside this one, unless this one has other files too, or is the only place that can be written to.
        """
        if not (names := self.earlier()):
            return None
        is_shared = self.folder == os.getcwd() or bool(set(paths.visible_files(self.folder)) - set(names))
        if is_shared or paths.write_fault(paths.parent(self.folder)):
            stem = self.path("earlier")
        else:
            stem = paths.join(paths.parent(self.folder), f"{paths.name(self.folder)}.old")
        aside = Outputs(unused_name(stem, time.strftime("-%Y%m%d-%H%M%S")), self._command)
        with aside.writing(names):
            for name in names:
                paths.move(self.path(name), aside.path(name))
        self._forget(names)
        return aside.folder

    def _forget(self, moved: list[str]) -> None:
        self._listed = {}
        self._save()
        for name in () if paths.is_remote(self.folder) else moved:
            while name := os.path.dirname(name):
                with suppress(OSError):  # it still has other files
                    os.rmdir(self.path(name))

    def _save(self) -> None:
        commands = _read_list(self.folder) | {self._command: self._listed}
        commands = {command: listed for command, listed in commands.items() if listed}
        if commands:
            documents.write(self.path(LIST_NAME), FORMAT_VERSION, {"commands": commands})
        else:
            paths.remove(self.path(LIST_NAME))


def require_writable(folder: str, way_on: str) -> None:
    """Refuses a folder in which no file can be made. `way_on` is the sentence that tells the user what to do."""
    if paths.is_file(folder):
        raise InputError(f"{folder} is a file, and not a folder. {way_on}")
    if fault := paths.write_fault(folder):
        raise InputError(f"{folder} cannot be written to ({fault}). {way_on}")


def one_file(path: str, command: str, flag: str = "--out") -> tuple[Outputs, str]:
    """For a command that writes a single file: its folder, and its name there."""
    return Outputs(paths.parent(path), command, flag), paths.name(path)


def require_new(path: str) -> None:
    """For a file that people go on to edit, which raydet therefore never takes for its own again."""
    folder, name = one_file(path, "")
    folder.require_free([name])


def written_below(folder: str, names: Iterable[str]) -> set[str]:
    """The paths of the files below `folder` that are as raydet wrote them. `names` lists all that are there."""
    subfolders = {parent for inner in set(map(os.path.dirname, names)) for parent in PurePosixPath(inner, "_").parents}
    written = set()
    for place in {paths.join(folder, str(subfolder)) for subfolder in subfolders}:
        for command in _read_list(place):
            outputs = Outputs(place, command)
            written |= set(map(outputs.path, outputs.earlier()))
    return written


def unused_name(path: str, suffix: str = "") -> str:
    """`path` with the suffix on its name, and a number too if that is taken."""
    stem = paths.name(path) + suffix
    names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(place for name in names if not paths.exists(place := paths.join(paths.parent(path), name)))


def _read_list(folder: str) -> dict[str, dict[str, str]]:
    """A damaged list counts as empty, so the files that it named are the user's from then on."""
    try:
        content = documents.read(paths.join(folder, LIST_NAME), FORMAT_VERSION) or {}
        commands = msgspec.convert(content.get("commands", {}), dict[str, dict[str, str]])
    except (documents.Damaged, msgspec.ValidationError):
        return {}
    # The list may have come with someone else's folder, and must not reach outside it.
    return {
        command: {name: checksum for name, checksum in listed.items() if not {"", ".."} & set(name.split("/"))}
        for command, listed in commands.items()
    }


def _is_plain_file(path: str) -> bool:
    return paths.is_file(path) and not os.path.islink(path)


def _identity(path: str) -> str:
    return paths.address(path) if paths.is_remote(path) else os.path.realpath(path)


def _checksum(path: str) -> str:
    with paths.open_input(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]  # type: ignore[arg-type]
