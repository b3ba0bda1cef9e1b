"""The job file as typed, frozen models. docs/job-file.md explains every key.

`None` means "not set": the value then comes from the detectron2 config. Each key is annotated with its `Role`.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    field_serializer,
    field_validator,
    model_validator,
)

from raydet.job import roles
from raydet.utils import paths, secrets
from raydet.utils.errors import counted

FORMAT_VERSION = 1
MAX_STEPS = 100_000_000
_MAX_SIDE = 32_768  # of the input, in pixels


def _expects(description: str) -> WrapValidator:
    """One message for a value that may take several forms, in place of one for each form."""

    def check(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"expected {description}, not {value!r}") from None

    return WrapValidator(check)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _rising(values: Any) -> Any:
    if not isinstance(values, int | str) and list(values) != sorted(values):
        raise ValueError(f"{list(values)} must go from low to high")
    return values


def _apart(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("low must be below high")
    return ends


def _folder_name(name: str) -> str:
    if name.strip() in ("", ".", "..") or set(name) & set("/\\?\0"):
        raise ValueError(f"{name!r} cannot be a folder's name; leave out / \\ and ?")
    return name


def _grouping(rule: str) -> str:
    try:
        re.compile(rule)
    except re.error as error:
        raise ValueError(f"{rule!r} is not folder, field:NAME, none or a pattern ({error})") from None
    return rule


def is_wandb_project(name: str) -> bool:
    """Whether wandb takes this as a project's name. Asking wandb itself would slow every command down."""
    return len(name) <= 128 and not set(name) & set("/\\#?%:")


def _wandb_project(name: str) -> str:
    if not is_wandb_project(name):
        fix = "put the team in wandb.entity" if "/" in name else "choose another"
        raise ValueError(
            f"wandb refuses {name!r:.60}, as a project has no / \\ # ? % : and up to 128 characters; {fix}"
        )
    return name


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_flag)]
Share = Annotated[float, Field(gt=0, lt=1)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Range = Annotated[tuple[Count, Count], AfterValidator(_rising)]
PixelRange = Annotated[tuple[float, float], AfterValidator(_apart)]
Auto = Literal["auto"]
Switch = Annotated[Auto | bool, _expects("auto, true or false")]
Balance = bool | Literal["equal"] | dict[str, Positive]
Format = Literal["coco", "lvis", "omni3d", "voc", "yolo", "dota", "cvat", "label_studio", "labelme", "createml"]
RepeatBy = Literal["images", "instances"]
# What a project's trainer class may do beside building parts. With any of these, the class itself is run.
LoopMethod = Literal[
    "__init__", "resume_or_load", "build_hooks", "train", "run_step",
    "before_train", "before_step", "after_step", "after_train",
]  # fmt: skip
Waiver = Literal[LoopMethod, "register_hooks", "build_train_loader", "dataloader.train"]
# A list of one may be written without its brackets.
_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)


Unlabelled = Literal["others", "lvis"] | Annotated[tuple[str, ...], _OneOrMore]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_unset(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if item is not None or key not in cls.model_fields}


class Target(BaseModel):
    """A `module:name` to call; any other key is an argument to it."""

    model_config = ConfigDict(frozen=True, extra="allow")
    target: str

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"target": value} if isinstance(value, str) else value

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Augmentation(Target):
    """An entry of `augment`: a built-in or a detectron2 augmentation by its name, or the user's `module:name`."""

    chance: Annotated[float, Field(ge=0, le=1)] = 1
    until: Annotated[float, Field(ge=0, le=1)] = 1


