"""What accepted decisions do to the labels of one image. It reads and writes nothing.

The decisions on one object, over all rounds, make its history. The label file may have reached any point of that,
so each history looks for its label, and takes it from there to the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto

from raydet.data.corrections.decisions import SAME_OBJECT, Box, Decision, Place, is_same_box
from raydet.data.readers.shapes import iou

_REDRAWN = 0.7  # the IoU from which a box that a person drew is the one that was suggested


class Outcome(IntEnum):
    """What became of a decision. Where an image is in several sets, the first of these counts."""

    APPLIED = auto()
    CARRIED_OUT = auto()  # by the label file, or by another decision
    CONTRADICTED = auto()  # by another decision on the same label
    STALE = auto()  # its label has changed since the audit


@dataclass(eq=False)
class Label:
    """One object of an image."""

    name: str
    box: Box
    row: int | None = None  # in `Records.objects`, unless a decision has added it
    is_removed: bool = False
    is_moved: bool = False
    rotated_box: Sequence[float] | None = None

    @property
    def place(self) -> Place:
        return Place(self.box, self.rotated_box)


@dataclass(frozen=True)
class _Step:
    """A decision with its number, and the object's class and place after it."""

    number: int
    decision: Decision
    name: str
    place: Place

    @property
    def box(self) -> Box:
        return self.place.box


@dataclass(eq=False)
class _History:
    steps: list[_Step]
    labels: list[Label] = field(default_factory=list)  # in the file, which may have one box twice
    done: int = 0  # how many of the steps the file has carried out

    @property
    def first(self) -> Decision:
        return self.steps[0].decision

    @property
    def last(self) -> _Step:
        return self.steps[-1]

    @property
    def is_removed(self) -> bool:
        return self.last.decision.kind == "spurious"

    def leads_to(self, decision: Decision) -> bool:
        """Whether the decision is about the object as this history leaves it."""
        if self.is_removed:
            return False
        if decision.kind == "missing":
            return self.last.name == decision.new_class and self.last.place.iou(decision.new_place) >= SAME_OBJECT
        return decision.is_on(self.last.name, self.last.box)

    def has_been(self, name: str, box: Box) -> bool:
        """Whether one of its decisions is about a label of this class and box."""
        return any(step.decision.is_on(name, box) for step in self.steps)

    def has_passed(self, decision: Decision) -> bool:
        """Whether it has already changed the label that the decision is about."""
        return decision.kind != "missing" and self.has_been(str(decision.labelled_as), decision.bbox)

    def add(self, number: int, decision: Decision) -> None:
        name = decision.new_class if decision.kind == "wrong_class" else self.last.name
        place = decision.new_place if decision.kind == "bad_box" else self.last.place
        self.steps.append(_Step(number, decision, name, place))


def apply_decisions(labels: list[Label], decisions: Sequence[Decision]) -> list[Outcome]:
    """Changes `labels` in place, and returns each decision's outcome. Both must spell a class alike."""
    histories, outcomes = _histories(decisions)
    _join_rounds_out_of_order(histories, labels)
    undisputed = list(labels)
    for find in (_find_as_audited, _find_as_mended, _find_duplicates):
        for history in histories:
            find(history, undisputed)
            undisputed = [label for label in undisputed if label not in history.labels]
    # What is added comes last, since another label may be moved to its place.
    for history in sorted(histories, key=lambda history: not history.labels):
        outcome = _finish(history) if history.labels else _finish_without_label(history, labels, undisputed)
        for place, step in enumerate(history.steps):
            own = Outcome.CARRIED_OUT if place < history.done else outcome
            outcomes[step.number] = min(own, outcomes.get(step.number, own))
    return [outcomes[number] for number in range(len(decisions))]


def _histories(decisions: Sequence[Decision]) -> tuple[list[_History], dict[int, Outcome]]:
    """Also returns the outcomes of the decisions that only repeat or contradict others."""
    histories: list[_History] = []
    outcomes = {}
    for number, decision in enumerate(decisions):
        # Two labels that were moved to one box are one label to the next round.
        if owners := [history for history in histories if history.leads_to(decision)]:
            outcome = Outcome.CARRIED_OUT if decision.kind == "missing" else None
        elif owners := [history for history in histories if history.has_passed(decision)][:1]:
            outcome = _as_second_decision(decision, owners[0])
        else:
            histories.append(_History([_Step(number, decision, decision.new_class, decision.new_place)]))
            continue
        if outcome:
            outcomes[number] = outcome
        else:
            for history in owners:
                history.add(number, decision)
    return histories, outcomes


