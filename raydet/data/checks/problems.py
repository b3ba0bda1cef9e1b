"""What is wrong with the data: fatal faults, and changes that the user must hear about."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from raydet.utils.errors import InputError, some
from raydet.utils.secrets import redact

SHIFTS = ("empty_images_differ", "classes_differ", "sizes_differ")  # how a set can differ from the training set


@dataclass(frozen=True)
class Problem:
    kind: str
    severity: Literal["error", "warning"]
    dataset: str
    count: int
    message: str
    examples: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = f"{self.dataset}: {self.message}" if self.dataset else self.message
        if self.examples:
            more = ", ..." if self.count > 5 == len(self.examples) else ""
            text += f" ({some(self.examples, 5)}{more})"
        return redact(text)


class Problems(list[Problem]):
    def add(self, kind: str, dataset: str, message: str, cases: Sequence[str], fatal: bool = False) -> None:
        """Records a problem if it has any cases; `{n}` in the message is their number, and `[one|many]` suits it."""
        text = re.sub(r"\[(.*?)\|(.*?)\]", r"\1" if len(cases) == 1 else r"\2", message)
        self.add_text(kind, dataset, text.replace("{n}", f"{len(cases):,}"), cases, fatal)

    def add_text(self, kind: str, dataset: str, text: str, cases: Sequence[str], fatal: bool = False) -> None:
        """As `add`, for a message that holds the user's own names, and so is taken as it is."""
        if len(cases):
            examples = tuple(dict.fromkeys(cases))[:5]
            self.append(Problem(kind, "error" if fatal else "warning", dataset, len(cases), text, examples))


def raise_fatal(problems: Iterable[Problem]) -> None:
    if fatal := [str(problem) for problem in problems if problem.severity == "error"]:
        raise InputError("\n".join(fatal))
