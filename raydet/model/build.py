"""Builds a recipe's model, the same way on the driver, on the workers and for prediction."""

import torch
from detectron2.modeling.proposal_generator import RPN
from torch import nn

from raydet.job.targets import blame
from raydet.model import state, tuning, unlabelled
from raydet.model.recipe import Recipe
from raydet.store.weights import deserialise
from raydet.utils import seeds
from raydet.utils.seeds import Stream


def build_model(recipe: Recipe, device: torch.device, may_download: bool = False) -> nn.Module:
    """The model as its config describes it, with random weights that depend on the job's seed alone."""
    (seed,) = seeds.derive(recipe.job.seed, Stream.WEIGHTS)
    with seeds.seeded(seed, device), blame(f"the model of {recipe.job.model.config} cannot be built"):
        model = recipe.build_model(device, may_download)
    if most := recipe.max_detections:
        allow_detections(model, most)
    if recipe.data_metadata.has_unlabelled:
        unlabelled.mask_losses(model)
    return model


def allow_detections(model: nn.Module, most: int) -> None:
    """Sets the model's limit. For more than detectron2's 100, the candidates that it chooses from grow too."""
    for module in model.modules():
        settings = vars(module)
        for name in {"max_detections_per_image", "test_topk_per_image"} & settings.keys():
            settings[name] = most
        if "test_topk_candidates" in settings and most > 100:
            settings["test_topk_candidates"] = max(settings["test_topk_candidates"], 4 * most)
        for name in (
            {"pre_nms_topk", "post_nms_topk"} & settings.keys() if isinstance(module, RPN) and most > 100 else ()
        ):
            settings[name][False] = max(settings[name][False], 2 * most)


def ready_model(recipe: Recipe, weights: bytes | None, device: torch.device, precision: str | None = None) -> nn.Module:
    """The model with serialised `weights` in it, tuned for its device and for `precision`, by default training's."""
    model = build_model(recipe, device)
    if weights:
        state.load_weights(model, deserialise(weights))
    tuning.tune(model, device, precision or recipe.precision(model, device), recipe.job.training.channels_last)
    return model
