"""Reads a job file, applies `KEY=VALUE` overrides and makes its paths absolute."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from raydet.job.keys import known_keys, stated_roles
from raydet.job.schema import Job, is_wandb_project
from raydet.utils import paths, secrets, yamlio
from raydet.utils.errors import InputError, suggest

Overrides = Iterable[str] | Mapping[str, Any]

_WEIGHTS_IN_OVERRIDES = ("model.overrides.MODEL.WEIGHTS", "model.overrides.train.init_checkpoint")
_SETS = ("data.train", "data.val", "data.test")
# The keys inside these may themselves hold dots.
_OPEN_MAPS = re.compile(
    r"(model\.(?:overrides|rename)|sweep\.space|sampling\.balance|scaling\.(?:resources|label_selector)|data\.\w+\.\d+\.(?:rename|sources))\.(.+)"
)
_ALTERNATIVES = {"training.steps": "epochs", "training.epochs": "steps"}


class BadValue(InputError):
    """A key that the job cannot have as it is: the `problem`, and the `origin` where it was written."""

    def __init__(self, origin: str, problem: str) -> None:
        super().__init__(f"{origin}: {problem}")
        self.origin = origin
        self.problem = problem

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return BadValue, (self.origin, self.problem)


def load_job(path: str | os.PathLike[str], overrides: Overrides = ()) -> Job:
    """Reads and checks a job file.

    Args:
        path: The YAML file, on a disk or in a bucket.
        overrides: `KEY=VALUE` strings as on the command line, or a mapping from dotted keys to values.
    """
    path = os.fspath(path)
    text = paths.read_text(path)
    tree = yamlio.parse(text, path)
    if not isinstance(tree, dict):
        raise InputError(f"{path} is not a job file: it should hold keys such as `model:` and `data:`.")
    here = os.getcwd()
    folder = paths.parent(paths.join(here, path))
    tree = _anchor(
        {key: value for key, value in tree.items() if value is not None or key not in Job.model_fields}, "", folder
    )
    if paths.name(path) == "job.yaml" and paths.is_file(paths.join(folder, "run.json")):
        # A run's own job is about the folder that it is in, which may be a copy.
        tree = secrets.lend_login(tree, folder) if paths.is_remote(folder) else tree
        tree |= {"storage": paths.parent(folder), "name": paths.name(folder)}
        tree = with_corrections_in(folder, tree)
        if isinstance(tree.get("wandb"), dict) and not is_wandb_project(str(tree["wandb"].get("project"))):
            del tree["wandb"]["project"]  # earlier releases stored it, and wandb has nothing under that name
    tree.setdefault("name", paths.stem(path))
    tree.setdefault("storage", paths.join(here, "runs"))
    tree.setdefault("python_path", list(dict.fromkeys([here] if paths.is_remote(folder) else [folder, here])))
    return _validate(tree, as_mapping(overrides), path, text)


def with_corrections_in(folder: str, tree: dict[str, Any]) -> dict[str, Any]:
    """A run's job as plain values, with the copies of its decisions that `folder` has, wherever that was before."""
    data = tree.get("data")
    if not isinstance(data, dict) or not isinstance(data.get("corrections"), list):
        return tree
    files = []
    for file in data["corrections"]:
        copy = paths.join(folder, paths.name(str(file)))
        files.append(copy if is_copy_of_decisions(paths.name(copy)) and paths.is_file(copy) else file)
    return tree | {"data": data | {"corrections": files}}


def is_copy_of_decisions(name: str) -> bool:
    """Whether it is named as a run's copy of a file of `data.corrections` is, by a checksum of its content."""
    return bool(re.fullmatch(r"decisions-[0-9a-f]{12}\.json", name))


def override(job: Job, overrides: Overrides) -> Job:
    """A copy of `job` with other values, checked like a job file."""
    return _validate(job.as_dict(), as_mapping(overrides), "the job", "")


def make_absolute(job: Job) -> Job:
    """For a job that was built in Python: workers do not start in the caller's folder."""
    return _validate(_anchor(job.as_dict(), "", os.getcwd()), {}, "the job", "")


def value_at(job: Job, key: str) -> Any:
    """The plain value of a dotted key, or None if the job does not set it."""
    return values_at(job, [key])[key]


def values_at(job: Job, keys: Iterable[str]) -> dict[str, Any]:
    """`value_at` for each of the keys."""
    tree, values = job.as_dict(), {}
    for key in keys:
        node: Any = tree
        for part in _parts_of(key):
            if isinstance(node, list):
                node = {str(number): item for number, item in enumerate(node)}
            node = node.get(part) if isinstance(node, dict) else None
        values[key] = node
    return values


def _parts_of(key: str) -> list[str]:
    open_map = _OPEN_MAPS.fullmatch(key)
    return [*open_map[1].split("."), open_map[2]] if open_map else key.split(".")


def dump_job(job: Job) -> str:
    """The text of a job file. It has no passwords, so they must be given again."""
    return yamlio.dump(job.without_secrets())