class Model(Section):
    config: Annotated[str, roles.DATA]
    setup: Annotated[Target | tuple[Target, ...] | None, roles.TRAINING] = None
    trainer: Annotated[Target | None, roles.TRAINING] = None
    waive: Annotated[tuple[Waiver, ...], _OneOrMore, roles.METHOD] = ()  # a resume compares the code that is left
    weights: Annotated[str | None, roles.DATA_PATH] = None
    # A class of the starting weights, and its name now, or None to drop it.
    rename: Annotated[dict[str, str | None], replace(roles.TRAINING, decides_data=True)] = {}
    overrides: Annotated[dict[str, Any], roles.METHOD] = {}  # a resume compares the config that they give

    @field_validator("setup", mode="plain")
    @classmethod
    def _one_or_more(cls, value: Any) -> Target | tuple[Target, ...] | None:
        """A list of one is the same job as that one alone."""
        listed = tuple(map(Target.model_validate, value if isinstance(value, list | tuple) else [value]))
        return listed[0] if len(listed) == 1 else listed or None

    @field_validator("rename")
    @classmethod
    def _has_names(cls, rename: dict[str, str | None]) -> dict[str, str | None]:
        for old, new in rename.items():
            if new is not None and not new.strip():
                raise ValueError(f"'{old}' needs a new name, or null to drop it")
        return rename

    @field_serializer("setup")
    def _as_written(self, value: Any) -> Any:
        return [target.model_dump() for target in value] if isinstance(value, tuple) else value and value.model_dump()

    @property
    def setups(self) -> tuple[Target, ...]:
        return (self.setup,) if isinstance(self.setup, Target) else self.setup or ()


_BackboneRate = Annotated[Literal["same"] | Positive, _expects("a number above 0, or same")]


class Training(Section):
    steps: Annotated[Annotated[Count, Field(le=MAX_STEPS)] | None, roles.LENGTH] = None
    epochs: Annotated[Annotated[Positive, Field(le=MAX_STEPS)] | None, roles.LENGTH] = None
    batch_size: Annotated[Annotated[Count, Field(le=100_000)] | None, roles.TRAINING] = None
    lr: Annotated[Positive | None, roles.DRAWING] = None
    backbone_rate: Annotated[_BackboneRate | None, roles.TRAINING] = None
    precision: Annotated[Precision, roles.METHOD] = "auto"
    accumulate: Annotated[Count | Auto, _expects("auto, or a whole number from 1"), roles.HARDWARE] = "auto"
    ema: Annotated[Share | None, roles.TRAINING] = None
    optimizer: Annotated[Target | None, roles.TRAINING] = None
    scheduler: Annotated[Target | None, roles.TRAINING] = None
    step: Annotated[Target | None, roles.TRAINING] = None
    clip_norm: Annotated[Annotated[float, Field(ge=0)] | None, roles.MUTABLE] = None
    class_loss: Annotated[Literal["plain", "balanced"], roles.TRAINING] = "plain"
    channels_last: Annotated[Switch, roles.METHOD] = "auto"
    batched_losses: Annotated[Switch, roles.METHOD] = "auto"
    compile: Annotated[bool | str, _expects("true, false, or a backend of torch.compile"), roles.METHOD] = False
    log_every: Annotated[Count, roles.WATCHING] = 10

    @field_validator("step", mode="before")
    @classmethod
    def _is_no_length(cls, value: object) -> object:
        if isinstance(value, int | float):
            raise ValueError(f"it names a Step of your own. For the length of the run, write `steps: {value}`")
        return value

    @property
    def least_passes(self) -> int:
        """The forward passes of each worker in a step, before memory is known."""
        return 1 if self.accumulate == "auto" else self.accumulate

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("set steps or epochs, not both")
        return self


