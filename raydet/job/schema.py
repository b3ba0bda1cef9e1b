"""The job file as typed, frozen models.

`None` means "not set": the value then comes from the detectron2 config. Each key is annotated with its `Role`. The
docstring under a key is what `raydet keys` and the manual's reference show.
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
    """The probability that it is applied to an image."""
    until: Annotated[float, Field(ge=0, le=1)] = 1
    """The share of the run's steps after which it is turned off."""


class Model(Section):
    config: Annotated[str, roles.DATA]
    """A preset such as `raydet/aligned_r18`, a model zoo name, the path of a `.yaml` or LazyConfig `.py` file, or
    `transformers/` followed by a Hugging Face name or a folder."""
    setup: Annotated[Target | tuple[Target, ...] | None, roles.TRAINING] = None
    """A target, or a list of them, such as your `add_config` function. Each is called with the yacs config before the
    file is merged, or with a LazyConfig after it is loaded."""
    trainer: Annotated[Target | None, roles.TRAINING] = None
    """Your trainer class, as a target. Any class with `build_model` works. Its builders, step, hooks and loader are
    used."""
    waive: Annotated[tuple[Waiver, ...], _OneOrMore, roles.METHOD] = ()  # a resume compares the code that is left
    """The parts of your trainer class that must not run, such as `[run_step]`."""
    weights: Annotated[str | None, roles.DATA_PATH] = None
    """The pretrained weights to start from: a file, a URL, a run folder, `timm://<model>`, `none`, or `zoo` for the
    model zoo's checkpoint of this config. By default the config's."""
    rename: Annotated[dict[str, str | None], replace(roles.TRAINING, decides_data=True)] = {}
    """Maps a class of the starting weights to its new name, such as `{fish: bony_fish}`. `null` drops the class."""
    overrides: Annotated[dict[str, Any], roles.METHOD] = {}  # a resume compares the config that they give
    """Any detectron2 config keys, dotted or nested, such as the image size `INPUT.MIN_SIZE_TRAIN`, the weight decay
    `SOLVER.WEIGHT_DECAY` or `DATALOADER.NUM_WORKERS`. The job's own keys take precedence."""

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
    """The number of optimizer updates (iterations). Warm-up and decay scale with it, unless `model.overrides` sets
    them. By default the config's `SOLVER.MAX_ITER`."""
    epochs: Annotated[Annotated[Positive, Field(le=MAX_STEPS)] | None, roles.LENGTH] = None
    """The length in epochs, in place of `steps`. An epoch is `ceil(training images / batch size)` steps, whatever the
    sampling."""
    batch_size: Annotated[Annotated[Count, Field(le=100_000)] | None, roles.TRAINING] = None
    """The global batch size, over all workers and accumulated micro-batches. By default the config's."""
    lr: Annotated[Positive | None, roles.DRAWING] = None
    """The base learning rate. It is not scaled with the batch size. By default the config's."""
    backbone_rate: Annotated[_BackboneRate | None, roles.TRAINING] = None
    """A pretrained timm backbone's learning rate is this times `lr` times the RMS of its weights. `same` gives it `lr`.
    The default depends on the backbone's family."""
    precision: Annotated[Precision, roles.METHOD] = "auto"
    """Mixed precision (AMP): `fp32`, `bf16` or `fp16`. `auto` is bf16 where the hardware has it, fp16 on Volta and
    Turing GPUs, and otherwise fp32. For a model with your own layers, `auto` follows the config's AMP."""
    accumulate: Annotated[Count | Auto, _expects("auto, or a whole number from 1"), roles.HARDWARE] = "auto"
    """Gradient accumulation: the number of micro-batches per worker in each step. `auto` uses the fewest that fit into
    GPU memory."""
    ema: Annotated[Share | None, roles.TRAINING] = None
    """The decay of an exponential moving average (EMA) of the weights, which is then scored and exported. At step n the
    decay is at most `n / (n + 9)`."""
    optimizer: Annotated[Target | None, roles.TRAINING] = None
    """`sgd`, `adam`, `adamw`, `muon`, or a target. The first three take torch's arguments. By default `muon` for the
    presets, and otherwise the config's."""
    scheduler: Annotated[Target | None, roles.TRAINING] = None
    """The learning rate schedule: `trapezoid` for a yacs config, or a target that returns a torch or fvcore scheduler.
    By default `trapezoid` for the presets, and otherwise the config's."""
    step: Annotated[Target | None, roles.TRAINING] = None
    """A custom training step: a target that returns a `raydet.Step`."""
    clip_norm: Annotated[Annotated[float, Field(ge=0)] | None, roles.MUTABLE] = None
    """Gradient clipping by the global norm. 0 turns it off. By default 5 for the presets, and otherwise the
    config's."""
    class_loss: Annotated[Literal["plain", "balanced"], roles.TRAINING] = "plain"
    """`balanced` adds a class-balanced loss, which helps rare classes."""
    channels_last: Annotated[Switch, roles.METHOD] = "auto"
    """The channels_last memory format. `auto` uses it unless the model has your own layers, or runs in fp32 on a
    GPU."""
    batched_losses: Annotated[Switch, roles.METHOD] = "auto"
    """Computes detectron2's losses for the whole batch at once. `auto` does so unless the model has your own layers or
    patches. `true` is an error for a model that is not covered."""
    compile: Annotated[bool | str, _expects("true, false, or a backend of torch.compile"), roles.METHOD] = False
    """`true` compiles the backbone and the dense head with `torch.compile`. A name selects the backend."""
    log_every: Annotated[Count, roles.WATCHING] = 10
    """The number of steps between rows of `metrics.jsonl`."""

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
    """An annotation file or folder."""
    catalog: str | None = None
    """A name in detectron2's `DatasetCatalog`, in place of `path`. A bare name in the list means the same."""
    images: Annotated[str | None, roles.DATA_PATH] = None
    """The image folder. By default images are looked for beside the annotations."""
    format: Format | Target | None = None
    """`coco`, `lvis`, `omni3d`, `voc`, `yolo`, `dota`, `cvat`, `label_studio`, `labelme`, `createml`, or a target that
    is your own reader. By default it is detected."""
    split: str | None = None
    """For VOC, a list in `ImageSets/Main`. For YOLO, a key of `data.yaml`. For DOTA, a folder. Your own reader gets it
    as an argument."""
    name: str | None = None
    """The name that a validation set's metrics are logged under. By default it comes from the path."""
    source: str | None = None
    """Datasets with the same source are balanced as one. By default each is its own source."""
    sources: dict[str, str] = {}
    """Maps each image's `dataset_id` to a source."""
    rename: dict[str, str] = {}
    """Maps this dataset's class names to others."""
    holdout: Share | None = None
    """The share of a training set to split off for validation. Near-duplicates and groups stay together."""
    group_by: Annotated[str, AfterValidator(_grouping)] | None = None
    """Which images must stay on one side of a split: a regular expression on the file name, `folder`, `field:NAME` or
    `none`. By default videos and tiled scenes are detected."""
    unlabelled: Annotated[Unlabelled, _expects("a list of classes, others or lvis")] | None = None
    """The classes that may appear in these images without a box: a list, `others` or `lvis`. `[]` says that every class
    is labelled. By default, the classes that the file does not declare."""
    iscrowd: Literal["crowds", "objects"] | None = None
    """Whether a COCO file's RLE masks with `iscrowd` are `crowds` or `objects`. By default it is detected."""
    label_values: Annotated[tuple[Natural, ...], Field(min_length=2)] | None = None
    """The pixel value of each class in a catalog's label maps. By default 0, 1, 2 and so on."""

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
    """The fold to validate on, from 1. An audit sets it."""
    of: Annotated[Count, Field(ge=2)]
    """The number of folds."""

    @model_validator(mode="after")
    def _is_one_of_the_parts(self) -> Self:
        if self.number > self.of:
            raise ValueError(f"there is no fold {self.number} of {self.of}")
        return self


