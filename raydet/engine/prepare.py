"""The driver's part of a run: it tries the job out and readies the run folder, before any worker starts."""

import inspect
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

import torch
from detectron2.layers import DeformConv, ModulatedDeformConv
from torch import nn

from raydet import jobfile, paths, seeds, targets
from raydet.data import facts, sampling
from raydet.data.loader import Request, load_batches
from raydet.engine import state
from raydet.engine.resolve import Resolved
from raydet.errors import InputError
from raydet.job import Job
from raydet.model.recipe import Recipe
from raydet.model.weights import load_starting_weights
from raydet.seeds import Stream
from raydet.store import run as run_files
from raydet.store.checkpoints import Checkpoints
from raydet.store.result import RunResult, git_commit, library_versions
from raydet.store.run import RunRecord
from raydet.store.weights import serialise
from raydet.targets import blame
from raydet.tracking import wandb_run
from raydet.tracking.console import Screen

Say = Callable[[str], None]


@dataclass(frozen=True)
class Work:
    """What each worker is sent, beside the datasets."""

    recipe: Recipe
    weights: bytes | None  # None where a checkpoint is there to resume from
    run_id: str = ""
    rungs: tuple[int, ...] = ()
    wandb_config: dict[str, object] = field(default_factory=dict)
    wandb_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Start:
    """What trying a job out gave."""

    weights: bytes | None
    needs_gpu: bool

    def require_device(self, job: Job) -> None:
        if self.needs_gpu and not job.scaling.gpus_per_worker:
            raise InputError(f"{job.model.config} has deformable convolutions, which detectron2 trains on GPUs only.")


def build_model(recipe: Recipe, device: torch.device) -> nn.Module:
    (seed,) = seeds.derive(recipe.job.seed, Stream.WEIGHTS)
    with seeds.seeded(seed, device), blame(f"the model of {recipe.job.model.config} cannot be built"):
        return recipe.build_model(device)


def try_out(resolved: Resolved, say: Say, with_weights: bool = True) -> Start:
    """Builds every part once, so that a mistake in any of them is reported now."""
    job, recipe, datasets = resolved.job, resolved.recipe, resolved.datasets
    facts.register(recipe.facts, datasets)
    model = build_model(recipe, torch.device("cpu"))
    with blame("the optimizer or its schedule cannot be built"):
        recipe.build_schedule(recipe.build_optimizer(model))
    mappers = [(datasets.train, lambda: recipe.mapper(True))]
    mappers += [(val.records, lambda: recipe.mapper(False)) for val in datasets.val[:1]]
    mappers += [(val.records, recipe.validation_mapper) for val in datasets.val[:1] if job.validation_loss]
    for records, mapper in mappers:
        with blame(f"the mapper fails on {records.file(0)}"):
            next(load_batches(records, mapper(), [Request([0], [0])]))
    for target in job.hooks:
        signature = inspect.signature(targets.find(target))
        with blame(f"hooks: '{target.target}' does not take these arguments"):
            signature.bind(**({"cfg": None} if "cfg" in signature.parameters else {}) | target.arguments)
    if job.evaluation.evaluator:
        targets.find(job.evaluation.evaluator)
    for note in load_starting_weights(model, str(job.model.weights), recipe.facts.classes) if with_weights else ():
        say(note)
    return Start(
        bytes(serialise(state.cpu_copy(model.state_dict()))) if with_weights else None,
        needs_gpu=any(isinstance(module, DeformConv | ModulatedDeformConv) for module in model.modules()),
    )


def can_resume(job: Job) -> bool:
    return Checkpoints(job.folder).newest_sound(lambda warning: None) is not None  # the workers report a damaged one


def describe(resolved: Resolved, screen: Screen, notes: list[str]) -> None:
    """What a run starts by printing."""
    job, datasets = resolved.job, resolved.datasets
    screen.job(job, {val.name: len(val.records) for val in datasets.val}, resolved.eval_steps)
    screen.sampling(sampling.summarise(datasets.train, resolved.weights))
    warn_of(resolved, screen, notes)


