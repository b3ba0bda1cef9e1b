"""Parses a JSON or XML annotation file, within the limits on size and nesting."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from lxml import etree

from raydet.utils import paths
from raydet.utils.errors import InputError


class NotASetOfBoxes(InputError):
    """The file holds something else, such as captions, or lacks a field that every box has."""


def parse_json(path: str, shape: Any = Any, what: str = "a dataset") -> Any:
    """The file's content as the msgspec type `shape`. NaN, which Python's json writes, is read as null.

    msgspec refuses NaN, and json alone would make an object of every polygon's points, in many times the memory.
    """
    text = paths.read_text(path, paths.MAX_ANNOTATION_BYTES)
    if not text or text.isspace():
        raise InputError(f"{path} is empty. Export the annotations again.")
    try:
        try:
            return msgspec.json.decode(text, type=shape)
        except msgspec.DecodeError as error:
            if isinstance(error, msgspec.ValidationError) or not re.search("NaN|Infinity", text):
                raise
        return msgspec.json.decode(msgspec.json.encode(json.loads(text, parse_constant=lambda _: None)), type=shape)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not {what}: {error}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a dataset.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}. Correct the JSON there.") from None
    except msgspec.DecodeError as error:
        if not (byte := re.search(r"byte (\d+)", str(error))):
            raise InputError(f"{path} is cut off. Copy or export it again.") from None
        content, at = text.encode(), int(byte[1])
        line, near = content.count(b"\n", 0, at) + 1, content[max(at - 20, 0) : at + 20].decode(errors="replace")
        raise InputError(f"{path}, line {line}: {error}, near {near!r}. Correct the JSON there.") from None


def parse_xml(path: str, limit: int = paths.MAX_SMALL_FILE_BYTES) -> Any:
    """The root element, in whichever encoding the file declares."""
    content = paths.read_input(path, limit)
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        fix = "Save it as UTF-8, or declare its encoding" if "ncoding" in error.msg else "Correct it or export it again"
        raise InputError(f"{path} is not valid XML ({error.msg}). {fix}.") from None
    if (declarations := root.getroottree().docinfo.internalDTD) is not None and declarations.entities():
        raise InputError(f"{path} declares XML entities, which are not read. Write their text out.")
    return root


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Turns a missing or mistyped field, met inside the block, into a message that says where."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise NotASetOfBoxes(f"{place} has no `{error.args[0]}`. Add it, or export again.") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise InputError(f"{place} is malformed ({error}). Correct it, or export again.") from None
