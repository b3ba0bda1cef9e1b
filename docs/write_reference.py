"""Writes the manual's pages on the commands, the job file and the Python API from the code: `make reference`.

They are kept in the repository, so that they can be read as Markdown. A test fails when one is out of date.
"""

import inspect
import pkgutil
import re
from collections import defaultdict
from pathlib import Path

import typer.main

import raydet
from raydet.cli import app
from raydet.job.key_help import key_help

FOLDER = Path(__file__).with_name("reference")
NOTICE = "<!-- `make reference` writes this page from the code. Edit the docstrings, or docs/write_reference.py. -->"
ENTRY = re.compile(r"^    (\w+): ", re.MULTILINE)  # of a docstring's `Args` or `Attributes`

COMMANDS = """# Command line

Every command exits with 0 when it is done, 2 on bad input, 130 when it is interrupted, and 1 on any other failure.
`raydet --version` prints the version.
"""

JOB_FILE = """# Job file

A job needs only `model.config` and its datasets. `raydet keys WORD` searches this list in a terminal.

- The file is YAML 1.2 in UTF-8: `1e-3` is a number, `no` is a word, and a repeated or unknown key is an error.
- Relative paths are relative to the job file. On the command line, they are relative to the working directory.
- `KEY=VALUE` on the command line overrides a dotted key with a YAML value: `training.steps=100`,
  `data.train.0.split=trainval`, `model.overrides.SOLVER.GAMMA=0.5` or `'scaling.workers=[2, 8]'`. An empty value
  unsets a key: `random_size=`.
- A *target* names your own code, as `module:name` or `{target: module:name, argument: value}`.
- *The config* is the detectron2 config that `model.config` names. A run stores the values that it resolved in its own
  `job.yaml`.
"""
# The page that explains each section of the job file.
EXPLAINED_IN = {
    "model": "../guides/models.md",
    "training": "../guides/training.md",
    "data": "../guides/data.md",
    "sampling": "../guides/long-tail.md",
    "random_size": "../guides/augment.md",
    "augment": "../guides/augment.md",
    "tiling": "../guides/augment.md",
    "validation_loss": "../guides/training.md",
    "evaluation": "../guides/evaluation.md",
    "checkpoint": "../guides/training.md",
    "wandb": "../guides/logging.md",
    "scaling": "../guides/multi-node.md",
    "sweep": "../guides/sweeps.md",
    "recipe": "run-folder.md",
}

API = """# Python API

The names on this page keep working in later releases, as do [the commands](commands.md), [the job file](job-file.md)
and [the run folder](run-folder.md). Everything else is private. [Using raydet from Python](../guides/python.md) has
examples.
"""
RESULTS = ["raydet.inference.predictor.Predictor", "raydet.store.sweep.Trial", "raydet.store.sweep.Verdict"]
HOOKS = ["RandomSizeHook", "ValidationLossHook", "EvaluationHook", "BestHook", "WandbHook", "put_images"]
FOR_DETECTRON2 = [
    "raydet.data.loader.TrainLoader",
    *(f"raydet.engine.hooks.{name}" for name in [*HOOKS, "StopTraining"]),
    "raydet.model",
    "raydet.data.demo",
]
# The methods that users call or override.
METHODS = {
    "Logger": ["start", "log_scalars", "log_images", "finish"],
    "Predictor": ["__call__"],
    "Sampler": ["images"],
    "Step": ["setup", "forward", "forward_backward", "state_dict", "load_state_dict"],
}


def commands_page() -> str:
    """A section for each command, with what its `--help` prints."""
    sections = [COMMANDS]
    for name, command in typer.main.get_command(app).commands.items():
        context = command.context_class(command, info_name=f"raydet {name}", terminal_width=92, help_option_names=[])
        sections.append(f"## raydet {name}\n\n```text\n{command.get_help(context)}\n```\n")
    return "\n".join(sections)


def job_file_page() -> str:
    """A table of keys for each section of the job file."""
    rows = defaultdict(list)
    for entry in key_help():
        section = entry.key.partition(".")[0]
        default = f"`{entry.default}`" if entry.default else ""
        rows[section if section in EXPLAINED_IN else ""].append(f"| `{entry.key}` | {default} | {entry.meaning} |\n")
    parts = [JOB_FILE]
    for section, listed in rows.items():
        if section:
            title = (FOLDER / EXPLAINED_IN[section]).read_text().splitlines()[0].removeprefix("# ")
            parts.append(f"## {section}\n\nSee [{title}]({EXPLAINED_IN[section]}).\n")
        parts.append("| key | default | meaning |\n|---|---|---|\n" + "".join(listed))
    return "\n".join(parts)


def api_page() -> str:
    """A section for each public name, with its signature and its docstring."""
    public = [f"raydet.{name}" for name in raydet.__all__]
    functions = [name for name in public if inspect.isfunction(pkgutil.resolve_name(name))]
    groups = {
        "Functions": functions,
        "Classes": [name for name in public if name not in functions] + RESULTS,
        "For a plain detectron2 trainer": FOR_DETECTRON2,
    }
    parts = [API]
    for heading, names in groups.items():
        parts.append(f"## {heading}\n")
        parts += [describe(name) for name in names]
    return "\n".join(parts)


def describe(name: str) -> str:
    """The section of one public name, with those of its methods."""
    item = pkgutil.resolve_name(name)
    short_name = name.rpartition(".")[2]
    # Users get these from other calls, so their import paths are private.
    parts = [f"### {short_name if name in RESULTS else name}\n"]
    if inspect.isfunction(item) or "Args:" in inspect.getdoc(item):
        parts.append(f"`{short_name}{public_signature(item)}`\n")
    parts.append(docstring(item))
    for method in METHODS.get(short_name, []):
        parts += [f"#### {short_name}.{method}{public_signature(getattr(item, method))}\n".replace("_", r"\_")]
        parts += [docstring(getattr(item, method))]
    return "\n".join(parts)


def public_signature(item: object) -> inspect.Signature:
    """Without annotations, and without the keyword-only parameters that the docstring leaves out, which are private."""
    documented = entries(inspect.getdoc(item))
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(item).parameters.items()
        if name != "self" and (parameter.kind != parameter.KEYWORD_ONLY or name in documented)
    ]
    return inspect.Signature(parameters)


def entries(text: str) -> list[str]:
    """The names that a docstring's `Args` and `Attributes` explain."""
    return re.findall(ENTRY, text)


def docstring(item: object) -> str:
    """As Markdown, in which the sections `Args` and `Attributes` are lists."""
    text = re.sub(r"^(Args|Attributes):$", r"**\1**\n", inspect.getdoc(item), flags=re.MULTILINE)
    text = re.sub(ENTRY, r"- `\1`: ", text)
    return re.sub(r"^        ", "  ", text, flags=re.MULTILINE) + "\n"


def pages() -> dict[Path, str]:
    """The text of each page, by its path."""
    texts = {"commands.md": commands_page(), "job-file.md": job_file_page(), "api.md": api_page()}
    return {FOLDER / name: f"{text}\n{NOTICE}\n" for name, text in texts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
