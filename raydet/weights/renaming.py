"""`model.rename`: what each class of the starting weights is called now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raydet.data.labels import has_class, positions_in, spelling
from raydet.utils.errors import InputError, some, suggest

Rename = Mapping[str, str | None]  # None drops the class


@dataclass(frozen=True)
class Renaming:
    """The classes of some weights, before and after a job's `model.rename`."""

    before: tuple[str, ...]
    after: tuple[str | None, ...]  # None for a class that is dropped, or is merged into another
    applied: dict[str, str | None]  # the entries that did something, by the weights' own spelling
    notes: tuple[str, ...]  # what the user should hear

    @classmethod
    def of(cls, names: Sequence[str], rename: Rename, done: Rename, source: str) -> "Renaming":
        """Applies all the entries at once, so that two classes can swap their names.

        Args:
            names: The classes of the weights.
            rename: The job's `model.rename`.
            done: That of the run which made the weights. A job file is often kept from one round to the next,
                so an entry that is in both is not applied again.
            source: How a message names the weights.
        """
        applied: dict[str, str | None] = {}
        skipped = []
        for (old, new), label in zip(rename.items(), positions_in(names, list(rename)), strict=True):
            is_done = old in done and done[old] == new and old != new
            has_new_name = label is None and new is not None and has_class(names, new)
            if is_done or has_new_name:
                skipped.append(old)
            elif label is None:
                raise InputError(f"model.rename names '{old}', which is no class of {source}. {suggest(old, names)}")
            else:
                applied[names[label]] = new and new.strip()
        notes = [f"model.rename leaves out {some(skipped, 8)}, as {source} has the change already."] if skipped else []

        after = [applied.get(name, name) for name in names]
        # Where classes are merged, the rows are those of the one that had the name, or else of the first in the key.
        in_turn = [name for name in names if name not in applied] + list(applied)
        keepers: dict[str, str] = {}
        for name in in_turn:
            label = names.index(name)
            if (new := after[label]) is None:
                continue
            (place,) = positions_in(list(keepers), [new]) if name in applied else (None,)
            if place is None:
                keepers[spelling(new)] = name
            else:
                after[label] = None
                notes.append(f"'{name}' is merged into '{new}', which starts from '{list(keepers.values())[place]}'.")
        return cls(tuple(names), tuple(after), applied, tuple(notes))

    @property
    def classes(self) -> tuple[str, ...]:
        """Those that are left, in the weights' order and under their new names."""
        return tuple(name for name in self.after if name is not None)

    def labels_of(self, classes: Sequence[str]) -> list[int | None]:
        """For each of a model's `classes`, the label in the weights that it starts from."""
        labels = [label for label, name in enumerate(self.after) if name is not None]
        return [None if place is None else labels[place] for place in positions_in(self.classes, classes)]