def as_mapping(overrides: Overrides) -> Mapping[str, Any]:
    """Values by dotted key. Unlike a generator of `KEY=VALUE` strings, that can be read several times."""
    if isinstance(overrides, Mapping):
        return overrides
    values = {}
    for item in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, value = item.partition("=")
        if not equals or not key.strip():
            raise InputError(f"'{item}' is not an override. Write KEY=VALUE, such as training.steps=100.")
        values[key.strip()] = yamlio.parse(value, f"the value of {key}")
    return values


def _anchor(value: Any, key: str, folder: str) -> Any:
    """A copy of `value`, which stands at `key`, with its relative paths placed below `folder`."""
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json", exclude_none=True, exclude_unset=True)
    if isinstance(value, dict):
        return {name: _anchor(item, f"{key}.{name}".lstrip("."), folder) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_anchor(item, key, folder) for item in value]
    if not isinstance(value, str | os.PathLike) or value == "":
        return value
    text = os.fspath(value)
    key = re.sub(r"\.\d+", "", key.removeprefix("sweep.space."))
    path = paths.join(folder, os.path.expanduser(text.replace("\\", "/")))
    if key == "model.config" and text.startswith("transformers/"):  # a folder, or else a name on the hub
        local = paths.join(folder, os.path.expanduser(text.removeprefix("transformers/")))
        return f"transformers/{local}" if os.path.isdir(local) else text
    if key == "model.config":  # presets and zoo names are not paths
        return path if paths.is_file(path) else text
    if key == "model.weights" and text.lower() in ("none", "zoo"):
        return text.lower()
    if key == "loggers.tracking_uri" and text.startswith("sqlite:///") and not paths.is_remote(folder):
        return f"sqlite:///{paths.join(folder, text.removeprefix('sqlite:///'))}"
    if key == "loggers.tracking_uri" and ":" not in text and text != "databricks":  # a folder of MLflow's files
        return path
    if key in _SETS and ("/" in text or "." in text) and os.path.exists(path):
        return {"path": path}
    role = stated_roles().get(key)
    is_path = key in _WEIGHTS_IN_OVERRIDES or (role is not None and role.is_path)
    return path if is_path else text


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    open_map = _OPEN_MAPS.fullmatch(key)
    *parents, last = _parts_of(key)
    node: Any = tree
    for part, following in zip(parents, [*parents[1:], last], strict=False):
        slot = _slot(node, part, key)
        child = node[slot] if isinstance(node, list) else node.get(slot)
        if following.isdigit() and not (open_map and following is last) and not isinstance(child, list):
            child = [] if child is None else [child]
        elif isinstance(child, str) and part != "balance":  # the short form of a target or a dataset
            is_dataset = ".".join(parents[:2]) in _SETS and part != "format"
            child = {"catalog" if is_dataset else "target": child}
        elif not isinstance(child, dict | list):
            child = {}
        node[slot] = child
        node = child
    node[_slot(node, last, key)] = value
    if key in _ALTERNATIVES and value is not None:
        node.pop(_ALTERNATIVES[key], None)


def _slot(node: Any, part: str, key: str) -> Any:
    if not isinstance(node, list):
        return part
    if not part.isdigit() or int(part) > len(node):
        raise InputError(f"{key}: '{part}' is inside a list of {len(node)}. Put an item's number there, from 0.")
    if int(part) == len(node):
        node.append(None)
    return int(part)


def _validate(tree: dict[str, Any], overrides: Mapping[str, Any], origin: str, text: str) -> Job:
    for key, value in overrides.items():
        _assign(tree, key, _anchor(value, key, os.getcwd()))
    try:
        return Job.model_validate(tree)
    except ValidationError as failure:
        # A mistyped key also makes the intended one missing; the typo is the cause.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    place = error["loc"]
    key = ".".join(map(str, place))
    if any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in overrides):
        origin = "override"
    elif line := yamlio.line_of(text, place):
        origin = f"{origin}, line {line}"
    if error["type"] == "extra_forbidden":
        raise BadValue(origin, f"unknown key '{key}'. {_suggest_key(place)} `raydet keys` lists every key.")
    if error["type"] == "missing":
        raise BadValue(origin, f"{'model.config' if key == 'model' else key} is missing. Add it.")
    if error["type"] == "value_error":
        message = error["msg"].removeprefix("Value error, ")
    else:
        expected = {"model_type": "expected a section of keys", "tuple_type": "expected a list"}
        message = f"{expected.get(error['type'], error['msg'].replace('Input should', 'it should'))}"
        message += f", not {secrets.redact(repr(error['input'])):.80}"
    raise BadValue(origin, f"{key}: {message}." if key else f"{message}.")


def _suggest_key(place: tuple[int | str, ...]) -> str:
    """The nearest key of the same section, unless the same word is a key of another section."""
    word, section = str(place[-1]), "".join(f"{part}." for part in place[:-1] if isinstance(part, str))
    keys = known_keys()
    if elsewhere := [key for key in keys if key.rpartition(".")[2] == word]:
        return f"Did you mean '{elsewhere[0]}'?"
    names = [key.removeprefix(section) for key in keys if key.startswith(section)]
    same_letters = [name for name in names if sorted(name) == sorted(word)]  # `stesp` is `steps`, and not `step`
    return suggest(word, same_letters or [name for name in names if "." not in name])
