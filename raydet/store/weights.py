"""model_best.pth and model_final.pth: what stock detectron2 loads, and all that raydet needs beside the weights."""

import io
import json
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any

from raydet.job.keys import keys_that
from raydet.store import documents, seen
from raydet.store.run import ResolvedRun
from raydet.utils import paths, yamlio
from raydet.utils.class_ids import ClassId
from raydet.utils.errors import InputError, one_line

FORMAT_VERSION = 3  # 2 added `run`, `thresholds` and `class_prior`. In 3, `run` has hashes of images, and no names.


def serialise(content: Any) -> memoryview:
    import torch

    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getbuffer()


def deserialise(content: bytes | memoryview) -> Any:
    """Runs no pickled code."""
    import torch

    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def write_weights(folder: str, which: str, state: dict[str, Any], about: dict[str, Any]) -> memoryview:
    """Returns what it wrote."""
    content = serialise({"model": state, "raydet": {"version": FORMAT_VERSION, **about}})
    paths.write_bytes(paths.join(folder, f"model_{which}.pth"), content)
    return content


def read_weights(file: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state dict, and what was written about it."""
    content = paths.read_input(file, paths.MAX_ANNOTATION_BYTES)
    try:
        loaded = deserialise(content)
        state, about = loaded["model"], loaded["raydet"]
    except KeyError:
        raise documents.Damaged(f"raydet did not write {file}. Name it in model.weights of a job file.") from None
    except Exception as error:  # torch raises whatever its zip and pickle readers do
        raise documents.Damaged(f"{file} is damaged ({one_line(error):.100}). Restore or remove it.") from None
    documents.require_version(file, about["version"], FORMAT_VERSION)
    return state, about


def describe_run(folder: str) -> str:
    """As JSON, what makes a weights file a model without its folder. Each part has its own file's format."""
    record = json.loads(paths.read_bytes(paths.join(folder, "run.json")))
    job = yamlio.parse(paths.read_text(paths.join(folder, "job.yaml")), "job.yaml")
    images = json.loads(paths.read_bytes(paths.join(folder, seen.NAME)))
    left_out = keys_that(lambda role: not role.is_in_weights_file)
    is_yacs = record["config"] == "config.yaml"  # a LazyConfig is code, which has no place in a file of weights
    return json.dumps(
        {
            "run.json": record | {"identity": {}, "settings": {}, "sampling": {}, "checksums": {}},
            seen.NAME: {key: images[key] for key in ("version", "rows")},
            "job.yaml": {key: value for key, value in job.items() if key not in left_out},
            "config.yaml": paths.read_text(paths.join(folder, "config.yaml")) if is_yacs else None,
        }
    )


@dataclass(frozen=True)
class StoredClasses:
    """What a run says of its classes. The weights file of an early release has only their names."""

    names: tuple[str, ...] = ()
    ids: tuple[ClassId, ...] = ()
    trained: tuple[str, ...] = ()  # those that had training boxes
    rename: dict[str, str | None] = field(default_factory=dict)  # the run's own `model.rename`


def stored_classes(source: str) -> StoredClasses:
    """Those of a run folder or of one of its weights files. Other weights name none."""
    if record := ResolvedRun.read(source) if paths.is_folder(source) else None:
        names = tuple(record.facts["classes"])
        rename = record.identity.get("model.rename", {})
    else:
        about = about_weights(source)
        names = tuple(about.get("classes", ()))
        if "run" not in about:
            return StoredClasses(names)
        record = ResolvedRun.in_weights(json.loads(about["run"])["run.json"], source)
        rename = rename_in(about)
    trained = compress(names, record.facts["images_per_class"])
    return StoredClasses(names, tuple(record.facts["class_ids"]), tuple(trained), rename)


def rename_in(about: dict[str, Any]) -> dict[str, str | None]:
    """The `model.rename` of the run that wrote this beside its weights."""
    return dict(json.loads(about["run"])["job.yaml"]["model"].get("rename", {})) if "run" in about else {}


def about_weights(file: str) -> dict[str, Any]:
    """What raydet wrote beside the weights. Another program's file has nothing, nor one that loading will refuse."""
    file = file.partition("?matching_heuristics")[0]
    with suppress(documents.Damaged):
        return read_weights(file)[1] if paths.suffix(file) != ".pkl" and paths.is_file(file) else {}
    return {}


def weights_file(folder: str, which: str | None = None) -> str:
    """By default the best weights, or the final ones of a run that had nothing to validate on."""
    for name in [which] if which else ["best", "final"]:
        if paths.is_file(file := paths.join(folder, f"model_{name}.pth")):
            return file
    raise InputError(f"{folder} has no model_{which or 'best'}.pth. Train it further, or name another run.")


def keep_aside(folder: str, which: str, copy: bool = False) -> str | None:
    """Moves or copies `model_<which>.pth` to a name that nothing will write over, and returns that name."""
    if not paths.is_file(file := paths.join(folder, f"model_{which}.pth")):
        return None
    content = paths.read_bytes(file)
    try:
        step = read_weights(file)[1]["step"]
    except documents.Damaged:
        step = "unknown"
    for number in count():
        suffix = f"-{number}" if number else ""
        name = f"model_{which}.step-{step}{suffix}.pth"
        if not paths.is_file(kept := paths.join(folder, name)) or paths.read_bytes(kept) == content:
            break
    paths.write_bytes(kept, content)
    if not copy:
        paths.remove(file)
    return name
