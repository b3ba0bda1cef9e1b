"""YAML 1.2, where `1e-3` is a number, `no` is a word and a repeated key is an error."""

import io
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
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
        line, name = text.count("\n", 0, odd.end()) + 1, unicodedata.name(odd[1]).lower()
        raise InputError(f"{origin}, line {line}: there is a {name}, as pasted text has. Type a plain space there.")
    try:
        require_few_values(text, origin)
        reader = _yaml()
        root = reader.compose(text)
        _check_size(root, origin)
        return None if root is None else reader.constructor.construct_document(root)
    except RecursionError:
        raise InputError(f"{origin} is nested more than {MAX_DEPTH} levels deep.") from None
    except (YAMLError, ValueError, TypeError) as error:
        if isinstance(error, InputError):
            raise
        mark = getattr(error, "problem_mark", None)
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        fix = "Keep one of them." if isinstance(error, DuplicateKeyError) else "Correct the YAML there."
        raise InputError(f"{origin}{f', line {mark.line + 1}' if mark else ''}: {problem}. {fix}") from None


def require_few_values(text: str, origin: str) -> None:
    """Counts them with libyaml, as the full parser would need minutes to find that there are millions."""
    counts: list[tuple[int, Any]] = [(0, None)]  # for each open list or mapping: the values so far, and its anchor
    by_anchor: dict[Any, int] = {}
    with suppress(yaml.YAMLError):  # the full parser says what is wrong
        for event in yaml.parse(text, yaml.CSafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                counts.append((1, event.anchor))
                if len(counts) > 2 * MAX_DEPTH:
                    raise InputError(f"{origin} is nested more than {MAX_DEPTH} levels deep.")
                continue
            values = by_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if isinstance(event, yaml.CollectionEndEvent):
                values, anchor = counts.pop()
                by_anchor[anchor] = values
            counts[-1] = (counts[-1][0] + values, counts[-1][1])
            if counts[-1][0] > MAX_VALUES:
                raise _too_many(origin)


def _too_many(origin: str) -> InputError:
    return InputError(f"{origin} comes to more than {MAX_VALUES:,} values. Make it shorter, or use fewer aliases.")


def _check_size(root: Any, origin: str) -> None:
    """Walks the document as if its aliases were written out, before anything expands them."""
    pending = [(root, 0)]
    seen = 0
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise InputError(f"{origin} is nested more than {MAX_DEPTH} levels deep.")
        children = node.value if isinstance(node, SequenceNode) else []
        if isinstance(node, MappingNode):
            children = [child for pair in node.value for child in pair]
        seen += len(children)
        if seen > MAX_VALUES:
            raise _too_many(origin)
        pending += [(child, depth + 1) for child in children]


def line_of(text: str, keys: Sequence[str | int]) -> int | None:
    """The line of the deepest of `keys` that the document has."""
    node, line = _yaml().compose(text), None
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