class Dataset(Section):
    path: Annotated[str | None, roles.DATA_PATH] = None
    catalog: str | None = None
    images: Annotated[str | None, roles.DATA_PATH] = None
    format: Format | Target | None = None
    split: str | None = None
    name: str | None = None
    source: str | None = None
    sources: dict[str, str] = {}
    rename: dict[str, str] = {}
    holdout: Share | None = None
    group_by: Annotated[str, AfterValidator(_grouping)] | None = None
    unlabelled: Annotated[Unlabelled, _expects("a list of classes, others or lvis")] | None = None
    iscrowd: Literal["crowds", "objects"] | None = None
    label_values: Annotated[tuple[Natural, ...], Field(min_length=2)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"catalog": value} if isinstance(value, str) else value

    @field_validator("format", mode="before")
    @classmethod
    def _is_known_or_a_reader(cls, value: Any) -> Any:
        name = value.get("target") if isinstance(value, dict) else value
        if value in get_args(Format) or isinstance(value, Target) or (isinstance(name, str) and ":" in name):
            return value
        raise ValueError(
            f"expected {', '.join(get_args(Format))}, or a reader of yours as module:name, not {value!r:.60}"
        )

    @property
    def reader(self) -> Target | None:
        """The user's own, if `format` names one."""
        return self.format if isinstance(self.format, Target) else None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.path is None) == (self.catalog is None):
            raise ValueError("a dataset needs either path or catalog")
        if self.catalog and self.reader:
            raise ValueError("a reader reads a path; write path in place of catalog")
        if self.label_values and (self.path or len(set(self.label_values)) < len(self.label_values)):
            raise ValueError("label_values is for a catalog's label maps, and has another value for each class")
        return self


class Fold(Section):
    """Holds out one of `of` equal parts of the training images, for cross-validation. The parts count from 1."""

    number: Count
    of: Annotated[Count, Field(ge=2)]

    @model_validator(mode="after")
    def _is_one_of_the_parts(self) -> Self:
        if self.number > self.of:
            raise ValueError(f"there is no fold {self.number} of {self.of}")
        return self


_Pairs = Annotated[tuple[tuple[str, str], ...], _expects("pairs of names, such as [[eye_l, eye_r]]")]
_Ends = Annotated[Auto | PixelRange, _expects("auto, or [low, high] with low below high")]


class Data(Section):
    train: Annotated[tuple[Dataset, ...], _OneOrMore, roles.DATA] = ()
    val: Annotated[tuple[Dataset, ...], _OneOrMore, roles.SCORED_DATA] = ()
    test: Annotated[tuple[Dataset, ...], _OneOrMore, replace(roles.SCORED_DATA, can_be_swept=False)] = ()
    fold: Annotated[Fold | None, replace(roles.TRAINING, decides_data=True)] = None
    folds_file: Annotated[str | None, roles.DATA_PATH] = None
    corrections: Annotated[tuple[str, ...], _OneOrMore, roles.DATA_PATH] = ()
    near_duplicates: Annotated[Literal["auto", "ignore"], roles.DATA] = "auto"
    classes: Annotated[Annotated[tuple[str, ...], Field(min_length=1)] | None, roles.DATA] = None
    mapper: Annotated[Target | None, roles.TRAINING] = None
    train_mapper: Annotated[Target | None, roles.TRAINING] = None
    test_mapper: Annotated[Target | None, roles.SCORED_DATA] = None
    pixel_range: Annotated[_Ends, roles.DATA] = "auto"
    on_bad_image: Annotated[Literal["fail", "skip"], replace(roles.METHOD, effect=roles.Effect.ROUNDING)] = "fail"
    background_images: Annotated[Literal["auto", "keep", "with_label_file", "drop"] | None, roles.DATA] = None
    mirror: Annotated[_Pairs | None, roles.TRAINING] = None
    limit: Annotated[Count | None, roles.DATA] = None

    @property
    def has_validation(self) -> bool:
        """Whether some images are scored in training: those of `val`, of a holdout or of a fold."""
        return bool(self.val or self.fold) or any(dataset.holdout for dataset in self.train)

    @field_validator("mirror")
    @classmethod
    def _each_name_has_one_partner(cls, pairs: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
        names = [name for pair in pairs for name in pair]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"'{twice[0]}' is there twice, and a name has one mirror image")
        return pairs

    @model_validator(mode="after")
    def _holdout_is_for_training_sets(self) -> Self:
        if any(dataset.holdout for dataset in (*self.val, *self.test)):
            raise ValueError("holdout belongs on a set in data.train; its held-out share joins data.val")
        if self.fold and any(dataset.holdout for dataset in self.train):
            raise ValueError("fold holds images out already; remove holdout")
        return self


