"""A small project with its own config keys, models and trainer class, written as detectron2's projects are."""

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper, build_detection_test_loader, build_detection_train_loader
from detectron2.data import transforms as T
from detectron2.data.samplers import RandomSubsetTrainingSampler
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet, build_model
from detectron2.structures import Boxes, Instances
from fvcore.common.param_scheduler import LinearParamScheduler
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def add_model_config(cfg):
    cfg.MODEL.MINE = CfgNode({"NUM_CLASSES": 80, "OUTPUTS": 0, "ZERO_BOXES": False, "LOSS_WEIGHT": 1.0})


def add_ema_config(cfg):
    cfg.MODEL_EMA = CfgNode({"ENABLED": False})
    cfg.INPUT.CUSTOM_AUG = ""


@META_ARCH_REGISTRY.register()
class MasksOnly(nn.Module):
    """Classifies an image's mean colour, and predicts the left half of the image as a mask."""

    def __init__(self, cfg):
        super().__init__()
        self.backbone = nn.Linear(3, 4)
        self.head = nn.Linear(4, cfg.MODEL.MINE.OUTPUTS or cfg.MODEL.MINE.NUM_CLASSES)
        self.zero_boxes, self.loss_weight = cfg.MODEL.MINE.ZERO_BOXES, cfg.MODEL.MINE.LOSS_WEIGHT

    def forward(self, samples):
        logits = self.head(self.backbone(torch.stack([item["image"].float().mean((1, 2)) for item in samples]) / 255))
        if self.training:
            labels = torch.stack([item["instances"].gt_classes.max() for item in samples])
            return {"loss_mine": self.loss_weight * functional.cross_entropy(logits, labels)}
        (sample,), (scores,) = samples, logits.softmax(1)  # as many projects do, it counts on one image at a time
        masks = torch.zeros(len(scores), sample["height"], sample["width"])
        masks[..., : sample["width"] // 2] = 1
        found = Instances(masks.shape[1:], pred_masks=masks, scores=scores, pred_classes=torch.arange(len(scores)))
        if self.zero_boxes:
            found.pred_boxes = Boxes(torch.zeros(len(scores), 4))
        return [{"instances": found}]


@META_ARCH_REGISTRY.register()
class Checkpointed(RetinaNet):
    """Its classifier runs under a reentrant gradient checkpoint."""

    def __init__(self, cfg):
        super().__init__(cfg)
        plain = self.head.cls_score.forward
        self.head.cls_score.forward = lambda features: checkpoint(plain, features, use_reentrant=True)


@META_ARCH_REGISTRY.register()
class NeedsAGroup(RetinaNet):
    """Like a model with CUDA operators, it cannot run on the driver."""

    def forward(self, samples):
        torch.distributed.all_reduce(torch.ones(1)) if self.training else None
        return super().forward(samples)


class Widths(DatasetEvaluator):
    def reset(self):
        self._widths = []

    def process(self, inputs, outputs):
        self._widths += [item["image"].shape[-1] for item in inputs]

    def evaluate(self):
        return {"mine": {"width": max(self._widths)}}


def widths(cfg, dataset_name):
    return Widths()


def resizing_to(cfg, side, is_train):
    return DatasetMapper(cfg, is_train, augmentations=[T.Resize((side, side))])


class Trainer(DefaultTrainer):
    @classmethod
    def build_model(cls, cfg):
        model = build_model(cfg)
        model.register_buffer("built_by_the_project", torch.ones(1))
        return model

    @classmethod
    def build_optimizer(cls, cfg, model):
        return torch.optim.RMSprop(model.parameters(), cfg.SOLVER.BASE_LR)

    @classmethod
    def build_lr_scheduler(cls, cfg, optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

    @classmethod
    def build_train_loader(cls, cfg):
        sampler = RandomSubsetTrainingSampler(16, 0.5)
        return build_detection_train_loader(cfg, mapper=resizing_to(cfg, 64, True), sampler=sampler)

    @classmethod
    def build_test_loader(cls, cfg, dataset_name):
        return build_detection_test_loader(cfg, dataset_name, mapper=resizing_to(cfg, 32, False))

    @classmethod
    def build_evaluator(cls, cfg, dataset_name, output_folder=None):
        return [COCOEvaluator(dataset_name, output_dir=output_folder), Widths()]

    def build_hooks(self):
        return super().build_hooks() if self.cfg.MODEL_EMA.ENABLED else []


def one_cycle(cfg, optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=cfg.SOLVER.MAX_ITER)


def falling(cfg, optimizer):
    return LinearParamScheduler(1, 0)
