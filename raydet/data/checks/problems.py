"""What is wrong with the data: fatal faults, and changes that the user must hear about."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from raydet.utils.errors import InputError, some
from raydet.utils.secrets import redact

SHIFTS = ("empty_images_differ", "classes_differ", "sizes_differ")  # how a set can differ from the training set
_EXAMPLES, _ROOM_FOR_EXAMPLES = 5, 120  # how many a message has, and in how many characters before the last
MOST_PICTURES = 12  # cases of one problem that its page shows


class Shown(NamedTuple):
    """An image on the page of problems. Boxes are rows of x, y, width and height."""

    file: str
    boxes: Sequence[Sequence[float]] = ()
    bad_boxes: Sequence[Sequence[float]] = ()
    role: str = ""  # such as `training`


Pictures = Sequence[Sequence[Shown]]  # for each case, the images that belong side by side


@dataclass(frozen=True)
class Problem:
    kind: str
    severity: Literal["error", "warning"]
    dataset: str
    count: int
    message: str
    examples: tuple[str, ...] = ()
    pictures: Pictures = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        """The examples follow the first line, and any ways on have lines of their own."""
        first, *rest = (f"{self.dataset}: {self.message}" if self.dataset else self.message).split("\n")
        if self.examples:
            shown = list(self.examples)
            while len("".join(shown[:-1])) > _ROOM_FOR_EXAMPLES:
                shown.pop()
            is_cut = len(shown) < len(self.examples) or (len(shown) == _EXAMPLES and self.count > _EXAMPLES)
            more = ", ..." if is_cut else ""
            first = f"{first.removesuffix('.')} ({some(shown, _EXAMPLES)}{more})"
        return redact("\n  ".join([first, *rest]))


class Problems(list[Problem]):
    def add(
        self, kind: str, dataset: str, message: str, cases: Sequence[str], fatal: bool = False, pictures: Pictures = ()
    ) -> None:
        """Records a problem if it has any cases; `{n}` in the message is their number, and `[one|many]` suits it."""
        text = re.sub(r"\[(.*?)\|(.*?)\]", r"\1" if len(cases) == 1 else r"\2", message)
        self.add_text(kind, dataset, text.replace("{n}", f"{len(cases):,}"), cases, fatal, pictures)

    def add_text(
        self, kind: str, dataset: str, text: str, cases: Sequence[str], fatal: bool = False, pictures: Pictures = ()
    ) -> None:
        """As `add`, for a message that holds the user's own names, and so is taken as it is."""
        if len(cases):
            examples = tuple(dict.fromkeys(cases))[:_EXAMPLES]
            self.append(Problem(kind, "error" if fatal else "warning", dataset, len(cases), text, examples, pictures))


def raise_fatal(problems: Iterable[Problem]) -> None:
    if fatal := [str(problem) for problem in problems if problem.severity == "error"]:
        raise InputError("\n".join(fatal))
