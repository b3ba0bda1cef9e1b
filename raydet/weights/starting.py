"""A model's starting weights: timm's, detectron2's, or those of an earlier run."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils.file_io import PathManager
from torch import nn

from raydet.config import hub_models, zoo
from raydet.config.builder import Builder
from raydet.config.opening import find_config
from raydet.data import labels
from raydet.job.schema import Job
from raydet.job.targets import blame
from raydet.model.architectures import timm_models
from raydet.model.architectures.timm_backbone import TimmBackbone
from raydet.store.weights import rename_in, weights_file
from raydet.utils import downloads, paths
from raydet.utils.errors import InputError, one_line, some
from raydet.weights.class_rows import class_axes
from raydet.weights.renaming import Rename, Renaming
from raydet.weights.safe_pickle import require_only_arrays

_DOWNLOADS = ("detectron2://", "http://", "https://", "catalog://")
_NOT_FILES = (timm_models.WEIGHTS, hub_models.WEIGHTS, *_DOWNLOADS)  # how the weights start that no file system holds


def is_stored(weights: str) -> bool:
    """Whether a value of `model.weights` is a file or a folder, and not a name or a download."""
    return weights not in ("", "none", "zoo") and not weights.startswith(_NOT_FILES)


def fetched(weights: str) -> str:
    """The local copy of a download that may be a run's weights. Anything else is given back as it is."""
    if weights.startswith(("http://", "https://")) and paths.suffix(weights) in (".pth", ".pt"):
        with suppress(InputError):  # loading them says so
            return _local_file(weights)
    return weights


@dataclass
class Loaded:
    """What loading the starting weights found."""

    notes: list[str] = field(default_factory=list)  # what the user should hear
    head_size: int | None = None  # the number of classes that the checkpoint's head has
    renaming: Renaming | None = None  # and their names, where they are known
    is_whole: bool = False  # whether every parameter of the model was in it

    @property
    def head_classes(self) -> list[str] | None:
        """Those of the checkpoint's head, in its order and after `model.rename`."""
        return list(self.renaming.classes) if self.renaming else None


def load_starting_weights(model: nn.Module, job: Job, builder: Builder, classes_by_id: Sequence[str] = ()) -> Loaded:
    """Loads `model.weights`. Each class gets the head's rows of its own name, wherever those can be told.

    `classes_by_id` are those of the annotation file, in the order that a head trained on it by detectron2 has.
    """
    loaded = _load(model, job, builder, classes_by_id)
    if job.model.rename and not loaded.renaming:
        raise _nothing_to_rename(str(job.model.weights))
    return loaded


def _nothing_to_rename(source: str) -> InputError:
    return InputError(
        f"model.rename is for the classes of the starting weights, and model.weights ({source}) names none.\n"
        "Set model.weights to a run, or remove model.rename. To rename a class of the data, give its set a `rename`."
    )


def _load(model: nn.Module, job: Job, builder: Builder, classes_by_id: Sequence[str]) -> Loaded:
    source = str(job.model.weights)
    if source == "zoo":
        source = zoo.checkpoint_url(find_config(job.model.config))
    if source == "none":
        return Loaded()
    if source.startswith(timm_models.WEIGHTS):
        return Loaded(_load_timm(model, source))
    loaded = Loaded()
    loader = _Loader(model, partial(_match_classes, model, builder, source, job.model.rename, classes_by_id, loaded))
    with blame(f"model.weights: {source} cannot be loaded"):
        if source.startswith(hub_models.WEIGHTS):
            loader.load_checkpoint(hub_models.pretrained_checkpoint(source))
        else:
            loader.load(_local_file(source))
    report = loader.report
    skipped = [name for name, *_ in report.incorrect_shapes]
    if {*skipped, *report.missing_keys} >= {name for name, _ in model.named_parameters()}:
        raise _nothing_fits(source, report.unexpected_keys, next(iter(model.state_dict())))
    _require_the_backbone(model, {*skipped, *report.missing_keys}, source)
    loaded.is_whole = {*skipped, *report.missing_keys}.isdisjoint(name for name, _ in model.named_parameters())
    if skipped:
        loaded.notes.append(f"Layers of another size in {source} start untrained: {some(_layers(skipped), 4)}.")
    # A checkpoint that has a head should have everything; one of a backbone, only that.
    wanted = "" if loaded.head_size else "bottom_up"
    if absent := [name for name in report.missing_keys if wanted in name and name.endswith(".weight")]:
        loaded.notes.append(f"{source} lacks layers, which start untrained: {some(_layers(absent))}.")
    return loaded


