"""The `raydet` command: arguments in, one library call, result out. Heavy imports wait until a command needs them."""

import io
import json
import os
import re
import shlex
import sys
import tempfile
import textwrap
import traceback
import warnings
from contextlib import suppress
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

import raydet
from raydet.utils.errors import InputError, RaydetError, needing_detectron2
from raydet.utils.imports import allow_a_read_only_disk
from raydet.utils.secrets import is_secret_argument, redact

app = typer.Typer(
    help="Train detectron2 models on Ray.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Weights(StrEnum):
    best = "best"
    final = "final"


class ExportFormat(StrEnum):
    onnx = "onnx"
    torchscript = "torchscript"


JobFile = Annotated[str, typer.Argument(metavar="JOB.yaml")]
Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, its model_best.pth, or a job file for its starting weights.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="A dotted key of the job file, with a YAML value.")
]
Fresh = Annotated[bool, typer.Option("--fresh", help="Set the old folder aside and start over.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, for scripts.")]
Which = Annotated[Weights | None, typer.Option(help="By default the best.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"raydet {raydet.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def setup(
    package: Annotated[
        str | None,
        typer.Option("--from", metavar="FILE", help="A copy of conda-forge's package, if there is no network."),
    ] = None,
) -> None:
    """Install detectron2 into this environment, if it has none."""
    from raydet.install.setup import set_up

    set_up(print, package)


@app.command()
def demo(overrides: Overrides = None, fresh: Fresh = False) -> None:
    """Draw a small long-tailed dataset from two sources, and train on it."""
    from raydet.install.setup import has_detectron2, set_up

    if not has_detectron2():
        print("This environment has no detectron2, so `raydet setup` runs first.")
        set_up(print)
    train(str(Path(__file__).with_name("demo.yaml")), ["python_path=[.]", *(overrides or [])], fresh)


@app.command()
def init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A labelling tool's export: its folder, or one file.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The job file to write.")] = Path("job.yaml"),
    skip: Annotated[list[str] | None, typer.Option(help="A file or folder inside DATA to leave out.")] = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=0, help="How many GPUs the job is for. By default the cluster's, or else this machine's."),
    ] = None,
    project: Annotated[
        str | None,
        typer.Option(
            metavar="SCRIPT[:CLASS]",
            help="A project's train_net.py, which is imported to find its trainer class and setup functions.",
        ),
    ] = None,
    config: Annotated[str | None, typer.Option(metavar="FILE", help="The project's config to train with.")] = None,
    imports: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="FILE", help="A Python file to import before the project, also in the job."),
    ] = None,
) -> None:
    """Write a commented job file that suits the dataset, for one of raydet's models or for your project."""
    from raydet.api.init import command

    command.init(data, out, skip or [], gpus, project, config, imports or [])


@app.command()
def check(
    job: JobFile,
    overrides: Overrides = None,
    as_json: AsJson = False,
    sheet: Annotated[
        Path | None, typer.Option(help="Where to draw augmented samples. By default <name>-samples.jpg in `storage`.")
    ] = None,
) -> None:
    """Find problems in the job and its data, without training."""
    from raydet.api import checking
    from raydet.cluster.first_look import looking_at_images
    from raydet.reporting import logs
    from raydet.reporting.console import Screen

    looking = partial(looking_at_images, screen=Screen(stderr=True))
    with logs.quiet():
        found = checking.check(job, overrides or [], sheet, looking, is_for_a_script=as_json)
    if as_json:
        print(redact(json.dumps(found)))
    else:
        Screen().check(found)
    if not found["can_train"]:
        raise InputError("\n".join(problem["text"] for problem in found["problems"] if problem["severity"] == "error"))


@app.command()
def train(job: JobFile, overrides: Overrides = None, fresh: Fresh = False) -> None:
    """Train. The same command again resumes."""
    loaded = raydet.load_job(job, overrides or [])
    raydet.train(loaded, fresh=fresh)


@app.command()
def sweep(job: JobFile, overrides: Overrides = None, fresh: Fresh = False) -> None:
    """Run the job's `sweep` section with Ray Tune. The same command again resumes."""
    loaded = raydet.load_job(job, overrides or [])
    raydet.sweep(loaded, fresh=fresh, command=shlex.join(["raydet", "sweep", job, *map(_storable, overrides or [])]))


def _storable(override: str) -> str:
    """Without its value, if that may hold a secret."""
    if any(map(is_secret_argument, re.findall(r"\w+", override))) or redact(override) != override:
        return f"{override.partition('=')[0]}=..."
    return override