def _as_second_decision(decision: Decision, history: _History) -> Outcome | None:
    """For one on a label that is changed already. None if it goes with that change, as a new box does with a class."""
    now = history.last
    if decision.kind == "spurious" or history.is_removed:
        agrees = decision.kind == "spurious" and history.is_removed
    elif decision.kind == "wrong_class" and now.name != decision.labelled_as:
        agrees = now.name == decision.new_class
    elif decision.kind == "bad_box" and not is_same_box(now.box, decision.bbox):
        agrees = now.place.iou(decision.new_place) >= SAME_OBJECT
    else:
        return None
    return Outcome.CARRIED_OUT if agrees else Outcome.CONTRADICTED


def _join_rounds_out_of_order(histories: list[_History], labels: Sequence[Label]) -> None:
    """A history may start at a label that the file lacks, and that one further down makes."""
    for later in list(histories):
        if later.first.kind == "missing" or any(later.first.is_on(label.name, label.box) for label in labels):
            continue
        if earlier := next((other for other in histories if other is not later and other.leads_to(later.first)), None):
            earlier.steps += later.steps
            histories.remove(later)


def _find_as_audited(history: _History, labels: Sequence[Label]) -> None:
    history.labels = [label for label in labels if history.first.is_on(label.name, label.box)]


def _find_as_mended(history: _History, labels: Sequence[Label]) -> None:
    """Looks for the label after each step, the last first. A person may have drawn the box a little differently."""
    if history.labels:
        return
    best = 0.0
    for done, step in reversed(list(enumerate(history.steps, 1))):
        decision = step.decision
        if decision.kind == "spurious":
            continue
        least = SAME_OBJECT if decision.kind == "missing" else _REDRAWN
        for label in _new_since(decision, labels):
            # The file may have only the second of two decisions on one label.
            for name, place in ((step.name, step.place), (decision.new_class, decision.new_place)):
                overlap = label.place.iou(place)
                is_nearer = iou(label.box, place.box) >= iou(label.box, decision.bbox)
                if label.name == name and is_nearer and overlap >= least and overlap > best:
                    best = overlap
                    history.labels = [label]
                    history.done = done


def _find_duplicates(history: _History, labels: Sequence[Label]) -> None:
    """A step may make the label the same as another. The decisions after it are about both."""
    if history.labels:
        history.labels += [label for label in labels if history.has_been(label.name, label.box)]


def _new_since(decision: Decision, labels: Sequence[Label]) -> list[Label]:
    """Less those that the audit saw beside the decision's own."""
    return [label for label in labels if not any(is_same_box(label.box, box) for box in decision.neighbours)]


def _finish(history: _History) -> Outcome:
    end = history.last
    is_to_move = any(step.decision.kind == "bad_box" for step in history.steps[history.done :])
    is_to_move |= iou(history.labels[0].box, end.box) < SAME_OBJECT
    for label in history.labels:
        label.name = end.name
        label.is_removed = history.is_removed
        if is_to_move:
            label.box = end.box
            label.is_moved = True
            label.rotated_box = end.place.rotated_box
    return Outcome.APPLIED


def _finish_without_label(history: _History, labels: list[Label], undisputed: Sequence[Label]) -> Outcome:
    """`undisputed` are the labels that belong to no history."""
    if any(_is_changed(step, label) for step in history.steps for label in _new_since(step.decision, undisputed)):
        return Outcome.STALE
    if history.is_removed:
        return Outcome.CARRIED_OUT
    end = history.last
    if history.first.kind != "missing":  # it may have become one with another label
        is_merged = any(label.name == end.name and is_same_box(label.box, end.box) for label in labels)
        return Outcome.CARRIED_OUT if is_merged else Outcome.STALE
    for label in _new_since(end.decision, labels):
        if not label.is_removed and label.name == end.name and label.place.iou(end.place) >= SAME_OBJECT:
            return Outcome.CARRIED_OUT
    labels.append(Label(end.name, end.box, rotated_box=end.place.rotated_box))
    return Outcome.APPLIED


def _is_changed(step: _Step, label: Label) -> bool:
    """Whether the label is the step's object, which a person has added, moved or renamed in a way of their own."""
    is_near = label.place.iou(step.place) >= SAME_OBJECT
    if step.decision.kind == "missing":
        return is_near
    return is_same_box(label.box, step.box) or (is_near and label.name == step.name)
