"""Reads a yacs config without running any code in it. detectron2's own reader runs whatever a YAML tag names."""

import ast
import io
import operator
import tempfile
from typing import Any

import yaml
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager

from raydet.utils import yamlio
from raydet.utils.errors import InputError

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_FUNCTIONS: dict[str, Any] = {kind.__name__: kind for kind in (int, float, min, max, range, list)}
_MOST_WORK = 10_000  # parts of an expression that are worked out


class _Loader(yaml.SafeLoader):
    """It also knows tuples, and the `eval` by which RetinaNet's and Mask2Former's configs work out lists of sizes."""


def _eval_tag(loader: _Loader, node: Any) -> Any:
    try:
        (text,) = loader.construct_sequence(node)
        return _Arithmetic().value_of(ast.parse(text.strip(), mode="eval").body, {})
    except (ValueError, SyntaxError, TypeError, AttributeError, ArithmeticError, RecursionError):
        problem = "`eval` here may only do arithmetic on lists of numbers"
        raise yaml.constructor.ConstructorError(None, None, problem, node.start_mark) from None


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", lambda loader, node: loader.construct_sequence(node))  # type: ignore[arg-type]
_Loader.add_constructor("tag:yaml.org,2002:python/object/apply:eval", _eval_tag)


class _Arithmetic:
    def __init__(self) -> None:
        self._work = 0

    def value_of(self, node: ast.expr, names: dict[str, Any]) -> Any:
        self._work += 1
        if self._work > _MOST_WORK:
            raise ValueError
        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.Name(id=name) if name in names:
                return names[name]
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self.value_of(item, names) for item in items]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self.value_of(operand, names)
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
                numbers = self.value_of(left, names), self.value_of(right, names)
                _OPERATORS[type(sign)](*map(float, numbers))  # overflows at once, where whole numbers would take hours
                return _OPERATORS[type(sign)](*numbers)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
                result = _FUNCTIONS[name](*(self.value_of(argument, names) for argument in arguments))
                if not isinstance(result, range):
                    return result
                if len(result) <= _MOST_WORK:
                    return list(result)
            case ast.ListComp(elt=item, generators=[ast.comprehension(target=ast.Name(id=name), iter=source, ifs=[])]):
                return [self.value_of(item, names | {name: value}) for value in self.value_of(source, names)]
        raise ValueError


class _Reader(CfgNode):
    """It follows `_BASE_` as its parent does, and hands it each file as plain YAML."""

    @classmethod
    def _open_cfg(cls, filename: str) -> io.StringIO:
        with PathManager.open(filename, "rb") as file:
            text = file.read().decode("utf-8-sig")
        yamlio.require_few_values(text, filename)
        try:
            return io.StringIO(yaml.safe_dump(yaml.load(text, _Loader), sort_keys=False))
        except yaml.constructor.ConstructorError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise InputError(
                f"{filename}{line}: {error.problem}. raydet runs no code from a YAML file: write the value out, "
                "or set it in a function that model.setup names."
            ) from None


def load(path: str) -> dict[str, Any]:
    """The file's values, over those of its `_BASE_`."""
    return dict(_Reader.load_yaml_with_base(path, allow_unsafe=False))


def merge(cfg: CfgNode, path: str) -> None:
    """As `cfg.merge_from_file`, which also upgrades a config of an older VERSION."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as plain:
        yaml.safe_dump(load(path), plain)
        plain.flush()
        cfg.merge_from_file(plain.name, allow_unsafe=False)