_Pairs = Annotated[tuple[tuple[str, str], ...], _expects("pairs of names, such as [[eye_l, eye_r]]")]
_Ends = Annotated[Auto | PixelRange, _expects("auto, or [low, high] with low below high")]


class Data(Section):
    train: Annotated[tuple[Dataset, ...], _OneOrMore, roles.DATA] = ()
    """The training sets, concatenated in this order. By default the config's."""
    val: Annotated[tuple[Dataset, ...], _OneOrMore, roles.SCORED_DATA] = ()
    """The validation sets, with the same keys as in `data.train`. Each is scored on its own. By default none, or the
    config's if `data.train` is the config's too."""
    test: Annotated[tuple[Dataset, ...], _OneOrMore, replace(roles.SCORED_DATA, can_be_swept=False)] = ()
    """The test sets, with the same keys as in `data.train`. Only commands with `--test` score them."""
    fold: Annotated[Fold | None, replace(roles.TRAINING, decides_data=True)] = None
    folds_file: Annotated[str | None, roles.DATA_PATH] = None
    """The file in which an audit stores its folds, so that they are assigned only once."""
    corrections: Annotated[tuple[str, ...], _OneOrMore, roles.DATA_PATH] = ()
    """Files of decisions on an audit, the oldest first. They are applied to every set as its labels are read."""
    near_duplicates: Annotated[Literal["auto", "ignore"], roles.DATA] = "auto"
    """`ignore` turns off the search for near-duplicate images."""
    classes: Annotated[Annotated[tuple[str, ...], Field(min_length=1)] | None, roles.DATA] = None
    """The classes and their order. Boxes of other classes are dropped, with a warning. By default the order is that of
    the first training set."""
    mapper: Annotated[Target | None, roles.TRAINING] = None
    """A target that returns a dataset mapper, for training and evaluation. By default the config's."""
    train_mapper: Annotated[Target | None, roles.TRAINING] = None
    """A mapper for training only."""
    test_mapper: Annotated[Target | None, roles.SCORED_DATA] = None
    """A mapper for evaluation and prediction only."""
    pixel_range: Annotated[_Ends, roles.DATA] = "auto"
    """For images of more than 8 bits, the `[low, high]` values that become 0 and 255. `auto` finds them in the training
    images."""
    on_bad_image: Annotated[Literal["fail", "skip"], replace(roles.METHOD, effect=roles.Effect.ROUNDING)] = "fail"
    """`skip` replaces a training image that cannot be read with another, and lists it."""
    background_images: Annotated[Literal["auto", "keep", "with_label_file", "drop"] | None, roles.DATA] = None
    """Which images without objects are trained on: `auto`, `keep`, `with_label_file` or `drop`. By default `auto` for
    the presets and Hugging Face models, and otherwise the config's filter."""
    mirror: Annotated[_Pairs | None, roles.TRAINING] = None
    """The pairs of keypoints or classes that a flip swaps. `[]` says that there are none. By default they are found
    from the names."""
    limit: Annotated[Count | None, roles.DATA] = None
    """Uses only the first N images of each training and validation set. A test set stays whole."""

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
    """Repeat factor sampling: oversamples the images of classes that are in less than this share of the images. 0 turns
    it off. By default the config's."""
    repeat_by: Annotated[RepeatBy, roles.WEIGHTING] = "images"
    """`instances` also counts a class's boxes, and not only its images."""
    balance: Annotated[_Balance | None, roles.WEIGHTING] = None
    """How sources are balanced: `false`, `true`, `equal`, or a share for each source. By default the config's."""
    sampler: Annotated[Target | None, roles.MUTABLE] = None
    """A custom sampler: a target that returns a `raydet.Sampler`."""


