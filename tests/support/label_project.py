"""Models, mappers and trainers for the drawn scenes, which read other labels than their parts' names suggest."""

import torch
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog, build_detection_test_loader
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import COCOEvaluator
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import BitMasks

from tests.support.scene_project import Painter

TARGETS = []  # the `instances` of each image that a model was trained on
ASKED = []  # what a trainer's method got: its name, a set's name, cfg.DATASETS.TEST, and that set's size and classes


@META_ARCH_REGISTRY.register()
class Outliner(Painter):
    """Predicts the right box and mask, whatever it is trained on."""

    def __init__(self, cfg=None, **parts):
        super().__init__()
        self.parts = parts

    def forward(self, batch):
        if self.training and torch.is_grad_enabled():
            TARGETS.extend(item["instances"] for item in batch)
        return super().forward(batch)

    def output(self, logits):
        output = super().output(logits)
        output["instances"].pred_masks = (logits.argmax(0) < 2)[None]
        return output


@META_ARCH_REGISTRY.register()
class OnlyOutliner(Outliner):
    def output(self, logits):
        output = super().output(logits)
        output["instances"].remove("pred_boxes")
        return output


@META_ARCH_REGISTRY.register()
class OutlinerWithAMap(Outliner):
    def output(self, logits):
        return super().output(logits) | {"sem_seg": logits}


@META_ARCH_REGISTRY.register()
class MaskLearner(Outliner):
    def forward(self, batch):
        assert not self.training or all(len(item["instances"].gt_masks) for item in batch)
        return super().forward(batch)


@META_ARCH_REGISTRY.register()
class OutlinerOnAGpu(Outliner):
    def forward(self, batch):
        raise RuntimeError("Not implemented on the CPU")


class Masked(DatasetMapper):
    """A project's own mapper, which does what detectron2's does."""


def reading_boxes(cfg, is_train):
    return Masked(cfg, is_train, use_instance_mask=False)


def giving_only_masks(cfg, is_train):
    def mapper(record):
        sample = Masked(cfg, is_train, use_instance_mask=True, augmentations=[])(record)
        if is_train:
            objects = sample["instances"]
            objects.gt_masks = BitMasks.from_polygon_masks(objects.gt_masks, 64, 64).tensor
            objects.remove("gt_boxes")
        return sample

    return mapper


def _note(method, cfg, name):
    ASKED.append(
        (method, name, cfg.DATASETS.TEST, len(DatasetCatalog.get(name)), MetadataCatalog.get(name).thing_classes)
    )


class ByName(DefaultTrainer):
    @classmethod
    def build_test_loader(cls, cfg, dataset_name):
        _note("loader", cfg, dataset_name)
        return build_detection_test_loader(cfg, dataset_name)

    @classmethod
    def build_evaluator(cls, cfg, dataset_name, output_folder):
        _note("evaluator", cfg, dataset_name)
        return COCOEvaluator(dataset_name, ("bbox",), output_dir=output_folder, use_fast_impl=False)
