"""Imports a project's training script as a job will, and finds the folders that it needs for that."""

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from raydet.job.targets import blame
from raydet.utils.errors import InputError, suggest

_LEVELS = 3  # how far above the script its project's root may be, as with projects/NAME/tools
_FIX = (
    "Install what it needs, or fix that line.\nIf it needs a stand-in, such as for an extension that is not "
    "compiled, put that in a file and add --import FILE."
)


def python_file(name: str, option: str) -> Path:
    """The file that a command-line `option` names, if a job can name it as a module."""
    file = Path(os.path.abspath(os.path.expanduser(name)))
    if file.is_dir():
        inside = sorted(str(Path(name, found.relative_to(file))) for found in _scripts_in(file))
        raise InputError(f"{option}: {name} is a folder. Name the Python file, such as {[*inside, 'train_net.py'][0]}.")
    if not file.is_file():
        beside = [found.name for found in file.parent.glob("*.py")]
        raise InputError(
            f"{option}: {name} does not exist. {suggest(file.name, beside) if beside else 'Check the path.'}"
        )
    if file.suffix != ".py" or not file.stem.isidentifier():
        raise InputError(f"{option}: {name} cannot be imported by name. Name a Python file like train_net.py.")
    return file


def _scripts_in(folder: Path) -> list[Path]:
    return [*folder.glob("train*.py")] or [*folder.glob("*/train*.py")]


def folders_for(script: Path, config: Path | None) -> list[Path]:
    """The folders of the packages that the script and a LazyConfig import, and then the script's own."""
    trees = [_tree(file) for file in (script, config) if file and file.suffix == ".py"]
    above = _up_to_the_root(script.parent)
    # A script that extends sys.path expects to be started in one of those.
    places = [*above, *(Path(os.path.abspath(folder / entry)) for entry in _path_entries(trees[0]) for folder in above)]
    homes = [_home_of(name, places) for tree in trees for name in _imported_names(tree)]
    return [*dict.fromkeys(home for home in homes if home and home != script.parent), script.parent]


def import_script(script: Path, folders: Sequence[Path], first: Sequence[Path]) -> tuple[ModuleType, list[Path]]:
    """The script's module, and the folders that it added to sys.path and imported from. `first` is imported before."""
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
    known, loaded = set(sys.path), set(sys.modules)
    for file in first:
        _import(file)
    module = _import(script)
    names = {name.partition(".")[0] for name in set(sys.modules) - loaded}
    added = [Path(os.path.abspath(entry)) for entry in sys.path if entry not in known]
    return module, [folder for folder in added if any(_home_of(name, [folder]) for name in names)]


def _import(file: Path) -> ModuleType:
    found = PathFinder.find_spec(file.stem)
    if found and found.origin and not file.samefile(found.origin):
        raise InputError(f"{file} is hidden by another module of that name, {found.origin}. Rename it.")
    with _importing(file):
        return import_module(file.stem)


@contextmanager
def _importing(file: Path) -> Iterator[None]:
    try:
        with blame(f"{file} cannot be imported"):
            yield
    except InputError as error:
        raise InputError(f"{error}\n{_FIX}") from None
    except SystemExit:
        raise InputError(
            f"{file} cannot be imported: it reads its arguments or exits as it is imported. "
            'Move that code under `if __name__ == "__main__":`.'
        ) from None


def _tree(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), str(file))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} is not valid Python: {error}. Fix that line.") from None


def _up_to_the_root(folder: Path) -> list[Path]:
    """The folder and those above it, as far as the top of its repository."""
    folders = [folder, *folder.parents][: _LEVELS + 1]
    top = next((place for place, found in enumerate(folders) if (found / ".git").exists()), _LEVELS)
    return folders[: top + 1]


def _imported_names(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _path_entries(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("sys.path.insert", "sys.path.append"):
            yield from (item.value for item in node.args if isinstance(item, ast.Constant) and type(item.value) is str)


def _home_of(name: str, places: Sequence[Path]) -> Path | None:
    """The first place with that module. As in a job, an installed one wins, such as detectron2 over a fork of it."""
    if name in sys.stdlib_module_names or name in ("detectron2", "raydet"):
        return None
    for place in places:
        if (place / f"{name}.py").is_file() or _is_package(place / name):
            found = PathFinder.find_spec(name)
            return None if found and found.origin and not _is_inside(found.origin, place / name) else place
    return None


def _is_package(folder: Path) -> bool:
    """It need have no __init__.py, but a folder of data is none."""
    return any(folder.glob("*.py")) or any(folder.glob("*/*.py"))


def _is_inside(file: str, module: Path) -> bool:
    return Path(file).resolve().with_suffix("").is_relative_to(module.resolve())