def warn_of(resolved: Resolved, screen: Screen, notes: list[str]) -> None:
    job = resolved.job
    for warning in [*resolved.datasets.problems, *notes]:
        screen.warn(str(warning))
    if wandb_run.choose_mode(job.wandb, wandb_run.api_key()) == "offline":
        cause = "" if job.wandb.mode == "offline" or wandb_run.api_key() else ", as there is no login"
        screen.say(f"wandb logs offline{cause}. `wandb sync` can send the run's wandb folder later.")


def finished_result(resolved: Resolved, say: Say) -> RunResult | None:
    """The result, if the folder holds this job trained to its end. Refuses a folder that holds another job."""
    folder = resolved.job.folder
    run_files.require_ours(folder, "run.json")
    record, saved = RunRecord.read(folder), Checkpoints(folder).newest_step()
    result = RunResult.read(folder)
    if record is None or not (saved or (result and result.step)):
        return None
    run_files.require_same(folder, record.identity, resolved.identity)
    earlier = jobfile.load_job(paths.join(folder, "job.yaml"))
    if saved >= resolved.steps and (saved, saved) != (resolved.steps, earlier.training.steps):
        raise InputError(f"{folder} is already at step {saved}. Raise training.steps above that, or use --fresh.")
    if result is None or not _is_over(result, earlier, resolved):
        if result and result.status == "finished" and not saved:
            raise InputError(f"{folder} has no checkpoint to go on from. Name it in model.weights of a new run.")
        return None
    if record.validation != resolved.datasets.val_fingerprint:
        say(f"The validation data has changed since these scores. For new ones: raydet eval {folder}")
    return result


def _is_over(result: RunResult, earlier: Job, resolved: Resolved) -> bool:
    if result.reason == "patience":
        return earlier.evaluation.best == resolved.job.evaluation.best
    return result.status == "finished" and result.step == resolved.steps


def open_run(resolved: Resolved, start: Start) -> Work:
    """Writes the files that describe the run. The caller holds the folder's lock."""
    job, recipe, folder = resolved.job, resolved.recipe, resolved.job.folder
    resumes = start.weights is None
    earlier, result = RunRecord.read(folder), RunResult.read(folder)
    if earlier and not resumes:
        for name in ("model_best.pth", "analysis.json"):  # from an attempt that never reached a checkpoint
            paths.remove(paths.join(folder, name))

    files = recipe.files()
    record = RunRecord(
        id=earlier.id if earlier else uuid.uuid4().hex[:12],
        config=next(iter(files)),
        facts=asdict(recipe.facts),
        sampling=sampling.summarise(resolved.datasets.train, resolved.weights),
        identity=resolved.identity,
        validation=resolved.datasets.val_fingerprint,
    )
    try:
        record.write(folder)
        for name, content in (files | {"job.yaml": jobfile.dump_job(job).encode()}).items():
            paths.write_bytes(paths.join(folder, name), content)
        replace(
            result if result and resumes else RunResult(folder),
            status="running",
            reason=None,
            classes=recipe.facts.classes,
            versions=library_versions(),
            git_commit=git_commit(),
        ).write()
    except OSError as error:
        raise InputError(f"storage: {folder} cannot be written to: {error}") from None
    return Work(recipe, start.weights, record.id, wandb_key=wandb_run.api_key())


def record_failure(folder: str, error: BaseException) -> None:
    status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
    try:
        result = RunResult.read(folder)
        if result and result.status == "running":
            replace(result, status=status, reason=str(error) or None).write()  # type: ignore[arg-type]
    except OSError:
        pass  # the storage may be what failed, and the first error says so


def conclude(folder: str) -> RunResult:
    from raydet.tracking.report import write_report  # matplotlib is slow to import, and the workers never need it

    write_report(folder)
    result = RunResult.read(folder)
    assert result
    return result