def _require_the_backbone(model: nn.Module, unloaded: set[str], source: str) -> None:
    """A timm backbone that stayed random would be trained, and partly frozen, as if it were pretrained."""
    for prefix, backbone in model.named_modules():
        if isinstance(backbone, TimmBackbone):
            names = {name for name, _ in backbone.body.named_parameters(f"{prefix}.body")}
            if len(names & unloaded) > len(names) / 2:
                raise InputError(
                    f"model.weights: {source} has another backbone than {backbone.architecture}.\nUse the preset and "
                    "the backbone that it was trained with, or remove model.weights to start from timm's."
                )


def _nothing_fits(source: str, unused: list[str], first_name: str) -> InputError:
    """A teacher and its student are often saved as one model."""
    fix = "Use weights of the same architecture"
    if prefixes := [name.removesuffix(first_name) for name in unused if name.endswith(f".{first_name}")]:
        fix = f"It holds such a model under {some(map(repr, prefixes))}. Save one's weights, without that prefix"
    return InputError(f"model.weights: no layer of {source} fits this model. {fix}.")


def _match_classes(
    model: nn.Module,
    builder: Builder,
    source: str,
    rename: Rename,
    by_id: Sequence[str],
    loaded: Loaded,
    checkpoint: dict[str, Any],
) -> None:
    """Rewrites the checkpoint's class layers to this model's classes."""
    ours, classes = model.state_dict(), builder.data_metadata.classes
    theirs = OrderedDict((name.removeprefix("module."), value) for name, value in checkpoint["model"].items())
    # Without the layers' versions, some would be converted from an old format. A run's weights are this code's own.
    versions = getattr(ours if "raydet" in checkpoint else checkpoint["model"], "_metadata", {})
    theirs._metadata = {name.removeprefix("module."): own for name, own in versions.items()}  # type: ignore[attr-defined]
    checkpoint["model"] = theirs
    about = checkpoint.get("raydet", {})
    names = about.get("classes") or zoo.classes_of_set(zoo.trained_on(source) or "")
    renaming = Renaming.of(names, rename, rename_in(about), source) if names else None
    if renaming and list(renaming.after) == classes:
        loaded.head_size = len(classes)
        loaded.renaming = renaming
        loaded.notes += renaming.notes
        return
    if not classes or all(name.startswith("backbone.") for name in ours.keys() & theirs.keys()):
        return
    axes = {name: axis for name, axis in class_axes(builder, model).items() if name in theirs}
    counts = {name: axis.class_count(theirs[name].shape, ours[name].shape) for name, axis in axes.items()}
    if not (count := next(filter(None, counts.values()), None)):
        if names and not axes:
            loaded.notes.append(f"{source} was trained on other classes ({some(names)}), and is loaded as it is.")
        return
    loaded.head_size = count
    if not renaming or len(renaming.before) != count:
        names, basis = _presumed_classes(count, builder, by_id)
        if not names:
            return  # its layers are reported as being of another size
        loaded.notes.append(f"{source} does not name its classes. Its rows are taken as {basis}: {some(names)}.")
        if rename and names != _classes_of_the_config(builder):  # they would be the data's own names
            raise _nothing_to_rename(source)
        renaming = Renaming.of(names, rename, {}, source)
    loaded.renaming = renaming
    loaded.notes += renaming.notes
    sources = renaming.labels_of(classes)
    new = [name for name, position in zip(classes, sources, strict=True) if position is None]
    for name, axis in axes.items():
        fits = counts[name] == count and len(new) < len(classes)
        theirs[name] = axis.carry(torch.as_tensor(theirs[name]), ours[name], sources, count) if fits else ours[name]
    if len(new) == len(classes):
        others = some(renaming.before)
        loaded.notes.append(f"{source} was trained on other classes ({others}), so the class layers start untrained.")
    elif new:
        kept = f"{len(classes) - len(new)} of {len(classes)} classes keep their rows in {source}, matched by name"
        loaded.notes.append(f"{kept}. These start untrained: {some(new, 8)}.")