class RandomSize(Section):
    ratio_range: Range = (14, 26)
    """The range of the input's height in units of 32 pixels, with both ends included."""
    base: tuple[Count, Count] = (640, 640)
    """The height and width until the first draw, and the aspect ratio afterwards."""
    interval: Count = 10
    """The number of steps between draws."""

    @model_validator(mode="after")
    def _has_width(self) -> Self:
        if self.ratio_range[0] * self.base[1] < self.base[0]:
            raise ValueError("the smallest size would have no width; raise ratio_range or widen base")
        if max(*self.base, 32 * self.ratio_range[1] * max(self.base[1] / self.base[0], 1)) > _MAX_SIDE:
            raise ValueError(f"the largest size is over {_MAX_SIDE:,} pixels; ratio_range counts in units of 32")
        return self


class Tiling(Section):
    size: Annotated[Count, Field(ge=32)] = 640
    """The side of a tile, in the image's own pixels."""
    overlap: Annotated[float, Field(ge=0, le=0.75)] = 0.2
    """The smallest share of a tile that overlaps its neighbour."""
    whole_image: bool = True
    """Also runs on the whole image, for objects that are larger than a tile."""


class ValidationLoss(Section):
    every: Count = 100
    """The number of steps between measurements. The last step is measured too."""
    max_images: Count = 256
    """The most images to use, spread evenly over the validation sets."""
    batch_size: Count = 4
    """The number of images in each forward pass."""
    augmentations: tuple[Target, ...] | None = None
    """The validation loss's augmentations, as targets or as names of `detectron2.data.transforms`. By default the test
    resize."""


