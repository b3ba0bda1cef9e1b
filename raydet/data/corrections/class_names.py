"""A decision names classes as the audit knew them. This gives their names of today."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from raydet.data.corrections.decisions import Decision, Listed
from raydet.data.labels import class_key, has_class, positions_in, spelling
from raydet.data.sets import LabelledSet
from raydet.utils.errors import InputError, suggest


def names_in_file(item: LabelledSet, names: Iterable[str | None]) -> dict[str, str]:
    """For a finding: what the set's files call each of these classes that they declare."""
    known = list(filter(None, names))
    positions = positions_in(item.declared_classes, known)
    in_file = item.annotations.records.classes
    return {name: in_file[position] for name, position in zip(known, positions, strict=True) if position is not None}


class ClassNames:
    """Only a decision's own set and `model.rename` decide a name, so it is the same whichever sets a command reads.

    Args:
        sets: Those that are read.
        chosen: `data.classes`.
        renamed: `model.rename`.
    """

    def __init__(self, sets: Sequence[LabelledSet], chosen: Sequence[str], renamed: Mapping[str, str | None]) -> None:
        lists = [chosen, *(item.records.classes for item in sets)]
        self._known = tuple(dict.fromkeys(spelling(name) for names in lists for name in names))
        # A name that is also given to another class, as in a swap, is still in use.
        new_names = list(filter(None, renamed.values()))
        self._replaced = {class_key(old): new for old, new in renamed.items() if new and not has_class(new_names, old)}
        self._told_apart = []  # by their case alone, as one list has both
        for names in lists:
            counts = Counter(map(class_key, set(map(spelling, names))))
            self._told_apart += [name for name in names if counts[class_key(name)] > 1]
        self._position = cache(self._position_in)

    def of_today(self, decision: Decision, item: LabelledSet) -> Decision:
        """The decision, in the names that the set `item` has now."""
        labelled_as = decision.labelled_as and self._name(decision.labelled_as, decision, item)
        suggested = decision.suggested and self._name(decision.suggested, decision, item)
        return replace(decision, labelled_as=labelled_as, suggested=suggested)

    def require_there(self, listed: Listed, today: Decision, item: LabelledSet, has_every_class: bool) -> None:
        """Refuses an accepted decision that would bring back a class under a name that is no longer in use."""
        if today.kind == "spurious":  # its label may have been the last of its class
            return
        name = today.new_class
        in_file = (listed.decision.names_in_file or {}).get(listed.decision.new_class)
        is_gone = in_file and not has_class(item.annotations.records.classes, in_file)
        if is_gone and not has_class(item.declared_classes, name):
            raise InputError(
                f"{listed}: {item.origin} no longer has the class '{name}'.\nIf it was renamed there, say so in "
                f"model.rename. To score a run from before that, give the set `rename: {{NEW_NAME: {name}}}`."
            )
        if has_every_class and today.kind != "bad_box" and not has_class(self._known, name):
            raise InputError(
                f"{listed}: no set of the job has the class '{name}'. {suggest(name, self._known)} "
                "If it was renamed, say so in model.rename. If it is new, list it in data.classes."
            )

    def _name(self, name: str, decision: Decision, item: LabelledSet) -> str:
        if decision.names_in_file is not None:
            in_file = decision.names_in_file.get(name)
        else:  # nothing tells whether a `rename` is newer than the audit, so a name that is in use holds
            in_file = name if self._position(item.records.classes, name) is None else None
        if in_file and (position := self._position(item.annotations.records.classes, in_file)) is not None:
            name = item.records.classes[position]
        name = self._replaced.get(class_key(name), name)
        position = self._position(item.records.classes, name)
        return spelling(name if position is None else item.records.classes[position])

    def _position_in(self, classes: tuple[str, ...], name: str) -> int | None:
        return positions_in(classes, [name, *self._told_apart])[0]
