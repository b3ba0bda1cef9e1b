"""`raydet init --project`: what a job needs to run a project's code, from its training script and a config."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg

from raydet.api.init.script import folders_for, import_script, python_file
from raydet.api.init.setup_calls import Setup, read_setup
from raydet.api.init.trainer_class import find_trainer
from raydet.config import safe_yaml
from raydet.config.opening import find_config, open_config
from raydet.job import targets
from raydet.job.schema import Job, Target, flatten, put
from raydet.utils.errors import InputError, some

_COUNTS_STEPS = re.compile(r"(^|[._])(ITER|ITERATION|STEP)S?(_|$)")
_FOLLOW_THE_LENGTH = ("SOLVER.MAX_ITER", "SOLVER.WARMUP_ITERS", "TEST.")
_SCHEDULE = ("SOLVER.MAX_ITER", "SOLVER.STEPS", "SOLVER.WARMUP_ITERS")
_LEAST_PHASE = 100  # a smaller number of steps is rather the model's own, such as those of a diffusion


@dataclass(frozen=True)
class Project:
    """A project's part of a job, and the length and batch size of its config."""

    python_path: Sequence[Path]
    imports: Sequence[str]
    config: Path | str  # a text is a name in the model zoo
    setups: Sequence[Target]
    overrides: dict[str, Any]  # what the script assigns to the config
    trainer: str | None
    steps: int
    batch_size: int
    phases: Sequence[str]  # its own keys that count steps, and so would not follow another length
    notes: Sequence[str]  # on what the script does and the job does not


def read_project(project: str, config: str, shim_files: Sequence[str] = ()) -> Project:
    """Imports the script that `project` names, as FILE or FILE:CLASS, and reads it. Its `main` is not run.

    `shim_files` are imported before it.
    """
    typed, chosen = _split(project)
    script = python_file(typed, "--project")
    shims = [python_file(name, "--import") for name in shim_files]
    found = _find(config, script)
    folders = [*(shim.parent for shim in shims), *folders_for(script, Path(found) if isinstance(found, Path) else None)]
    module, added = import_script(script, folders, shims)
    file = find_config(str(found))
    if file.endswith(".py"):
        if chosen:
            raise InputError(f"{config} is a LazyConfig, which names its own parts. Leave out :{chosen}.")
        setup, trainer, phases = Setup(), None, []
        defaults = open_config(Job.model_validate({"model": {"config": file}})).defaults
        steps, batch_size = defaults.steps, defaults.batch_size
        notes = [f"The loop of {script.name} is not run: raydet's loop trains the parts that the LazyConfig names."]
    else:
        setup = read_setup(module)
        cfg = _merged(file, setup, typed)
        _assign(cfg, setup)
        trainer = find_trainer(module, typed, chosen, cfg, setup.variable)
        steps, batch_size, phases = cfg.SOLVER.MAX_ITER, cfg.SOLVER.IMS_PER_BATCH, _phases(cfg)
        phases += [key for key in _SCHEDULE if key in setup.values]  # an override is not scaled
        notes = [] if trainer else [f"{script.name} has no trainer class, and its own training loop is not run."]
    if setup.left_out:
        notes.append(
            f"{script.name} also changes the config with {some(dict.fromkeys(setup.left_out), 6)}, and the job does "
            "not. If that matters, use model.overrides or model.setup."
        )
    imports = [*(shim.stem for shim in shims), *setup.imports]
    if not str(trainer).startswith(f"{script.stem}:"):
        imports.append(script.stem)  # for what it registers
    python_path = list(dict.fromkeys([*folders, *added]))
    imports = list(dict.fromkeys(imports))
    return Project(
        python_path, imports, found, setup.functions, setup.values, trainer, steps, batch_size, phases, notes
    )


def _split(project: str) -> tuple[str, str]:
    file, _, name = project.rpartition(":")
    return (file, name) if file.endswith(".py") else (project, "")


def _find(config: str, script: Path) -> Path | str:
    """A project's instructions give the path from its own folder, so that is tried too."""
    for folder in (Path.cwd(), *script.parents[:2]):
        if (file := folder / os.path.expanduser(config)).is_file():
            return Path(os.path.abspath(file))
    try:
        find_config(config)
    except InputError:
        raise InputError(
            f"--config: {config} does not exist. Name one of the project's .yaml or .py configs."
        ) from None
    return config


def _merged(file: str, setup: Setup, script: str) -> CfgNode:
    """The config as the job will make it, which shows that nothing is missing from the setup."""
    cfg = get_cfg()
    for function in setup.functions:
        targets.call(function, cfg)
    with targets.blame(f"{file} cannot be loaded"):
        values = safe_yaml.load(file)
        try:
            safe_yaml.merge(cfg, values, file)
        except KeyError as error:
            called = some([function.target for function in setup.functions], 8) or "no setup function"
            raise InputError(
                f"{file}: {error.args[0]}. Before it merges the file, {script} calls {called}.\nName the script that "
                "this config is for, or add the key in a function f(cfg) that the script calls there."
            ) from None
    return cfg


def _assign(cfg: CfgNode, setup: Setup) -> None:
    """Gives the config the script's constants. A key that the config lacks cannot be an override."""
    known = flatten(cfg)
    for key in list(setup.values):
        if key in known:
            put(cfg, key, setup.values[key])
        else:
            del setup.values[key]
            setup.left_out.append(key)


def _phases(cfg: CfgNode) -> list[str]:
    values: dict[str, Any] = flatten(cfg)
    keys = [key for key in values if _COUNTS_STEPS.search(key) and not key.startswith(_FOLLOW_THE_LENGTH)]
    return [key for key in keys if type(values[key]) is int and values[key] >= _LEAST_PHASE]
