"""What a script does to its yacs config, before and after it merges the file into it."""

import ast
import inspect
import json
import sys
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from raydet.api.init.source import UNKNOWN, Block
from raydet.job.schema import Target
from raydet.utils.errors import InputError

_NO_SETUPS = ("default_setup", "set_global_cfg")
_THE_JOBS_OWN = ("OUTPUT_DIR", "DATASETS.TRAIN", "DATASETS.TEST", "MODEL.DEVICE")
_NEW_KEYS = "detectron2.config:CfgNode.set_new_allowed"


@dataclass
class Setup:
    """How a script makes its config."""

    variable: str = "cfg"
    functions: list[Target] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)  # what the project's own `get_cfg` imports when it is called
    values: dict[str, Any] = field(default_factory=dict)  # the constants that it always assigns after the merge
    left_out: list[str] = field(default_factory=list)  # other changes to the config, which a job does not make


def read_setup(script: ModuleType) -> Setup:
    """The setup of the first function that the script reaches and that calls `merge_from_file`."""
    waiting, seen = deque([Block.of_script(script)]), set()
    waiting.extend(filter(None, [Block.of_function(getattr(script, "setup", None))]))
    while waiting:
        block = waiting.popleft()
        if merges := [node for node in block.nodes() if _method_call(node, "merge_from_file")]:
            setup = Setup(variable=_method_call(merges[-1], "merge_from_file"))
            _read(block, setup.variable, merges[-1], setup)
            return setup
        for node in block.nodes():
            function = block.value_of(node) if isinstance(node, ast.Name | ast.Attribute) else None
            if inspect.isfunction(function) and function not in seen:
                seen.add(function)
                waiting.extend(filter(None, [Block.of_function(function)]))
    return Setup()


def _method_call(node: ast.AST, method: str) -> str:
    """The object that a call of this method is made on, or nothing for any other node."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == method:
        return ast.unparse(node.func.value)
    return ""


def _read(block: Block, variable: str, merge: ast.AST | None, setup: Setup) -> None:
    is_merged = False
    for node in block.nodes():
        if _method_call(node, "freeze") == variable and is_merged:
            break
        if node is merge:
            is_merged = True
        elif isinstance(node, ast.Assign | ast.AugAssign):
            assigned = [ast.unparse(item) for item in (node.targets if isinstance(node, ast.Assign) else [node.target])]
            keys = [name.removeprefix(f"{variable}.") for name in assigned if name.startswith(f"{variable}.")]
            for key in keys:
                if key in _THE_JOBS_OWN or key.endswith("NUM_CLASSES"):
                    continue
                value = _constant(node) if is_merged and node in block.statements else UNKNOWN
                if value is UNKNOWN:
                    setup.left_out.append(key)
                else:
                    setup.values[key] = value
            if variable in assigned and isinstance(node.value, ast.Call) and not _takes(node.value, variable):
                _read_get_cfg(block.value_of(node.value.func), setup)
        elif isinstance(node, ast.Call):
            _read_call(block, node, variable, is_merged, setup)


def _constant(assignment: ast.Assign | ast.AugAssign) -> Any:
    """The value that it assigns if that is written out, with lists for tuples as in a job file. Otherwise `UNKNOWN`."""
    if isinstance(assignment, ast.Assign):
        with suppress(ValueError, TypeError):
            return json.loads(json.dumps(ast.literal_eval(assignment.value)))
    return UNKNOWN


def _takes(call: ast.Call, variable: str) -> bool:
    return variable in map(ast.unparse, [*call.args, *(keyword.value for keyword in call.keywords)])


def _read_call(block: Block, call: ast.Call, variable: str, is_merged: bool, setup: Setup) -> None:
    function = block.value_of(call.func)
    if _method_call(call, "merge_from_file") == variable:
        setup.left_out.append(ast.unparse(call))
    elif _method_call(call, "set_new_allowed") == variable and not is_merged:
        if "True" in ast.unparse(call):
            setup.functions.append(Target.model_validate({"target": _NEW_KEYS, "is_new_allowed": True}))
    elif _takes(call, variable) and inspect.isfunction(function) and function.__name__ not in _NO_SETUPS:
        if not is_merged:
            arguments = _other_arguments(block, call, variable)
            setup.functions.append(Target.model_validate({"target": block.target_of(call.func), **arguments}))
        elif Block.of_function(function):
            setup.left_out.append(ast.unparse(call))


def _other_arguments(block: Block, call: ast.Call, variable: str) -> dict[str, Any]:
    parameters = list(inspect.signature(block.value_of(call.func)).parameters)
    given = dict(zip(parameters, call.args, strict=False)) | {str(item.arg): item.value for item in call.keywords}
    try:
        if ast.unparse(given.pop(parameters[0])) != variable:
            raise ValueError
        return {name: ast.literal_eval(value) for name, value in given.items()}
    except (KeyError, ValueError):
        raise InputError(
            f"{block.place_of(call)}: a job cannot call {ast.unparse(call)}, as it has only the config to pass.\n"
            "Make the config its first argument, and write the others' values out."
        ) from None


def _read_get_cfg(function: object, setup: Setup) -> None:
    """A project's own may import a module that changes detectron2's defaults, or call setup functions itself."""
    if not (block := Block.of_function(function)):
        return
    for node in block.nodes():
        if isinstance(node, ast.ImportFrom):
            package = str(block.module.__package__).rsplit(".", node.level - 1)[0] if node.level else None
            name = ".".join(filter(None, [package, node.module]))
            submodules = [f"{name}.{alias.name}" for alias in node.names if f"{name}.{alias.name}" in sys.modules]
            setup.imports += [found for found in submodules or [name] if not found.startswith("detectron2.config")]
        elif isinstance(node, ast.Import):
            setup.imports += [alias.name for alias in node.names]
    returned = [node.value for node in block.nodes() if isinstance(node, ast.Return) and node.value]
    if returned:
        _read(block, ast.unparse(returned[-1]).removesuffix(".clone()"), None, setup)