class Milestone(Section):
    at: Count
    """The step or epoch at which this milestone begins."""
    every: Count
    """The interval from this milestone on."""


class Schedule(Section):
    """When to evaluate: at multiples of `every`, until a milestone in `then` changes the interval."""

    unit: Literal["step", "epoch"] = "step"
    """`step` or `epoch`."""
    every: Count
    """The interval between evaluations, until the first milestone."""
    then: tuple[Milestone, ...] = ()
    """Milestones that change the interval, in rising order."""
    start: Natural = 0
    """Nothing is evaluated before this step or epoch."""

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
    """The key of `metrics.jsonl` that chooses the best weights. With several sets, a bare key is their mean. By default
    the AP of the model's task."""
    mode: Annotated[Literal["max", "min"] | None, replace(roles.WATCHING, can_be_swept=False)] = None
    """`max` or `min`. By default losses are minimised and scores maximised. Any other metric needs it."""
    patience: Annotated[Count | None, roles.WATCHING] = None
    """Early stopping: ends the run after this many evaluations in a row without improvement."""


_Strength = Annotated[Auto | _Threshold, _expects("auto, or a number from 0 to 1")]


class Evaluation(Section):
    schedule: Annotated[Schedule | None, replace(roles.WATCHING, needs_dry_run=False, compared_by_effect=True)] = None
    """When to evaluate. By default as the config says, or else only at the end."""
    best: Annotated[Best, roles.WATCHING] = Best()
    evaluator: Annotated[Target | None, roles.WATCHING] = None
    """A target that returns a `DatasetEvaluator`. Its scores are added to raydet's, and replace any of the same
    name."""
    batch_size: Annotated[Count, roles.WATCHING] = 4
    """The number of images per forward pass in evaluation. Only images of the same size share a batch. A model with
    your own layers gets 1 unless you set this."""
    precision: Annotated[Precision, roles.WATCHING] = "fp32"
    """As `training.precision`. 16 bits are faster, but only fp32 gives the same scores as stock detectron2."""
    # The model is built with this limit.
    max_detections: Annotated[Count | None, replace(roles.WATCHING, only_watches=False)] = None
    """The most detections per image, for the model and the scorer. By default COCO's or LVIS's limit, or twice the
    objects of the most crowded image if that is more."""
    frequency_bounds: Annotated[Range, roles.WATCHING] = (10, 100)
    """The most training images of a rare class and of a common class, for `APr`, `APc` and `APf`."""
    class_prior: Annotated[_Strength, roles.WATCHING] = 0.0
    """Logit adjustment: how strongly to raise the scores of rare classes, from 0 to 1. `auto` fits it on validation
    data."""


class Checkpoint(Section):
    every: Count | None = None
    """The number of steps between checkpoints. By default the config's."""
    every_minutes: Positive = 10
    """A checkpoint is also written this many minutes after the last one."""
    keep: Count = 2
    """How many of the newest checkpoints are kept."""


