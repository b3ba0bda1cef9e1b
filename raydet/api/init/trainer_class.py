"""Which trainer class a script makes, for a given config."""

import ast
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any, TypeGuard

from raydet.api.init.source import UNKNOWN, Block, is_the_projects
from raydet.utils.errors import InputError, some


def find_trainer(script: ModuleType, typed: str, chosen: str, cfg: Any, variable: str) -> str | None:
    """The class as `module:name`, or None if the script has none. `typed` is the script's path as the user gave it.

    `chosen` is the user's choice, if any, and `variable` is the script's name for the config.
    """
    named = {name: value for name, value in vars(script).items() if _is_trainer(value)}
    known = {"cfg": cfg, variable: cfg, "args": SimpleNamespace(eval_only=False)}
    made = list(dict.fromkeys(_Walk(known).through(Block.of_script(script))))
    if len(made) == 1 and not chosen:
        return _target(made[0], script, named)
    candidates = made or [value for value in named.values() if is_the_projects(value)]
    by_name = {_target(value, script, named).partition(":")[2]: value for value in candidates}
    if chosen in named | by_name:
        return _target((named | by_name)[chosen], script, named)
    if chosen:
        others = f"Name one of {some(by_name, 8)}" if by_name else f"It has none, so leave out :{chosen}"
        raise InputError(f"--project: {typed} has no class '{chosen}' with a build_model. {others}.")
    if candidates:
        raise InputError(
            f"{typed} and the config do not show which class trains: {some(by_name, 8)}. "
            f"Name it, as in --project {typed}:{next(iter(by_name))}"
        )
    return None


def _is_trainer(value: object) -> TypeGuard[type]:
    return inspect.isclass(value) and hasattr(value, "build_model")


def _target(trainer: type, script: ModuleType, named: dict[str, type]) -> str:
    """By the script's name for it where it has one, as importing the script also registers the project's parts."""
    name = next((name for name, value in named.items() if value is trainer), None)
    return f"{script.__name__}:{name}" if name else f"{trainer.__module__}:{trainer.__qualname__}"


class _Walk:
    """Yields the trainer classes that are made, or passed on to be made, on the branches that training may take."""

    def __init__(self, known: dict[str, Any]) -> None:
        self._known = known
        self._seen: set[object] = set()

    def through(self, block: Block) -> Iterator[type]:
        block = replace(block, names=block.names | self._known)
        yield from self._in_statements(block.statements, block)

    def _in_statements(self, statements: Sequence[ast.stmt], block: Block) -> Iterator[type]:
        for statement in statements:
            if isinstance(statement, ast.If) and (truth := _truth(statement.test, block)) is not None:
                taken = statement.body if truth else statement.orelse
                yield from self._in_statements(taken, block)
                if taken and isinstance(taken[-1], ast.Return | ast.Raise):
                    return
            else:
                yield from self._in_node(statement, block)

    def _in_node(self, node: ast.AST, block: Block) -> Iterator[type]:
        value = block.value_of(node) if isinstance(node, ast.expr) else UNKNOWN
        if value is not UNKNOWN:
            yield from self._in_value(value)
        elif isinstance(node, ast.If):
            yield from self._in_statements(node.body, block)
            yield from self._in_statements(node.orelse, block)
        elif isinstance(node, ast.Try | ast.With):
            yield from self._in_statements(node.body, block)
        elif isinstance(node, ast.IfExp) and (truth := _truth(node.test, block)) is not None:
            yield from self._in_node(node.body if truth else node.orelse, block)
        elif not isinstance(node, ast.ClassDef):
            for child in ast.iter_child_nodes(node):
                yield from self._in_node(child, block)

    def _in_value(self, value: object) -> Iterator[type]:
        if _is_trainer(value):
            yield value
        elif type(value) is dict:  # a table of trainers, with a key that is not known
            yield from filter(_is_trainer, value.values())
        elif inspect.isfunction(value) and value not in self._seen:
            self._seen.add(value)
            if block := Block.of_function(value):
                yield from self.through(block)


def _truth(test: ast.expr, block: Block) -> bool | None:
    value = block.value_of(test)
    return bool(value) if isinstance(value, bool | int | str | tuple | list) else None