_Threshold = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_flag)]
_Balance = Annotated[Balance, _expects("false, true, equal, or a share above 0 for each source")]


class Sampling(Section):
    repeat_threshold: Annotated[_Threshold | None, roles.WEIGHTING] = None
    repeat_by: Annotated[RepeatBy, roles.WEIGHTING] = "images"
    balance: Annotated[_Balance | None, roles.WEIGHTING] = None
    sampler: Annotated[Target | None, roles.MUTABLE] = None


class RandomSize(Section):
    ratio_range: Range = (14, 26)
    base: tuple[Count, Count] = (640, 640)
    interval: Count = 10

    @model_validator(mode="after")
    def _has_width(self) -> Self:
        if self.ratio_range[0] * self.base[1] < self.base[0]:
            raise ValueError("the smallest size would have no width; raise ratio_range or widen base")
        if max(*self.base, 32 * self.ratio_range[1] * max(self.base[1] / self.base[0], 1)) > _MAX_SIDE:
            raise ValueError(f"the largest size is over {_MAX_SIDE:,} pixels; ratio_range counts in units of 32")
        return self


class Tiling(Section):
    size: Annotated[Count, Field(ge=32)] = 640
    overlap: Annotated[float, Field(ge=0, le=0.75)] = 0.2
    whole_image: bool = True


class ValidationLoss(Section):
    every: Count = 100
    max_images: Count = 256
    batch_size: Count = 4
    augmentations: tuple[Target, ...] | None = None


class Milestone(Section):
    at: Count
    every: Count


class Schedule(Section):
    """When to evaluate: at multiples of `every`, until a milestone in `then` changes the interval."""

    unit: Literal["step", "epoch"] = "step"
    every: Count
    then: tuple[Milestone, ...] = ()
    start: Natural = 0

    @model_validator(mode="after")
    def _milestones_rise(self) -> Self:
        if any(first.at >= second.at for first, second in pairwise(self.then)):
            raise ValueError("list the milestones of then in rising order")
        return self

    def due_steps(self, last_step: int, epoch_steps: int = 1) -> list[range]:
        """The steps before the last at which `is_due`, without asking for each."""
        unit = epoch_steps if self.unit == "epoch" else 1
        end = math.ceil(last_step / unit)
        stretches = pairwise([Milestone(at=1, every=self.every), *self.then, Milestone(at=end, every=1)])
        ranges = []
        for stretch, following in stretches:
            first = math.ceil(max(stretch.at, self.start) / stretch.every) * stretch.every
            ranges.append(range(first * unit, min(following.at, end) * unit, stretch.every * unit))
        return ranges

    def is_due(self, step: int, last_step: int, epoch_steps: int = 1) -> bool:
        progress, rest = divmod(step, epoch_steps if self.unit == "epoch" else 1)
        reached = [milestone.every for milestone in self.then if milestone.at <= progress]
        on_interval = progress % (reached[-1] if reached else self.every) == 0
        return step == last_step or (rest == 0 and progress >= self.start and on_interval)


class Best(Section):
    metric: Annotated[str | None, replace(roles.WATCHING, can_be_swept=False)] = None
    mode: Annotated[Literal["max", "min"] | None, replace(roles.WATCHING, can_be_swept=False)] = None
    patience: Annotated[Count | None, roles.WATCHING] = None


_Strength = Annotated[Auto | _Threshold, _expects("auto, or a number from 0 to 1")]


class Evaluation(Section):
    schedule: Annotated[Schedule | None, replace(roles.WATCHING, needs_dry_run=False, compared_by_effect=True)] = None
    best: Annotated[Best, roles.WATCHING] = Best()
    evaluator: Annotated[Target | None, roles.WATCHING] = None
    batch_size: Annotated[Count, roles.WATCHING] = 4
    precision: Annotated[Precision, roles.WATCHING] = "fp32"
    # The model is built with this limit.
    max_detections: Annotated[Count | None, replace(roles.WATCHING, only_watches=False)] = None
    frequency_bounds: Annotated[Range, roles.WATCHING] = (10, 100)
    class_prior: Annotated[_Strength, roles.WATCHING] = 0.0


