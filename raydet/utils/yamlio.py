"""YAML 1.2, where `1e-3` is a number, `no` is a word and a repeated key is an error."""

import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.nodes import MappingNode, SequenceNode

from raydet.utils.errors import InputError

MAX_VALUES = 200_000
MAX_DEPTH = 32
# A space that YAML does not count as one, in an indent or after a key or a dash.
_ODD_SPACE = re.compile(r"^(?: *-? *|[^#\"'\n]*[:,] *)([\xa0\u2000-\u200b\u202f\u3000])", re.MULTILINE)


class _Constructor(SafeConstructor):
    """Leaves dates as the text that was typed."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _yaml() -> YAML:
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    return reader


def parse(text: str, origin: str) -> Any:
    if odd := _ODD_SPACE.search(text):
        line = text.count("\n", 0, odd.end()) + 1
        name = unicodedata.name(odd[1]).lower()
        raise InputError(f"{origin}, line {line}: there is a {name}, as pasted text has. Type a plain space there.")
    try:
        require_few_values(text, origin)
        return _yaml().load(text)
    except (YAMLError, ValueError, TypeError) as error:
        if isinstance(error, InputError):
            raise
        mark = getattr(error, "problem_mark", None)
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        fix = "Keep one of them." if isinstance(error, DuplicateKeyError) else "Correct the YAML there."
        raise InputError(f"{origin}{f', line {mark.line + 1}' if mark else ''}: {problem}. {fix}") from None


def require_few_values(text: str, origin: str) -> None:
    """Refuses a document that is too long or too deep once its aliases are written out, before anything expands them.

    libyaml counts, as the full parser would need seconds. `origin` names the document in the error.
    """
    try:
        _count_values(yaml.parse(text, yaml.CSafeLoader), origin)
    except yaml.YAMLError:  # it knows only YAML 1.1
        with suppress(YAMLError):  # whoever reads the document says what is wrong
            _count_values(_yaml().parse(text), origin)


@dataclass
class _Extent:
    values: int = 1
    depth: int = 0


def _count_values(events: Iterable[Any], origin: str) -> None:
    """The events may be PyYAML's or ruamel's, whose classes have the same names."""
    unclosed = [_Extent()]  # the document, and each list or mapping that the parser is in
    by_anchor: dict[str, _Extent] = {}
    for event in events:
        kind = type(event).__name__
        extent = _Extent()
        if kind in ("SequenceStartEvent", "MappingStartEvent"):
            by_anchor[event.anchor] = _Extent()
            unclosed.append(by_anchor[event.anchor])
            extent.values = 0
        elif kind in ("SequenceEndEvent", "MappingEndEvent"):
            extent = unclosed.pop()
        elif kind == "AliasEvent":
            extent = by_anchor.get(event.anchor, extent)
        holds_itself = any(extent is outer for outer in unclosed)
        if holds_itself or len(unclosed) + extent.depth > MAX_DEPTH + 1:
            raise InputError(f"{origin} is nested more than {MAX_DEPTH} levels deep.")
        unclosed[-1].values += extent.values
        unclosed[-1].depth = max(unclosed[-1].depth, extent.depth + 1)
        if unclosed[-1].values > MAX_VALUES:
            raise InputError(
                f"{origin} comes to more than {MAX_VALUES:,} values. Make it shorter, or use fewer aliases."
            )


def line_of(text: str, keys: Sequence[str | int]) -> int | None:
    """The line of the deepest of `keys` that the document has."""
    node = _yaml().compose(text)
    line = None
    for key in keys:
        if isinstance(node, MappingNode):
            entries = {name.value: (name, value) for name, value in node.value if isinstance(name.value, str)}
        elif isinstance(node, SequenceNode):
            entries = {str(position): (item, item) for position, item in enumerate(node.value)}
        else:
            break
        if str(key) not in entries:
            break
        marked, node = entries[str(key)]
        line = marked.start_mark.line + 1
    return line


def dump(value: Any) -> str:
    writer = _yaml()
    writer.default_flow_style = False
    writer.representer.sort_base_mapping_type_on_output = False
    writer.width = 1000
    text = io.StringIO()
    writer.dump(value, text)
    return text.getvalue()
