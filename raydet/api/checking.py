"""`raydet check`: all that can be known about a job without training it."""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from pathlib import Path
from typing import Any

from raydet.data import metadata
from raydet.data.checks.problems import Problem
from raydet.data.loader import Sample, samples_in
from raydet.data.long_tail import rare_classes
from raydet.data.readers import bare_images
from raydet.data.records import Records
from raydet.data.sampling import image_weights
from raydet.data.sampling.plan import draw_sizes
from raydet.engine.assembly import train_loader
from raydet.engine.project.loader import OwnLoader
from raydet.evaluation.label_maps import with_segments
from raydet.job import jobfile
from raydet.job.schema import Job
from raydet.reporting import advice, drawing
from raydet.reporting.check_page import check_page
from raydet.reporting.run_settings import RunSettings
from raydet.run.dry_run import dry_run
from raydet.run.earlier import begun_recipe
from raydet.run.recipe import with_recipe
from raydet.run.resolve import ResolvedJob, Resolver
from raydet.store import warning_record
from raydet.store.outputs import Outputs, one_file
from raydet.utils import paths
from raydet.utils.errors import InputError

_SHEET_IMAGES = 12
_PROBLEM_KEYS = ("kind", "severity", "dataset", "count", "message", "examples")


def check(
    job_file: str,
    overrides: jobfile.Overrides,
    sheet: Path | None,
    looking_at_images: Callable[[Job], AbstractContextManager[Any]] = nullcontext,
    is_for_a_script: bool = False,
) -> dict[str, Any]:
    """What `--json` prints. A fault that stops the reading is the only problem listed.

    Every image is decoded, inside `looking_at_images(job)`, unless the image index has it already. Later commands
    do not repeat the warnings, unless this `is_for_a_script`, whose output nobody may see.
    """
    try:
        if paths.is_folder(os.fspath(job_file)):
            hint = bare_images.advice_for(job_file)
            raise InputError(f"{job_file} is a folder, and not a job file. `raydet init` writes one for it.{hint}")
        job = jobfile.load_job(job_file, overrides)
        outputs, sheet_name = _place_for_the_sheet(job, sheet)
        page_name = _free_name(outputs, f"{job.name}-check", ".html")
        with looking_at_images(job):
            resolved = Resolver(thorough=True).despite_problems(with_recipe(job, begun_recipe(job.folder)))
        eval_steps = resolved.eval_steps
        sampling = resolved.sampling_summary
    except InputError as error:
        return _verdict([_as_problem(error)]) | {"train": None, "eval_steps": []}
    datasets = resolved.datasets
    problems = list(datasets.problems)
    written = None
    if all(problem.severity != "error" for problem in problems):
        try:
            weights = str(resolved.job.model.weights)
            notes = dry_run(resolved, with_weights="://" not in weights and weights != "zoo").notes
            problems += [Problem("model", "warning", "", 1, note) for note in notes]
            written = _write_sheet(resolved, outputs, sheet_name)
        except InputError as error:
            problems.append(_as_problem(error))
    rare = rare_classes(datasets.train)
    threshold = image_weights.suggest_threshold(datasets.train)
    found = _verdict(problems) | {
        "train": sampling,
        "val": {val.name: _counts(with_segments(val.records, resolved.builder.data_metadata)) for val in datasets.val},
        "datasets": list(datasets.counts),
        "left_out": datasets.left_out,
        "suggested_repeat_threshold": threshold,
        "rare_classes": rare,
        "advice": advice.before_training(RunSettings.of(resolved.job, resolved.builder, rare), threshold),
        "steps": resolved.steps,
        "eval_steps": eval_steps,
        "sheet": written,
        "page": outputs.path(page_name),
    }
    try:
        outputs.write(page_name, check_page(job.name, problems, found))
    except OSError as error:
        raise InputError(f"{found['page']} cannot be written ({error}). Name another place with --sheet.") from None
    if not is_for_a_script:
        warning_record.add_pending(job.folder, [problem for problem in problems if problem.severity != "error"])
    return found


def _counts(records: Records) -> dict[str, Any]:
    boxes = dict(zip(records.classes, records.boxes_per_class().tolist(), strict=True))
    return {"images": len(records), "boxes": sum(boxes.values()), "classes": boxes}


def _as_problem(error: InputError) -> Problem:
    return Problem("bad_input", "error", "", 1, str(error))


def _verdict(problems: list[Problem]) -> dict[str, Any]:
    return {
        "version": 1,
        "can_train": all(problem.severity != "error" for problem in problems),
        "problems": [
            {key: getattr(problem, key) for key in _PROBLEM_KEYS} | {"text": str(problem)} for problem in problems
        ],
    }


def _place_for_the_sheet(job: Job, chosen: Path | None) -> tuple[Outputs, str]:
    """A chosen file must be free. In place of the usual one, the next free name will do."""
    if chosen:
        outputs, name = one_file(str(chosen.absolute()), "check", "--sheet")
    else:
        outputs = Outputs(os.getcwd() if paths.is_remote(job.storage) else job.storage, "check", "--sheet")
        name = _free_name(outputs, f"{job.name}-samples", ".jpg")
    outputs.require_free([name])
    return outputs, name


def _free_name(outputs: Outputs, stem: str, suffix: str) -> str:
    names = (f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in count(1))
    return next(name for name in names if outputs.is_ours(name) or not paths.exists(outputs.path(name)))


@metadata.lending_names()
def _examples(resolved: ResolvedJob) -> list[Sample]:
    job = resolved.job
    metadata.register(resolved.builder.data_metadata, resolved.datasets)
    if resolved.builder.own.loader:
        if not resolved.builder.own_loader_name:  # only its trainer's `__init__` knows how to build it
            return []
        batches = OwnLoader(job, resolved.builder, resolved.datasets)
        samples = samples_in(list(batches.typical_batches(math.ceil(_SHEET_IMAGES / batches.batch_size))))
        return [sample for sample in samples if "image" in sample][:_SHEET_IMAGES]
    if not job.sampling.sampler:  # batches of one repeat the fewest images, but a user's sampler may need its own size
        job = job.model_copy(update={"training": job.training.model_copy(update={"batch_size": 1})})
    loader = train_loader(job, resolved.builder, resolved.datasets.train, resolved.image_factors)
    if job.random_size:
        loader.use_sizes(draw_sizes(job.random_size, job.seed, _SHEET_IMAGES * job.random_size.interval), 1)
    return samples_in(loader.examples(_SHEET_IMAGES))


def _write_sheet(resolved: ResolvedJob, outputs: Outputs, name: str) -> str | None:
    """Images just as the model will get them. A project's own loader may show none."""
    builder = resolved.builder
    known = builder.data_metadata
    classes = known.map_classes if resolved.datasets.has_only_label_maps else known.classes
    pictures = [drawing.draw_sample(sample, builder.image_format, classes) for sample in _examples(resolved)]
    if not pictures:
        return None
    file = outputs.path(name)
    try:
        with outputs.writing([name]):
            drawing.sheet(pictures).save(file)
    except (OSError, ValueError) as error:
        raise InputError(f"{file} cannot be written ({error}). Name another with --sheet.") from None
    return file
