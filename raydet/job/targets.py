"""The user's own code: `imports` and `module:name` targets."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from traceback import extract_tb
from typing import Any

from raydet.job.schema import Job, Target
from raydet.utils.errors import InputError, RaydetError, one_line
from raydet.utils.paths import StorageError

_PACKAGE = f"{Path(__file__).parents[1]}/"


def import_project(job: Job) -> None:
    sys.path += [folder for folder in job.python_path if folder not in sys.path]
    for module in job.imports:
        with blame(f"imports: '{module}' cannot be imported"):
            import_module(module)
    # A project's modules register its models as they are imported, which workers need although they call no setup.
    for target in filter(None, (*job.model.setups, job.model.trainer)):
        find(target)


def find(target: Target, place: str = "") -> Callable[..., Any]:
    """Imports the function or class that `target` names. If that fails, the message starts with `place`."""
    with blame(f"{place}'{target.target}' cannot be found (write it as module:name, in a folder of python_path)"):
        found = pkgutil.resolve_name(target.target)
    if not callable(found):
        raise InputError(f"{place}'{target.target}' is not a function or a class. Write it as module:name.")
    return found


def call(target: Target, *arguments: Any, **offered: Any) -> Any:
    """Calls the target with its own arguments, and with those of `offered` that it has a parameter for."""
    function = find(target)
    wanted = accepted_by(function, offered)
    with blame(f"'{target.target}' failed"):
        return function(*arguments, **wanted | target.arguments)


def accepted_by(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Those of the offered keyword arguments that the function has a parameter for."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in offered.items() if name in parameters}


def source_of(code: Any) -> str:
    """The text of a function, class or module, or nothing where Python does not have it."""
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return ""


def is_the_users(file: str) -> bool:
    """Whether a source file is neither Python's, an installed library's nor raydet's."""
    return not file.startswith(("<", sys.prefix, sys.base_prefix, _PACKAGE))


@contextmanager
def blame(what: str) -> Iterator[None]:
    """Reports a failure of the user's code or config as bad input, with the line that raised it."""
    try:
        yield
    except (RaydetError, StorageError):
        raise
    except Exception as error:
        frames = extract_tb(error.__traceback__)
        own = [frame for frame in frames if is_the_users(frame.filename)]
        where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise InputError(f"{what}: {one_line(error)}{where}") from error