class Checkpoint(Section):
    every: Count | None = None
    every_minutes: Positive = 10
    keep: Count = 2


class Wandb(Section):
    project: Annotated[str, AfterValidator(_wandb_project)] = "raydet"
    entity: str | None = None
    group: str | None = None
    tags: Annotated[tuple[str, ...], _OneOrMore] = ()
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    images: Natural = 8
    upload_images: bool = True
    log_model: bool = False


class Scaling(Section):
    workers: Annotated[Auto | Natural | Range, _expects("auto, a count, or [min, max]")] = "auto"
    cpus_per_worker: Annotated[Auto | Positive, _expects("auto or a number above 0")] = "auto"
    gpus_per_worker: Annotated[Auto | Literal[0, 1], _expects("auto, 0 or 1")] = "auto"
    accelerator_type: str | None = None
    resources: dict[str, Positive] = {}
    label_selector: dict[str, str] = {}
    max_failures: Natural = 3
    autoscaling: Switch = "auto"
    timeout_minutes: Positive = 30

    @model_validator(mode="after")
    def _each_resource_has_one_key(self) -> Self:
        if {"CPU", "GPU"} & self.resources.keys():
            raise ValueError("set cpus_per_worker and gpus_per_worker, not CPU or GPU in resources")
        return self


_Rungs = Annotated[tuple[Count, ...] | tuple[Share, ...], _expects("a list of steps, or of shares such as 0.25")]


class Sweep(Section):
    space: dict[str, Any] = {}
    search: Literal["grid", "random", "optuna"] | None = None
    scheduler: Literal["asha", "pbt", "none"] | None = None
    rungs: Annotated[_Rungs, AfterValidator(_rising)] | None = None
    reduction_factor: Annotated[float, Field(gt=1)] = 3
    trials: Count | None = None
    budget: Annotated[Positive, Field(ge=1)] | None = None
    time_budget_minutes: Positive | None = None
    concurrency: Annotated[Auto | Count, _expects("auto or a count")] = "auto"
    reuse_workers: bool = True
    confirm: Annotated[Natural, Field(le=100)] = 0

    @field_validator("confirm")
    @classmethod
    def _shows_a_spread(cls, seeds: int) -> int:
        if seeds == 1:
            raise ValueError("one seed cannot tell a gain from noise; use 2 or more")
        return seeds


class Recipe(Section):
    """What raydet chose for a run. It writes this into the run's own job, and `run/recipe.py` keeps to it."""

    preset: str | None = None  # None where the config is not raydet's
    backbone: str | None = None
    weights: str | None = None  # the start that `config` suits, if that is one of timm's or `none`
    backbone_rate: Positive | None = None  # for an Adam, where `training.backbone_rate` is unset
    config: dict[str, Any] = {}  # the preset's values for that backbone, by dotted key, before `model.overrides`
    job: dict[str, Any] | None = None  # the defaults of the job's keys. None until they have been chosen.


