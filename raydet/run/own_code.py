"""What it means for a job that its project's own step, loader or hooks are run."""

from typing import Any

from raydet.config import presets
from raydet.config.builder import Builder
from raydet.config.traits import OwnCode
from raydet.data.datasets import Datasets
from raydet.job import jobfile
from raydet.job.schema import Job, Scaling
from raydet.utils import paths
from raydet.utils.errors import InputError

# Keys of the job, each with the values that ask for nothing.
_NEED_OUR_STEP: dict[str, tuple[Any, ...]] = {
    "training.step": (None,),
    "training.accumulate": ("auto", 1),
    "training.compile": (False,),
    "training.precision": ("auto", "fp32", "fp16"),
}
_NEED_OUR_LOADER: dict[str, tuple[Any, ...]] = {
    "sampling.repeat_by": ("images",),
    "sampling.sampler": (None,),
    "augment": ([],),
    "random_size": (None,),
    "tiling": (None,),
    "data.mapper": (None,),
    "data.train_mapper": (None,),
    "data.mirror": (None,),
    "data.on_bad_image": ("fail",),
    "training.accumulate": ("auto", 1),
    "training.compile": (False,),
}


def require_fitting_keys(job: Job, builder: Builder, datasets: Datasets) -> None:
    """Refuses a resolved job that asks for something which the project's own code would pass over."""
    own, defaults = builder.own, builder.config.defaults
    loader = builder.own_loader_name or "build_train_loader"
    if own.step:
        _refuse(job, _NEED_OUR_STEP, "step", _step_waivers(builder))
    if own.loader:
        sampling = {"sampling.repeat_threshold": (defaults.repeat_threshold,), "sampling.balance": (defaults.balance,)}
        _refuse(job, sampling | _NEED_OUR_LOADER, "loader", loader)
        _require_plain_data(datasets)
    if not own.reads_batch_size:  # so the steps of an epoch are not known
        _refuse(job, {"training.epochs": (None,)}, "loader", loader)
    if not own.asks_for_optimizer:
        unset = {"training.optimizer": (None, {"target": "sgd"}), "training.backbone_rate": (None, "same")}
        _refuse(job, unset, "optimizer", "__init__")
    if not own.asks_for_schedule:
        _refuse(job, {"training.scheduler": (None,)}, "schedule", "__init__")
    require_even_shares(job, own, job.scaling)


def unused_defaults(written: Job, own: OwnCode) -> dict[str, Any]:
    """Overrides that take a preset's optimizer and schedule out again, where the trainer makes its own."""
    unused: dict[str, Any] = {}
    if not own.asks_for_optimizer and not written.training.optimizer:
        unused["training.optimizer"] = None
    if not own.asks_for_schedule and not written.training.scheduler:
        unused["training.scheduler"] = None
    return unused if presets.preset_of(written) else {}


def _refuse(job: Job, harmless: dict[str, tuple[Any, ...]], part: str, waiver: str) -> None:
    values = jobfile.values_at(job, harmless)
    if keys := [key for key, value in values.items() if value not in harmless[key]]:
        raise InputError(
            f"{' and '.join(keys)} cannot work with your project's own {part}, which raydet runs as it is.\n"
            f"Remove {'them' if len(keys) > 1 else 'it'}. Or, for raydet's {part}, set `model.waive: [{waiver}]`."
        )


def _step_waivers(builder: Builder) -> str:
    return "train, run_step" if "train" in builder.config.project.loop_methods else "run_step"


def _require_plain_data(datasets: Datasets) -> None:
    if datasets.train.has_unlabelled:
        raise InputError(
            "A training set leaves some classes unlabelled, and your project's own loader would teach them as "
            "background. If the set never shows them, set `unlabelled: []` on it."
        )
    if remote := next(filter(paths.is_remote, datasets.train.files()), None):
        raise InputError(f"Your project's own loader reads local files, and {remote} is none. Copy or mount the set.")


def require_even_shares(job: Job, own: OwnCode, scaling: Scaling) -> None:
    """A project's step and loader give each worker the same weight, as detectron2's do."""
    workers, batch_size = scaling.workers, job.training.batch_size or 1
    if not (own.step or own.loader) or not own.reads_batch_size or workers == "auto":
        return
    counts = range(workers[0], workers[1] + 1) if isinstance(workers, tuple) else [max(workers, 1)]
    if uneven := [count for count in counts if batch_size % count]:
        raise InputError(
            f"Your project's code needs equally many images on each worker, and training.batch_size {batch_size} "
            f"cannot be divided among {uneven[0]}. Change it, or scaling.workers."
        )


def as_its_script_runs(job: Job) -> dict[str, Any]:
    """For a project's own step: overrides that leave the model's losses and layout as that step knows them."""
    values = {}
    if job.training.channels_last == "auto":
        values["training.channels_last"] = False
    if job.training.batched_losses == "auto" and job.training.class_loss == "plain":
        values["training.batched_losses"] = False
    return values


def what_is_run(job: Job, own: OwnCode) -> list[str]:
    """Sentences on what the job waives, on what is run, and on what the run gives up for that."""
    notes = []
    if job.model.waive:
        notes.append(f"As the job says, this code of yours is not run: {', '.join(job.model.waive)}.")
    if own.step or own.loader:
        lost = ["a bit-identical resume", "`accumulate`"]
        lost += ["bf16"] if own.step else []
        lost += ["`sampling`", "`augment`"] if own.loader else []
        notes.append(f"The run uses your project's own {_listed(own.names)}, and so gives up {_listed(lost)}.")
    elif own.hooks:
        notes.append(f"The run uses your project's own {_listed(own.names)}.")
    if own.scores_another_model:
        notes.append("The run scores and saves the weights that your own evaluation tests.")
    if not own.reads_lr:
        notes.append("Your optimizer does not read SOLVER.BASE_LR, so training.lr has no effect.")
    if not own.reads_batch_size:
        notes.append("That loader has its own keys for the size of a batch, so training.batch_size has no effect.")
    return notes


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
