"""A model's starting weights: timm's, detectron2's, or those of an earlier run."""

import logging
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils.file_io import PathManager
from torch import nn

from raydet.job.targets import blame
from raydet.model.timm_backbone import TimmBackbone, create_features
from raydet.store.weights import weights_file
from raydet.utils import paths
from raydet.utils.errors import InputError, one_line, some

_TIMM = "timm://"
_DOWNLOADS = ("detectron2://", "http://", "https://", "catalog://")
# The layers whose outputs are classes, in detectron2's heads.
_CLASS_LAYERS = ("cls_score", "box_predictor", "mask_head.predictor")


def load_starting_weights(model: nn.Module, source: str, classes: list[str]) -> list[str]:
    """Returns what the user should hear about it."""
    if source == "none":
        return []
    if source.startswith(_TIMM):
        return _load_timm(model, source)
    before = {
        name: value.clone() for name, value in model.state_dict().items() if any(map(name.__contains__, _CLASS_LAYERS))
    }
    loader = _Loader(model)
    with blame(f"model.weights: {source} cannot be loaded"):
        extras = loader.load(_local_file(source))
    report = loader.report
    skipped = [name for name, *_ in report.incorrect_shapes]
    unloaded = {*skipped, *report.missing_keys}
    if unloaded >= {name for name, _ in model.named_parameters()}:
        raise InputError(f"model.weights: no layer of {source} fits this model. Use weights of the same architecture.")

    notes = []
    trained_on = extras.get("raydet", {}).get("classes")
    if trained_on is not None and trained_on != classes:
        model.load_state_dict(before, strict=False)
        skipped = [name for name in skipped if name not in before]
        notes.append(f"{source} was trained on other classes ({some(trained_on)}), so the class layers start anew.")
    elif trained_on is None and any("cls_score" in name and name not in unloaded for name in before):
        notes.append(f"{source} does not name its classes. Its head has as many as yours, and is used for them.")
    if skipped:
        notes.append(f"Layers of another size in {source} start anew: {some(_layers(skipped), 4)}.")
    if absent := [name for name in report.missing_keys if "bottom_up" in name and name.endswith(".weight")]:
        notes.append(f"{source} lacks backbone layers, which start anew: {some(_layers(absent))}.")
    return notes


class _Loader(DetectionCheckpointer):
    """Keeps what did not fit, which its parent only logs."""

    def _load_model(self, checkpoint: Any) -> Any:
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
    return paths.fresh_copy(file)


def _load_timm(model: nn.Module, source: str) -> list[str]:
    bodies = [module.body for module in model.modules() if isinstance(module, TimmBackbone)]
    if not bodies:
        raise InputError(f"model.weights: {source} needs a timm backbone. Set MODEL.BACKBONE.NAME to timm/<name>.")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        with torch.random.fork_rng(devices=[]):
            pretrained = create_features(source.removeprefix(_TIMM), pretrained=True).state_dict()
    except Exception as error:  # the hub's errors share no base class
        raise _download_error(source, error) from None
    with blame(f"model.weights: {source} does not fit the backbone"):
        missing = bodies[0].load_state_dict(pretrained, strict=False).missing_keys
    if missing := [name for name in missing if not name.endswith("num_batches_tracked")]:
        raise InputError(f"model.weights: {source} lacks {some(missing)}. Use the weights of MODEL.BACKBONE.NAME.")
    return []


def _download_error(source: str, error: Exception) -> InputError:
    return InputError(
        f"model.weights: {source} cannot be downloaded ({one_line(error):.200}). "
        "Give the path of a file, or `none` to train from scratch."
    )
