"""What accepted decisions do to the labels of one image. It reads and writes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto

from raydet.data.corrections.decisions import SAME_OBJECT, Box, Decision, iou, is_same_box

_REDRAWN = 0.7  # the IoU from which a box that a person drew is the one that was suggested


class Outcome(IntEnum):
    """What became of a decision. Where an image is in several sets, the first of these counts."""

    APPLIED = auto()
    CARRIED_OUT = auto()  # by the label file, or by another decision
    CONTRADICTED = auto()  # by another decision on the same label
    STALE = auto()  # its label has changed since the audit


@dataclass
class Label:
    """One object, as the decisions so far have left it."""

    name: str
    box: Box
    row: int | None  # in `Records.objects`, unless a decision has added it
    is_removed: bool = False
    is_moved: bool = False
    past: list[tuple[int, str, Box]] = field(default_factory=list)  # each decision on it, with its class and box before


class ImageEdits:
    """Plays an image's accepted decisions on its `labels`, in place. Both must spell a class alike."""

    def __init__(self, labels: list[Label], decisions: Sequence[Decision]) -> None:
        self._labels = labels
        self._decisions = decisions
        self._outcomes: dict[int, Outcome] = {}

    def play(self) -> list[Outcome]:
        """Returns each decision's outcome."""
        self._play_what_fits()
        # Only now is it sure that no other decision makes the label that one of these would remove.
        for number, decision in enumerate(self._decisions):
            if number not in self._outcomes and decision.kind == "spurious" and self._is_gone(decision):
                gone = Label(str(decision.labelled_as), decision.bbox, None, is_removed=True)
                self._labels.append(gone)
                self._outcomes[number] = self._carried_out(number, gone)
        self._play_what_fits()
        return [self._outcomes.get(number, Outcome.STALE) for number in range(len(self._decisions))]

    def _play_what_fits(self) -> None:
        """In their order. A decision on a label that a later one makes is tried again after that."""
        settled = -1
        while settled < len(self._outcomes):
            settled = len(self._outcomes)
            for number, decision in enumerate(self._decisions):
                if number not in self._outcomes:
                    outcome = self._add(number) if decision.kind == "missing" else self._change(number)
                    if outcome:
                        self._outcomes[number] = outcome

    @property
    def _present(self) -> list[Label]:
        return [label for label in self._labels if not label.is_removed]

    def _add(self, number: int) -> Outcome | None:
        decision = self._decisions[number]
        there = [label for label in self._present if iou(label.box, decision.new_box) >= SAME_OBJECT]
        if any(label.name == decision.new_class for label in there) or self._is_followed_up(number):
            return Outcome.CARRIED_OUT
        if any(label.row is not None and not label.past for label in there):  # someone has given it another class
            return None
        self._labels.append(Label(decision.new_class, decision.new_box, None))
        return Outcome.APPLIED

    def _change(self, number: int) -> Outcome | None:
        decision = self._decisions[number]
        # A file may have one box twice, which cleaning hid from the audit.
        if labels := [label for label in self._present if _is_on(decision, label.name, label.box)]:
            for label in labels:
                self._apply(number, label)
            return Outcome.APPLIED
        if decision.kind != "spurious" and (result := self._result_of(decision)):
            return self._carried_out(number, result)
        if self._is_followed_up(number):
            return Outcome.CARRIED_OUT
        changed = [label for label in self._labels if any(_is_on(decision, name, box) for _, name, box in label.past)]
        outcomes = [self._change_again(number, label) for label in changed]
        return min(outcomes, default=None)

    def _apply(self, number: int, label: Label) -> None:
        decision = self._decisions[number]
        label.past.append((number, label.name, label.box))
        if decision.kind == "spurious":
            label.is_removed = True
        elif decision.kind == "wrong_class":
            label.name = decision.new_class
        else:
            label.box = decision.new_box
            label.is_moved = True
        # An earlier round has added it, and the file already has it where this round puts it.
        if label.row is None and any(other is not label for other in self._like(decision, label.name, label.box)):
            label.is_removed = True

    def _change_again(self, number: int, label: Label) -> Outcome:
        """For a label that another decision has changed. A new class and a new box go together."""
        decision = self._decisions[number]
        if decision.kind == "spurious" or label.is_removed:
            agree = decision.kind == "spurious" and label.is_removed
            return Outcome.CARRIED_OUT if agree else Outcome.CONTRADICTED
        if decision.kind == "wrong_class" and label.name != decision.labelled_as:
            return Outcome.CARRIED_OUT if label.name == decision.new_class else Outcome.CONTRADICTED
        if decision.kind == "bad_box" and not is_same_box(label.box, decision.bbox):
            return Outcome.CARRIED_OUT if iou(label.box, decision.new_box) >= SAME_OBJECT else Outcome.CONTRADICTED
        self._apply(number, label)
        return Outcome.APPLIED

    def _carried_out(self, number: int, label: Label) -> Outcome:
        decision = self._decisions[number]
        label.past.append((number, str(decision.labelled_as), decision.bbox))
        return Outcome.CARRIED_OUT

    def _result_of(self, decision: Decision) -> Label | None:
        """The label as the decision wants it, by itself or with another decision on the same label."""
        on_it = [other for other in self._decisions if _is_on(other, str(decision.labelled_as), decision.bbox)]
        if decision.kind == "wrong_class":
            wanted = [(decision.new_class, other.new_box) for other in on_it]
        else:
            wanted = [(other.new_class, decision.new_box) for other in on_it]
        for name, box in wanted:
            for label in self._like(decision, name, box):
                if iou(label.box, box) >= iou(label.box, decision.bbox):
                    return label
        return None

    def _like(self, decision: Decision, name: str, box: Box) -> list[Label]:
        return [label for label in self._new_since(decision) if label.name == name and iou(label.box, box) >= _REDRAWN]

    def _new_since(self, decision: Decision) -> list[Label]:
        """The labels, less those that the audit saw beside the decision's own."""
        return [label for label in self._present if not any(is_same_box(label.box, box) for box in decision.neighbours)]

    def _is_followed_up(self, number: int) -> bool:
        """Whether a later decision, which is settled, was about the label that this one makes."""
        decision = self._decisions[number]
        return decision.kind != "spurious" and any(
            later > number and name == decision.new_class and is_same_box(box, decision.new_box)
            for label in self._labels
            for later, name, box in label.past
        )

    def _is_gone(self, decision: Decision) -> bool:
        """Whether its label was deleted, and not just moved or given another class."""
        return not any(
            is_same_box(label.box, decision.bbox)
            or (label.name == decision.labelled_as and iou(label.box, decision.bbox) >= SAME_OBJECT)
            for label in self._new_since(decision)
            if label.row is not None and not label.past
        )


def _is_on(decision: Decision, name: str, box: Box) -> bool:
    return decision.kind != "missing" and name == decision.labelled_as and is_same_box(box, decision.bbox)
