"""The syntax of imported code, with the objects that its names stand for."""

import ast
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

from raydet.job.targets import source_of

UNKNOWN = object()
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LIBRARIES = ("detectron2", "fvcore", "torch", "yacs", *sys.stdlib_module_names)
_HARMLESS_METHODS = ("get", "lower", "upper", "startswith", "endswith")


@dataclass(frozen=True)
class Block:
    """The body of a function, or what a script does when it is run."""

    statements: Sequence[ast.stmt]
    module: ModuleType
    names: dict[str, Any]

    @classmethod
    def of_script(cls, module: ModuleType) -> Self:
        """What stands under `if __name__ == "__main__"`, or else in `main`."""
        body = _syntax(module).body
        guarded = [node for node in body if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)]
        mains = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == "main"]
        return cls._with_imports([line for node in guarded or mains for line in node.body], module)

    @classmethod
    def of_function(cls, function: object) -> Self | None:
        """None for anything but a function of the project's."""
        if not inspect.isfunction(function) or not is_the_projects(function := inspect.unwrap(function)):
            return None
        module = sys.modules[function.__module__]
        found = [node for node in ast.walk(_syntax(module)) if isinstance(node, ast.FunctionDef)]
        found = [node for node in found if node.name == function.__name__]
        found = [node for node in found if node.lineno >= function.__code__.co_firstlineno]
        return cls._with_imports(min(found, key=lambda node: node.lineno).body, module) if found else None

    @classmethod
    def _with_imports(cls, statements: Sequence[ast.stmt], module: ModuleType) -> Self:
        block = cls(statements, module, dict(vars(module)))
        for node in block.nodes():
            if isinstance(node, ast.Import | ast.ImportFrom):
                with suppress(Exception):  # it may be on a branch that training does not take
                    exec(ast.unparse(node), block.names)
        return block

    def nodes(self) -> Iterator[ast.AST]:
        """All of its syntax, in the order in which it is written."""
        for statement in self.statements:
            yield from _walk(statement)

    def value_of(self, node: ast.expr) -> Any:
        """The value of an expression that only looks things up and compares them, and `UNKNOWN` for any other."""
        calls = [part.func for part in ast.walk(node) if isinstance(part, ast.Call)]
        if all(isinstance(call, ast.Attribute) and call.attr in _HARMLESS_METHODS for call in calls):
            with suppress(Exception):  # such as a local variable
                return eval(ast.unparse(node), self.names)
        return UNKNOWN

    def target_of(self, node: ast.expr) -> str:
        """A function as `module:name`, from where this code imports it, since that is its public name."""
        function = self.value_of(node)
        for found in ast.walk(_syntax(self.module)):
            if isinstance(found, ast.ImportFrom) and found.module and not found.level:
                for alias in found.names:
                    if getattr(sys.modules.get(found.module), alias.name, None) is function:
                        return f"{found.module}:{alias.name}"
        return f"{function.__module__}:{function.__qualname__}"

    def place_of(self, node: ast.stmt | ast.expr) -> str:
        """The file and the line, for a message."""
        return f"{self.module.__file__}, line {node.lineno}"


def is_the_projects(code: Any) -> bool:
    """Whether a function or a class is not of a library that every project has."""
    name = str(code.__module__)
    is_library = name.partition(".")[0] in _LIBRARIES and not name.startswith("detectron2.projects.")
    return name in sys.modules and not is_library


def _syntax(module: ModuleType) -> ast.Module:
    return ast.parse(source_of(module))


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, _DEFINITIONS):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _walk(child)
