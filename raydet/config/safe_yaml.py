"""Reads a yacs config without running any code in it. detectron2's own reader runs whatever a YAML tag names."""

import ast
import io
import json
import operator
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import simpleeval
import yaml
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager

from raydet.utils import yamlio
from raydet.utils.errors import InputError

_LONGEST_RANGE = 1000


def _on_numbers(operation: Callable[[float, float], float], left: float, right: float) -> float:
    operation(float(left), float(right))  # overflows at once, where whole numbers would take hours
    return operation(left, right)


def _short_range(*limits: int) -> list[int]:
    if len(range(*limits)) > _LONGEST_RANGE:
        raise ValueError
    return list(range(*limits))


_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_OPERATORS = {ast.USub: operator.neg} | {sign: partial(_on_numbers, action) for sign, action in _ARITHMETIC.items()}
_FUNCTIONS = {"int": int, "float": float, "min": min, "max": max, "range": _short_range}
_SYNTAX = (ast.Expr, ast.Constant, ast.Name, ast.List, ast.Tuple, ast.UnaryOp, ast.BinOp, ast.Call, ast.ListComp)


class _Loader(yaml.SafeLoader):
    """It also knows tuples, and the `eval` by which RetinaNet's and Mask2Former's configs work out lists of sizes."""


def _eval_tag(loader: _Loader, node: yaml.SequenceNode) -> object:
    evaluator = simpleeval.EvalWithCompoundTypes(_OPERATORS, dict(_FUNCTIONS), names={})
    evaluator.nodes = {kind: evaluator.nodes[kind] for kind in _SYNTAX}  # with no attributes, no object is in reach
    try:
        (text,) = loader.construct_sequence(node)
        return json.loads(json.dumps(evaluator.eval(text)))  # refuses whatever is not plain data
    except Exception:  # simpleeval passes on those of Python's parser and of each operator
        problem = "`eval` here may only do arithmetic on lists of numbers"
        raise yaml.constructor.ConstructorError(None, None, problem, node.start_mark) from None


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", lambda loader, node: loader.construct_sequence(node))  # type: ignore[arg-type]
_Loader.add_constructor("tag:yaml.org,2002:python/object/apply:eval", _eval_tag)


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