@app.command("eval")
def evaluate(
    run: Run,
    overrides: Overrides = None,
    weights: Which = None,
    test: Annotated[bool, typer.Option("--test", help="Score data.test, with the thresholds from validation.")] = False,
    as_json: AsJson = False,
) -> None:
    """Score a run, on its own validation sets or on those that data.val=... names."""
    from raydet.reporting.console import Screen
    from raydet.store.documents import encode

    scores = raydet.evaluate(run, overrides or [], weights and weights.value, test)
    if as_json:
        print(encode(scores).decode())
    else:
        Screen().scores(scores)


@app.command()
def audit(
    source: Annotated[
        str,
        typer.Argument(metavar="RUN|JOB.yaml", help="A run, for its validation sets, or a job, for its training sets."),
    ],
    overrides: Overrides = None,
    folds: Annotated[int | None, typer.Option(min=2, help="How many models a job is trained as. By default 3.")] = None,
    out: Annotated[
        str | None, typer.Option("--out", "-o", help="The folder to write to. By default RUN/audit, or NAME-audit.")
    ] = None,
    test: Annotated[bool, typer.Option("--test", help="Also audit a run's data.test.")] = False,
    fresh: Fresh = False,
) -> None:
    """Rank the labels that are likely to be wrong. Your files are not changed."""
    raydet.audit(source, overrides or [], folds=folds, out=out, test=test, fresh=fresh)


@app.command()
def predict(
    run: Run,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUTS...", help="Images and videos, or folders of them.")],
    threshold: Annotated[
        str, typer.Option(help="The lowest score to keep, or `best` for each class's best F1.")
    ] = "0.5",
    out: Annotated[str, typer.Option("--out", "-o", help="The folder to write to.")] = "predictions",
    weights: Which = None,
    draw: Annotated[
        bool | None, typer.Option(help="Also draw the detections. By default, unless with --workers.")
    ] = None,
    max_detections: Annotated[
        int | None, typer.Option(min=1, help="The most detections in an image. By default the run's own limit.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace raydet's earlier results in the folder, and do not keep them.")
    ] = False,
    workers: Annotated[int, typer.Option(min=0, help="Spread the work over Ray, and write Parquet.")] = 0,
) -> None:
    """Write detections in COCO's format, and drawn images and videos."""
    least = _threshold(threshold)
    from raydet.api import predicting
    from raydet.utils import paths

    if paths.write_fault(tempfile.gettempdir()) and not paths.is_remote(out):  # as in a read-only container
        tempfile.tempdir = os.path.abspath(out)
    draws = not workers if draw is None else draw
    predicting.predict(run, inputs, out, least, draws, weights and weights.value, workers, overwrite, max_detections)


def _threshold(text: str) -> float | Literal["best"]:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    if text != "best":
        raise InputError(f"--threshold takes a number from 0 to 1, or best, not '{text}'.")
    return "best"


@app.command()
def export(
    run: Run,
    kind: Annotated[ExportFormat, typer.Option("--format")] = ExportFormat.onnx,
    out: Annotated[
        str | None, typer.Option("--out", "-o", help="The folder to write to. By default RUN/export.")
    ] = None,
    weights: Which = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Write model.int8.onnx, quantised with the ranges of training images.")
    ] = False,
    max_ap_loss: Annotated[
        float | None, typer.Option(help="Refuse an int8 model that loses more AP than this. By default 1.")
    ] = None,
) -> None:
    """Write a model that runs without raydet or detectron2, once it has been checked against the run."""
    raydet.export(
        run, out or None, format=kind.value, weights=weights and weights.value, int8=int8, max_ap_loss=max_ap_loss
    )


