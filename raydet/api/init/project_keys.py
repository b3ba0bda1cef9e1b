"""What `raydet init` writes for a project. Its config is the recipe, so at most the length is chosen."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import yaml

from raydet.api.init.choices import suitable_steps
from raydet.api.init.project import Project


def code_keys(project: Project, file: Path) -> str:
    """The job file from `python_path` to the end of `model`. Its paths start at the folder of `file`."""
    config = _from(file, project.config) if isinstance(project.config, Path) else project.config
    setups = [setup.model_dump() if setup.arguments else setup.target for setup in project.setups]
    lines = [f"# {note}" for note in project.notes]
    lines.append(f"python_path: {_inline([_from(file, folder) for folder in project.python_path])}")
    if project.imports:
        lines.append(f"imports: {_inline(project.imports)}")
    lines += ["model:", f"  config: {_inline(config)}  # the recipe, with its own starting weights"]
    if setups:
        lines.append(f"  setup: {_inline(setups if len(setups) > 1 else setups[0])}")
    if project.trainer:
        lines.append(f"  trainer: {_inline(project.trainer)}")
    if project.overrides:
        lines.append("  overrides:  # as the script sets them")
        lines += [f"    {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in project.overrides.items()]
    return _text(lines)


def length_keys(project: Project, images: int, gpus: int) -> tuple[str, int]:
    """The job's `training`, and its steps. A schedule that was made for COCO is shortened for a small dataset."""
    steps = suitable_steps(images, project.batch_size, gpus)
    if steps >= project.steps:
        return "# The length, the batch size and the learning rate are the config's.\n", project.steps
    epochs, own_epochs = (max(round(count * project.batch_size / images), 1) for count in (steps, project.steps))
    own = f"The config's {project.steps:,} steps are {own_epochs:,} epochs of this data"
    if project.phases:
        lines = [
            f"# {own}. For a shorter run, also scale {', '.join(project.phases)} in model.overrides.",
            f"# training: {{steps: {steps}}}  # {epochs:,} epochs",
        ]
        return _text(lines), project.steps
    lines = [
        f"training:  # {own}. Its batch size and learning rate are kept.",
        f"  steps: {steps}  # {epochs:,} epochs; warm-up and decay follow",
    ]
    return _text(lines), steps


def _from(file: Path, path: Path) -> str:
    return Path(os.path.relpath(path, file.absolute().parent)).as_posix()


def _inline(value: object) -> str:
    """As YAML on one line."""
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**20)[1:-2]


def _text(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