def _presumed_classes(count: int, builder: Builder, by_id: Sequence[str]) -> tuple[Sequence[str] | None, str]:
    """The names of a nameless head's classes, and the grounds for them."""
    classes = builder.data_metadata.classes
    used = [name for name, label in zip(by_id, labels.positions_in(classes, by_id), strict=True) if label is not None]
    config_set = next(iter(builder.config.defaults.train_sets), "")
    candidates = [
        (by_id, "the annotation file's classes in the order of their ids, as detectron2 does"),
        (used, "your classes in the order of their ids in the annotation file, as detectron2 does"),
        (
            classes if any(builder.data_metadata.images_per_class) or builder.data_metadata.val_names else (),
            "your classes in order",
        ),
        (_classes_of_the_config(builder), f"the classes of the config's {config_set}"),
    ]
    return next(((names, basis) for names, basis in candidates if len(names) == count), (None, ""))


def _classes_of_the_config(builder: Builder) -> Sequence[str]:
    return zoo.classes_of_set(next(iter(builder.config.defaults.train_sets), "")) or ()


class _Loader(DetectionCheckpointer):
    """Lets `adapt` change the checkpoint first, and keeps what did not fit, which its parent only logs."""

    def __init__(self, model: nn.Module, adapt: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(model)
        self._adapt = adapt

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._load_model(checkpoint)

    def _load_file(self, filename: str) -> Any:
        if filename.endswith(".pkl"):
            require_only_arrays(filename)
        return super()._load_file(filename)

    def _load_model(self, checkpoint: Any) -> Any:
        self._adapt(checkpoint)
        self.report = super()._load_model(checkpoint)
        return self.report


def _layers(names: list[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] for name in names))


def _local_file(source: str) -> str:
    if source.startswith(_DOWNLOADS):
        address, mark, options = source.partition("?matching_heuristics")
        try:
            return f"{PathManager.get_local_path(address)}{mark}{options}"
        except (OSError, RuntimeError) as error:
            raise _download_error(source, error) from None
    file = weights_file(source) if paths.is_folder(source) else source
    if not paths.is_file(file.partition("?matching_heuristics")[0]):
        raise InputError(f"model.weights: {source} does not exist. Correct the path, or use `none`.")
    return downloads.fresh_copy(file)


def _load_timm(model: nn.Module, source: str) -> list[str]:
    backbones = [module for module in model.modules() if isinstance(module, TimmBackbone)]
    if not backbones:
        raise InputError(f"model.weights: {source} needs a timm backbone. Set MODEL.BACKBONE.NAME to timm/<name>.")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        with torch.random.fork_rng(devices=[]):
            name = source.removeprefix(timm_models.WEIGHTS)
            pretrained = timm_models.create_features(name, backbones[0].blocks, pretrained=True).state_dict()
    except Exception as error:  # the hub's errors share no base class
        raise _download_error(source, error) from None
    ours = backbones[0].body.state_dict()
    fitting = {name for name, tensor in pretrained.items() if name in ours and tensor.shape == ours[name].shape}
    if any(name not in fitting and not name.endswith("num_batches_tracked") for name in ours):
        raise InputError(
            f"model.weights: {source} does not fit the backbone {backbones[0].architecture}. "
            f"Set model.weights to {timm_models.WEIGHTS}{backbones[0].architecture}, or remove it from a preset's job."
        )
    backbones[0].body.load_state_dict(pretrained, strict=False)
    return []


def _download_error(source: str, error: Exception) -> InputError:
    return InputError(
        f"model.weights: {source} cannot be downloaded ({one_line(error):.200}). "
        "Give the path of a file, or `none` to train from scratch."
    )