@app.command()
def label(
    run: Run,
    folder: Annotated[
        str | None,
        typer.Argument(
            metavar="[FOLDER]", help="New images. Without it, the training sets' `unlabelled` classes are filled in."
        ),
    ] = None,
    count: Annotated[
        int | None, typer.Option(min=1, help="Choose so many images of FOLDER, and copy them. By default all.")
    ] = None,
    out: Annotated[
        str | None,
        typer.Option("--out", "-o", help="The folder to write to. By default prelabels, or else RUN/labelled."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="An earlier batch's folder, or a dataset, whose images are left out."),
    ] = None,
    threshold: Annotated[
        str | None, typer.Option(help="The lowest score to keep. By default each class's best on validation data.")
    ] = None,
    weights: Which = None,
    workers: Annotated[
        int | None, typer.Option(min=0, help="Ray's workers. By default none for few images, and else all that fit.")
    ] = None,
) -> None:
    """Pre-label new images, the most useful first. Or fill in the classes that training sets leave unlabelled."""
    which = weights and weights.value
    if folder is not None:
        least = _threshold(threshold or "best")
        from raydet.api.labelling import Request, prelabel

        prelabel(Request(run, folder, out or "prelabels", count, skip or [], least, which, workers))
        return
    flags = {"--count": count, "--skip": skip or None, "--threshold": threshold, "--workers": workers}
    if given := [flag for flag, value in flags.items() if value is not None]:
        raise InputError(f"{given[0]} is for new images. Name their folder: raydet label RUN FOLDER")
    from raydet.inference import label as labelling
    from raydet.reporting import logs
    from raydet.reporting.console import Screen

    screen = Screen()
    with logs.quiet():
        job = labelling.label(run, Path(out) if out else _inside(run, "labelled"), which, screen.say)
    screen.say(f"Next: raydet train {shlex.quote(str(job))}")


def _inside(run: str, name: str) -> Path:
    """A folder in the run's, or here if that is remote or a job file."""
    return Path(run, name) if os.path.isdir(run) else Path(name)


@app.command()
def report(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...",
            help="The folder of a run or a sweep, or several runs. After those, data.val=... names other labels.",
        ),
    ],
    out: Annotated[
        str | None, typer.Option("--out", "-o", help="The page. By default RUN/report.html, or comparison.html.")
    ] = None,
    test: Annotated[bool, typer.Option("--test", help="Compare the runs on data.test.")] = False,
) -> None:
    """Write report.html, one page that opens offline, or say whether one run is better than another."""
    from raydet.utils import paths

    overrides = [item for item in runs if re.match(r"[\w.]+=", item) and not os.path.exists(item)]
    folders = [paths.join(os.getcwd(), run) for run in runs if run not in overrides]
    if len(folders) > 1:
        from raydet.api.comparing import compare
        from raydet.reporting.console import Screen

        page = paths.join(os.getcwd(), out or "comparison.html")
        for line in compare(folders, page, overrides, test).summary():
            Screen().say(redact(line))
    elif test or overrides:
        raise InputError("--test and KEY=VALUE are for comparing runs. Name two or more, or leave that out.")
    else:
        from raydet.reporting.report import write_report

        page = write_report(folders[0], out and paths.join(os.getcwd(), out))
    print(redact(page))


@app.command()
def keys(
    word: Annotated[str, typer.Argument(metavar="[WORD]", help="Only keys with this in their name or meaning.")] = "",
) -> None:
    """List the keys of the job file, with their defaults and what they do."""
    from raydet.job.key_help import key_help

    found = [entry for entry in key_help() if word.lower() in f"{entry.key} {entry.meaning}".lower()]
    if not found:
        raise InputError(f"No key mentions {word!r}. `raydet keys` lists them all.")
    for entry in found:
        print(f"{entry.key}: {entry.default}" if entry.default else entry.key)
        print(textwrap.indent(textwrap.fill(entry.meaning, 96), "    "))


@app.command("runtime-env")
def runtime_env(
    also: Annotated[
        list[str] | None, typer.Option("--with", metavar="PACKAGE", help="A package that your own code needs.")
    ] = None,
    find_links: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="A folder of wheels on every node, for a cluster with no index."),
    ] = None,
) -> None:
    """Write what `ray job submit` needs to run jobs from this folder on a cluster that has only Ray."""
    from raydet.install.runtime_env import FILE, stock_image, write_runtime_env

    write_runtime_env(os.getcwd(), also or [], find_links)
    print(f"Wrote {FILE}, with wheels of this raydet and this detectron2. It suits the image {stock_image()}.")
    print(f"Next: ray job submit --runtime-env {FILE} -- raydet train job.yaml storage=s3://BUCKET/runs")


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 when done, 2 on bad input, 130 when interrupted, and 1 on anything else."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name must not end a run at an ASCII terminal
    # Importing detectron2 gives this under a new torch, and a user can do nothing about it.
    warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is deprecated")
    allow_a_read_only_disk()
    try:
        with needing_detectron2():
            app(arguments, prog_name="raydet")
    except (RaydetError, OSError) as error:
        from raydet.reporting.text import printable

        print(f"error: {printable(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception:
        print(redact(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(1)
