"""Builds a builder's model, the same way on the driver, on the workers and for prediction."""

import torch
from detectron2.modeling.proposal_generator import RPN
from torch import nn

from raydet.config.builder import Builder
from raydet.job.targets import blame
from raydet.model import class_prior, state
from raydet.model.losses import balanced, only_boxes, unlabelled
from raydet.model.speed import tuning
from raydet.store.weights import deserialise
from raydet.tasks.base import COCO_LIMIT
from raydet.utils import seeds
from raydet.utils.seeds import Stream


def build_model(builder: Builder, device: torch.device, may_download: bool = False) -> nn.Module:
    """The model as its config describes it, with random weights that depend on the job's seed alone."""
    (seed,) = seeds.derive(builder.job.seed, Stream.WEIGHTS)
    with seeds.seeded(seed, device), blame(f"the model of {builder.job.model.config} cannot be built"):
        model = builder.build_model(device, may_download)
    if most := builder.max_detections:
        allow_detections(model, most, len(builder.data_metadata.classes))
    if builder.data_metadata.has_unlabelled:
        unlabelled.mask_losses(model)
    if not builder.needs.required_shapes:
        only_boxes.skip_in_mask_loss(model)
    if builder.job.training.class_loss == "balanced":
        balanced.add_to(model, builder.data_metadata.boxes_per_class)
    return model


def allow_detections(model: nn.Module, most: int, classes: int) -> None:
    """Sets the model's limit. For more than detectron2's 100, the candidates that it chooses from grow too."""
    for module in model.modules():
        settings = vars(module)
        for name in {"max_detections_per_image", "test_topk_per_image"} & settings.keys():
            # A model such as Mask2Former picks among its queries' classes, and fails if asked for more than there are.
            settings[name] = min(most, settings.get("num_queries", most) * max(classes, 1))
        if most <= COCO_LIMIT:
            continue
        if "test_topk_candidates" in settings:
            settings["test_topk_candidates"] = max(settings["test_topk_candidates"], 4 * most)
        if isinstance(module, RPN):
            for by_training in (module.pre_nms_topk, module.post_nms_topk):
                by_training[False] = max(by_training[False], 2 * most)


def ready_model(
    builder: Builder, weights: bytes | None, device: torch.device, precision: str | None = None
) -> nn.Module:
    """The model with serialised `weights` in it, tuned for its device and for `precision`, by default training's."""
    model = build_model(builder, device)
    if weights:
        state.load_weights(model, deserialise(weights))
    tuning.tune(model, device, precision or builder.precision(model, device), builder.job.training.channels_last)
    return model


def correct_for_class_prior(model: nn.Module, builder: Builder) -> None:
    """For a model that will only predict. A strength that is still `auto` was never fitted, and does nothing."""
    strength = builder.job.evaluation.class_prior
    class_prior.correct(model, builder.data_metadata.images_per_class, 0 if strength == "auto" else strength)