class Wandb(Section):
    project: Annotated[str, AfterValidator(_wandb_project)] = "raydet"
    """The wandb project. Where the job does not set it, `WANDB_PROJECT` is used first."""
    entity: str | None = None
    """The wandb team or user."""
    group: str | None = None
    """The wandb group. In a sweep, the default is the sweep's name."""
    tags: Annotated[tuple[str, ...], _OneOrMore] = ()
    """Tags for the wandb run."""
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`online`, `offline` or `disabled`. `auto` obeys `WANDB_MODE`, and is otherwise online if there is a login."""
    images: Natural = 8
    """How many images of each validation set are shown at each evaluation."""
    upload_images: bool = True
    """Whether images may be sent to a wandb server. It is false for a job that has no `wandb` section."""
    log_model: bool = False
    """Logs the best weights as an artifact at the end."""


class Scaling(Section):
    workers: Annotated[Auto | Natural | Range, _expects("auto, a count, or [min, max]")] = "auto"
    """The number of data-parallel (DDP) workers, `[min, max]` for elastic training, or 0 to run in this process without
    Ray. `auto` is one per GPU, or without GPUs one per node, up to the batch size. In a sweep, `auto` is 1."""
    cpus_per_worker: Annotated[Auto | Positive, _expects("auto or a number above 0")] = "auto"
    """Each worker's CPUs and threads. `auto` shares the CPUs among the workers. In a sweep on CPUs, it is 1."""
    gpus_per_worker: Annotated[Auto | Literal[0, 1], _expects("auto, 0 or 1")] = "auto"
    """0 or 1. `auto` is 1 if the cluster has a GPU node, or can start one."""
    accelerator_type: str | None = None
    """The kind of GPU that each worker needs, by Ray's name for it, such as `A10G`."""
    resources: dict[str, Positive] = {}
    """Other Ray resources that each worker needs, by name."""
    label_selector: dict[str, str] = {}
    """The labels that a worker's node must have. It needs Ray 2.53."""
    max_failures: Natural = 3
    """Fault tolerance: the most restarts in a row without a new checkpoint between them."""
    autoscaling: Switch = "auto"
    """Whether to wait for workers that the cluster has no room for yet. `auto` asks Ray's autoscaler."""
    timeout_minutes: Positive = 30
    """How long a rank may go without progress, and how long a run waits for missing nodes. A run waits without limit
    for resources that other jobs hold."""

    @model_validator(mode="after")
    def _each_resource_has_one_key(self) -> Self:
        if {"CPU", "GPU"} & self.resources.keys():
            raise ValueError("set cpus_per_worker and gpus_per_worker, not CPU or GPU in resources")
        return self


_Rungs = Annotated[tuple[Count, ...] | tuple[Share, ...], _expects("a list of steps, or of shares such as 0.25")]


class Sweep(Section):
    space: dict[str, Any] = {}
    """The hyperparameter search space: dotted keys, each with a list of choices, or with `{uniform: [low, high]}`,
    `loguniform` or `randint` (which excludes `high`). By default it is built from the data."""
    search: Literal["grid", "random", "optuna"] | None = None
    """`grid`, `random` or `optuna`. By default `grid`, or `random` if the space has a range."""
    scheduler: Literal["asha", "pbt", "none"] | None = None
    """`asha`, `pbt` or `none`. By default `asha`, or `none` if half of `budget` pays for the whole grid."""
    rungs: Annotated[_Rungs, AfterValidator(_rising)] | None = None
    """Where trials are compared, as shares of their length or as steps of the longest trial. By default `[0.25, 0.5]`,
    and every eighth for PBT."""
    reduction_factor: Annotated[float, Field(gt=1)] = 3
    """With N here, ASHA lets about 1/N of the trials continue at each rung."""
    trials: Count | None = None
    """The number of trials. By default the whole grid. For other searches it is 16, 8 for PBT, or unlimited with a
    budget."""
    budget: Annotated[Positive, Field(ge=1)] | None = None
    """The cost of the whole sweep, in full trainings. It pays for the search and for confirming the result with new
    seeds."""
    time_budget_minutes: Positive | None = None
    """The sweep's budget in minutes, which is split between the search and the confirmation."""
    concurrency: Annotated[Auto | Count, _expects("auto or a count")] = "auto"
    """The most trials at once in `raydet sweep`. `auto` is as many as fit. On an autoscaling cluster it is as many as
    the cluster could hold, up to 8."""
    reuse_workers: bool = True
    """Reuses a trial's workers for the next trial. Turn it off if your modules keep state."""
    confirm: Annotated[Natural, Field(le=100)] = 0
    """Confirms the two best trials and your own job with this fixed number of new seeds, at least 2."""

    @field_validator("confirm")
    @classmethod
    def _shows_a_spread(cls, seeds: int) -> int:
        if seeds == 1:
            raise ValueError("one seed cannot tell a gain from noise; use 2 or more")
        return seeds


