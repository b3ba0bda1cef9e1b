"""What to try against each thing that costs AP, and against a slow loader.

Advice is a pure function of the cause and the run's settings. It names no setting that the job has already, none that
the job would refuse or ignore, and none that was measured to gain nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass

from raydet.job.schema import flatten
from raydet.reporting.run_settings import RunSettings
from raydet.tasks import object_tasks
from raydet.utils.errors import some

_LARGE_IMAGE = 1.5  # times the input size. Tiles of a smaller image would hardly enlarge its objects.


@dataclass(frozen=True)
class Advice:
    """`finding` says what the cause is. Each of the `remedies` is a sentence, with keys and commands in backticks."""

    title: str
    finding: str
    remedies: list[str]


def advise(cause: str, settings: RunSettings | None, source: str | None = None) -> Advice:
    """For the cause of a `Cost`. Without the run's `settings` there are no remedies."""
    title, finding, candidates = _CAUSES[cause]
    remedies = [remedy(settings) for remedy in candidates] if settings else []
    return Advice(title.format(source=source), finding, [remedy for remedy in remedies if remedy])


def for_a_slow_loader(settings: RunSettings) -> str:
    """A sentence for the terminal."""
    if settings.job.scaling.workers == 0:
        return "With scaling.workers: 0, images are loaded between the steps. Set it to 1 or more."
    key = "dataloader.train.num_workers" if settings.is_lazy else "DATALOADER.NUM_WORKERS"
    if key in flatten(settings.job.model.overrides):  # then the worker's CPUs do not limit it
        return f"Raise {key} in model.overrides."
    return f"Raise scaling.cpus_per_worker, or set {key} in model.overrides."


def before_training(settings: RunSettings, repeat_threshold: float) -> list[str]:
    """For `raydet check`: what the job could still do for its rare classes. `repeat_threshold` suits its data."""
    remedies = [_balanced_loss(settings), _paste_rare(settings), _repeats(settings, repeat_threshold)]
    return [remedy for remedy in remedies if remedy]


# Each remedy gives None where it does not suit the run.


def _balanced_loss(settings: RunSettings) -> str | None:
    if settings.rare_classes and settings.can_balance and settings.job.training.class_loss != "balanced":
        return "Set `training.class_loss: balanced`, which weighs rare classes more."
    return None


def _paste_rare(settings: RunSettings) -> str | None:
    has_it = any(entry.target == "paste_rare" for entry in settings.job.augment)
    if settings.rare_classes and settings.has_our_loading and not has_it:
        return "Add `paste_rare` to `augment`, which shows rare classes' objects more often."
    return None


def _repeats(settings: RunSettings, threshold: float) -> str | None:
    sampling = settings.job.sampling
    is_decided = sampling.repeat_threshold or sampling.sampler or settings.has_own_loader
    if settings.rare_classes and threshold and not is_decided:
        return f"Set `sampling.repeat_threshold: {threshold:g}`, which repeats the images of the rarer classes."
    return None


def _larger_input(settings: RunSettings) -> str | None:
    if not settings.size_keys:
        return None
    random_size = ", and `random_size.ratio_range`" if settings.job.random_size else ""
    return f"Raise the input size: {_listed(settings.size_keys)} in `model.overrides`{random_size}."


def _tiles(settings: RunSettings) -> str | None:
    if settings.job.tiling:
        return "Lower `tiling.size`, so that each tile is enlarged more."
    side = settings.input_size.get("shorter_side")
    if not settings.can_tile or not side:
        return None
    if not settings.image_side:
        return "If the images are much larger than the input, add `tiling: {}`."
    if settings.image_side < _LARGE_IMAGE * side:
        return None
    # The default size of a tile may be more than these images have.
    size = max(min(side, 640), settings.image_side // 4, 32)
    return f"Add `tiling: {{size: {size}}}`, as the images shrink from {settings.image_side} to {side} pixels."


def _longer_training(settings: RunSettings) -> str:
    if settings.job.evaluation.best.patience:
        return "Train longer: raise `training.steps` and `evaluation.best.patience`."
    return "Train longer: raise `training.steps`."


def _stricter_nms(settings: RunSettings) -> str | None:
    if not settings.nms_keys:
        return _longer_training(settings)  # a model without NMS has to learn to give one box
    return f"Lower {_listed(settings.nms_keys)} in `model.overrides`."


def _background_images(settings: RunSettings) -> str | None:
    if settings.has_own_loader:
        return None
    if settings.drops_background_images:
        return "Add training images without objects, and set `data.background_images: auto`."
    return "Add training images that show such places, and no object."


def _audit(settings: RunSettings) -> str | None:
    return "Check the labels with `raydet audit RUN`." if object_tasks(settings.tasks) else None


def _more_labels(settings: RunSettings) -> str | None:
    if not object_tasks(settings.tasks):
        return None
    # A backtick in a name would start a piece of code on the page.
    which = some(name.replace("`", "'") for name in settings.rare_classes) or "them"
    return f"Label more images of {which}. `raydet label RUN FOLDER` pre-labels new ones."


def _more_of_the_source(settings: RunSettings) -> str:
    return "Add training images from that source."


def _listed(keys: list[str]) -> str:
    *first, last = (f"`{key}`" for key in keys)
    return f"{', '.join(first)} and {last}" if first else last


# By the cause of a `Cost`: its title, what it is, and the remedies in the order in which to try them.
_CAUSES: dict[str, tuple[str, str, list[Callable[[RunSettings], str | None]]]] = {
    "wrong_class": (
        "Wrong class",
        "Objects are found, and named wrongly. The confusion matrix shows which classes are mixed up.",
        [_balanced_loss, _audit, _longer_training],
    ),
    "loose_box": (
        "Loose boxes",
        "Objects are found, and their boxes fit the labels badly.",
        [_larger_input, _longer_training, _audit],
    ),
    "duplicate": ("Duplicates", "Objects get more than one box.", [_stricter_nms]),
    "false_alarm": (
        "False alarms",
        "Boxes lie where there is no label. Some may be objects that nobody labelled.",
        [_audit, _background_images],
    ),
    "miss": ("Missed objects", "No box is near these objects.", [_longer_training, _larger_input]),
    "small_objects": (
        "Small objects",
        "Objects under 32 by 32 pixels score below the others.",
        [_larger_input, _tiles],
    ),
    "rare_classes": (
        "Classes with few images",
        "They score below the frequent classes.",
        [_balanced_loss, _paste_rare, _more_labels],
    ),
    "source": ("The source {source}", "It scores below the others.", [_audit, _more_of_the_source]),
}