class Job(Section):
    version: Annotated[Literal[1], roles.OF_THE_SWEEP] = 1
    name: Annotated[str, AfterValidator(_folder_name), roles.OF_THE_SWEEP] = "run"
    storage: Annotated[str, replace(roles.OF_THE_SWEEP, is_path=True, is_in_weights_file=False)] = "runs"
    seed: Annotated[Natural, Field(lt=2**32), replace(roles.TRAINING, needs_dry_run=False)] = 0
    imports: Annotated[tuple[str, ...], _OneOrMore, roles.CODE] = ()
    python_path: Annotated[tuple[str, ...], _OneOrMore, replace(roles.CODE, is_path=True)] = ()
    model: Model
    training: Training = Training()
    data: Data = Data()
    sampling: Sampling = Sampling()
    random_size: Annotated[RandomSize | None, roles.MUTABLE] = None
    augment: Annotated[tuple[Augmentation, ...], _OneOrMore, roles.MUTABLE] = ()
    tiling: Annotated[Tiling | None, roles.TRAINING] = None
    validation_loss: Annotated[ValidationLoss | None, roles.WATCHING] = None
    evaluation: Evaluation = Evaluation()
    hooks: Annotated[tuple[Target, ...], _OneOrMore, replace(roles.METHOD, is_in_weights_file=False)] = ()
    checkpoint: Annotated[Checkpoint, replace(roles.RECORDING, needs_dry_run=False)] = Checkpoint()
    # A login alone is no consent to send the user's pictures.
    wandb: Annotated[Wandb, roles.RECORDING] = Wandb(upload_images=False)
    loggers: Annotated[tuple[Target, ...], _OneOrMore, roles.RECORDING] = (Target(target="tensorboard"),)
    scaling: Annotated[Scaling, roles.HARDWARE] = Scaling()
    sweep: Annotated[Sweep | None, replace(roles.OF_THE_SWEEP, is_in_weights_file=False)] = None
    # Runs are compared by the values that it gives.
    recipe: Annotated[Recipe | None, replace(roles.OF_THE_SWEEP, is_in_weights_file=False)] = None

    @model_validator(mode="after")
    def _each_worker_gets_an_image(self) -> Self:
        batch, workers = self.training.batch_size, self.scaling.workers
        most = workers[1] if isinstance(workers, tuple) else 1 if workers == "auto" else max(workers, 1)
        least = most * self.training.least_passes
        if batch is not None and batch < least:
            passes = f" of {self.training.accumulate} passes" if self.training.least_passes > 1 else ""
            raise ValueError(
                f"training.batch_size {batch} is too small for {counted(most, 'worker')}{passes}. Use {least} or more"
            )
        return self

    @property
    def folder(self) -> str:
        return paths.join(self.storage, self.name)

    @property
    def user_modules(self) -> list[str]:
        """All the code that the job names: its `imports`, and the module of each target that is not a built-in name."""
        names = [target.target for target in _targets_in(self)]
        return [*self.imports, *(name.partition(":")[0] for name in names if ":" in name or "." in name)]

    def epoch_steps(self, images: int) -> int:
        """The steps in an epoch over so many training images, once the batch size is known."""
        assert self.training.batch_size
        return math.ceil(images / self.training.batch_size)

    def as_dict(self) -> dict[str, Any]:
        """Plain values, as a job file would hold them."""
        tree = self.model_dump(mode="json", exclude_none=True)
        # These have a default for programs that read them, but where they are unset something else may decide.
        for section, values, key in (
            (self, tree, "seed"),
            (self.evaluation, tree["evaluation"], "batch_size"),
            (self.wandb, tree["wandb"], "project"),
        ):
            if key not in section.model_fields_set:
                del values[key]
        return tree

    def without_secrets(self) -> dict[str, Any]:
        """`as_dict`, as it may be stored or sent: without the logins of URIs, or arguments such as `api_key`."""
        return _without_secret_arguments(secrets.redact_all(self.as_dict()))  # type: ignore[no-any-return]


def _targets_in(value: object) -> Iterator[Target]:
    if isinstance(value, Target):
        yield value
    elif isinstance(value, Section | tuple):
        for item in dict(value).values() if isinstance(value, Section) else value:
            yield from _targets_in(item)


def _without_secret_arguments(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_secret_arguments(item) for item in value]
    if not isinstance(value, dict):
        return value
    secret = [key for key in value if "target" in value and secrets.is_secret_argument(key)]
    return {key: _without_secret_arguments(item) for key, item in value.items() if key not in secret}


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one dict with dotted keys."""
    if not isinstance(tree, dict):
        return {prefix: tree}
    dot = "." if prefix else ""
    return {name: leaf for key, item in tree.items() for name, leaf in flatten(item, f"{prefix}{dot}{key}").items()}


def put(tree: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key in nested dicts. In a config, that does not count as a read."""
    *sections, name = key.split(".")
    for section in sections:
        tree = tree.setdefault(section, {})
    tree[name] = value
