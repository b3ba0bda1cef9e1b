"""Reads a yacs config without running any code in it. detectron2's own reader runs whatever a YAML tag names."""

import ast
import io
import json
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import simpleeval
import yaml
from detectron2.config import CfgNode, downgrade_config, upgrade_config
from detectron2.config.compat import guess_version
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
            values = parse(file.read().decode("utf-8-sig"), filename)
        return io.StringIO(yaml.safe_dump(values, sort_keys=False))


def parse(text: str, origin: str) -> dict[str, Any]:
    """The values in a config's `text`, without those of any `_BASE_`. `origin` names it in an error."""
    yamlio.require_few_values(text, origin)
    try:
        return yaml.load(text, _Loader)
    except yaml.constructor.ConstructorError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{origin}{line}: {error.problem}. raydet runs no code from a YAML file: write the value out, "
            "or set it in a function that model.setup names."
        ) from None


def load(path: str) -> dict[str, Any]:
    """The file's values, over those of its `_BASE_`."""
    return dict(_Reader.load_yaml_with_base(path, allow_unsafe=False))


def merge(cfg: CfgNode, values: dict[str, Any], origin: str) -> None:
    """As `cfg.merge_from_file`, for the `values` of the file `origin`. It too upgrades a config of an older VERSION."""
    stated = CfgNode(values)
    version = stated.get("VERSION") or guess_version(stated, origin)
    if version == cfg.VERSION:
        cfg.merge_from_other_cfg(stated)
        return
    older = downgrade_config(cfg, version)
    older.merge_from_other_cfg(stated)
    cfg.clear()
    cfg.update(upgrade_config(older))
