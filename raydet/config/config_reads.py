"""Records which keys of a yacs config are read, to find those that have no effect."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from detectron2.config import CfgNode

_recordings: list[set[str]] = []


class _RecordingNode(CfgNode):
    """It knows its place in the config, so the reads of a clone are recorded too."""

    def __getitem__(self, name: str) -> Any:
        for reads in _recordings:
            reads.add(f"{self.__dict__.get('_prefix', '')}{name}")
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def _nodes(node: CfgNode, prefix: str = "") -> Iterator[tuple[CfgNode, str]]:
    yield node, prefix
    for name, child in node.items():
        if isinstance(child, CfgNode):
            yield from _nodes(child, f"{prefix}{name}.")


@contextmanager
def recording(cfg: CfgNode, reads: set[str]) -> Iterator[None]:
    """Adds to `reads` the dotted key of each value and section that is read during the block."""
    nodes = [(node, prefix, type(node)) for node, prefix in _nodes(cfg)]
    for node, prefix, _ in nodes:
        node.__dict__["_prefix"] = prefix
        object.__setattr__(node, "__class__", _RecordingNode)  # yacs would take a plain assignment for a new key
    _recordings.append(reads)
    try:
        yield
    finally:
        _recordings.pop()
        for node, _, kind in nodes:
            object.__setattr__(node, "__class__", kind)


def unread(keys: Iterable[str], reads: set[str]) -> list[str]:
    """Those of `keys` that were not read. A section that was fetched but never looked into was passed on whole."""
    passed_on = tuple(f"{read}." for read in reads if not any(other.startswith(f"{read}.") for other in reads))
    return [key for key in keys if key not in reads and not key.startswith(passed_on)]
