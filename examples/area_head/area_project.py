"""A small project as one would write it for train_net.py: its own config keys, head, mapper, optimizer and hook.

The head also predicts what share of its box each object fills, from the `area` field of the annotations.
Nothing here imports raydet.
"""

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper
from detectron2.engine import HookBase
from detectron2.evaluation import COCOEvaluator
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from torch import nn
from torch.nn import functional


def add_config(cfg):
    cfg.MODEL.FILL_HEAD = CfgNode({"LOSS_WEIGHT": 1.0})


class FillMapper(DatasetMapper):
    def __call__(self, record):
        objects = [item for item in record["annotations"] if not item["iscrowd"]]
        sample = super().__call__(record)
        if self.is_train:
            sample["instances"].gt_fill = torch.tensor(
                [item["area"] / item["bbox"][2] / item["bbox"][3] for item in objects]
            )
        return sample


@ROI_HEADS_REGISTRY.register()
class FillROIHeads(StandardROIHeads):
    def __init__(self, cfg, input_shape):
        super().__init__(cfg, input_shape)
        self.fill = nn.Linear(input_shape[self.box_in_features[0]].channels, 1)
        self.fill_weight = cfg.MODEL.FILL_HEAD.LOSS_WEIGHT

    def forward(self, images, features, proposals, targets=None):
        instances, losses = super().forward(images, features, proposals, targets)
        boxes = [item.gt_boxes for item in targets] if self.training else [item.pred_boxes for item in instances]
        fill = self.fill(self.box_pooler([features[name] for name in self.box_in_features], boxes).mean((2, 3)))[:, 0]
        if self.training:
            truth = torch.cat([item.gt_fill for item in targets])
            losses["loss_fill"] = (
                self.fill_weight * functional.l1_loss(fill, truth, reduction="sum") / max(len(truth), 1)
            )
        else:
            for item, own in zip(instances, fill.split(list(map(len, boxes))), strict=True):
                item.pred_fill = own
        return instances, losses


def build_optimizer(cfg, model, betas=(0.9, 0.999)):
    return torch.optim.Adam(model.parameters(), cfg.SOLVER.BASE_LR, betas=tuple(betas))


def build_evaluator(cfg, dataset_name, output_folder=None):
    return COCOEvaluator(dataset_name, output_dir=output_folder)


class BiasHook(HookBase):
    def __init__(self, period):
        self.period = period

    def after_step(self):
        if (self.trainer.iter + 1) % self.period == 0:
            model = getattr(self.trainer.model, "module", self.trainer.model)
            self.trainer.storage.put_scalar("fill_bias", model.roi_heads.fill.bias.item())