class Recipe(Section):
    """What raydet chose for a run. It writes this into the run's own job, and `run/recipe.py` keeps to it."""

    preset: str | None = None
    """The preset that the recipe is for. It is unset where the config is not raydet's."""
    backbone: str | None = None
    """The backbone that the recipe is for."""
    weights: str | None = None
    """The starting weights that the recipe is for, if they are timm's or `none`."""
    backbone_rate: Positive | None = None
    """The rate of the backbone's family, for a job that leaves `training.backbone_rate` unset."""
    config: dict[str, Any] = {}
    """The values of the preset and the backbone by dotted key, before `model.overrides`."""
    job: dict[str, Any] | None = None
    """The values of the keys that the job leaves unset, such as `training.optimizer`."""


class Job(Section):
    """A job as a frozen pydantic model. `Job(**keys)` takes the keys of the job file, with a dict for each section."""

    version: Annotated[Literal[1], roles.OF_THE_SWEEP] = 1
    """The format version of the job file."""
    name: Annotated[str, AfterValidator(_folder_name), roles.OF_THE_SWEEP] = "run"
    """The run folder is `<storage>/<name>`, and a sweep's is `<storage>/<name>-sweep`. A job file that leaves it out is
    named after the file."""
    storage: Annotated[str, replace(roles.OF_THE_SWEEP, is_path=True, is_in_weights_file=False)] = "runs"
    """Where runs are stored: a path, or the URI of a pyarrow file system, such as `s3://bucket/runs`. The default is in
    the working directory."""
    seed: Annotated[Natural, Field(lt=2**32), replace(roles.TRAINING, needs_dry_run=False)] = 0
    """The random seed of the initial weights, batches, input sizes and augmentations. Where the job does not set it,
    the config's `SEED` is used first."""
    imports: Annotated[tuple[str, ...], _OneOrMore, roles.CODE] = ()
    """Modules that the driver and every worker import, to register datasets and heads."""
    python_path: Annotated[tuple[str, ...], _OneOrMore, replace(roles.CODE, is_path=True)] = ()
    """Folders in which your modules are looked for. By default the job file's folder and the working directory."""
    model: Model
    training: Training = Training()
    data: Data = Data()
    sampling: Sampling = Sampling()
    random_size: Annotated[RandomSize | None, roles.MUTABLE] = None
    """Multi-scale training with one input size for all workers. It is off until one of its keys is set."""
    augment: Annotated[tuple[Augmentation, ...], _OneOrMore, roles.MUTABLE] = ()
    """A list of data augmentations. Each is a name, or a `target` with its arguments."""
    tiling: Annotated[Tiling | None, roles.TRAINING] = None
    """Trains and predicts on tiles of large images. It is off until one of its keys is set."""
    validation_loss: Annotated[ValidationLoss | None, roles.WATCHING] = None
    """Measures the model's losses on validation images. It is off until one of its keys is set."""
    evaluation: Evaluation = Evaluation()
    hooks: Annotated[tuple[Target, ...], _OneOrMore, replace(roles.METHOD, is_in_weights_file=False)] = ()
    """Targets that return detectron2 hooks."""
    checkpoint: Annotated[Checkpoint, replace(roles.RECORDING, needs_dry_run=False)] = Checkpoint()
    # A login alone is no consent to send the user's pictures.
    wandb: Annotated[Wandb, roles.RECORDING] = Wandb(upload_images=False)
    loggers: Annotated[tuple[Target, ...], _OneOrMore, roles.RECORDING] = (Target(target="tensorboard"),)
    """Experiment trackers beside wandb: `tensorboard`, `mlflow`, or a target that returns a `raydet.Logger`."""
    scaling: Annotated[Scaling, roles.HARDWARE] = Scaling()
    sweep: Annotated[Sweep | None, replace(roles.OF_THE_SWEEP, is_in_weights_file=False)] = None
    """Hyperparameter tuning with `raydet sweep`. `raydet train` ignores this section."""
    # Runs are compared by the values that it gives.
    recipe: Annotated[Recipe | None, replace(roles.OF_THE_SWEEP, is_in_weights_file=False)] = None
    """The defaults that raydet chose for a run. It writes them into the run's `job.yaml` and a sweep's `best.yaml`, so
    that later releases train the same model. `recipe=` drops them."""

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
