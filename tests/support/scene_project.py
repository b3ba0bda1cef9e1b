"""Models, trainers and mappers for the drawn scenes, each with one habit of real projects."""

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog, build_detection_train_loader
from detectron2.data import transforms as T
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.engine import DefaultTrainer
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from PIL import Image
from torch import nn

from tests.support.scenes import COLOURS

SEEN = []  # what a model got in training mode: the image's id, its height and width, and whether gradients were on
TABLE = torch.tensor(list(COLOURS.values()), dtype=torch.float32)  # a row for each category id, as if from a file


def setup(cfg):
    cfg.MODEL.SCENE_HEAD = CfgNode({"NUM_CLASSES": 7})  # it counts something other than the data's classes
    cfg.MODEL.EMA = CfgNode({"ENABLED": False, "DECAY": 0.9})


def nearest_rows(sample):
    return -(sample["image"].float()[None] - TABLE[:, :, None, None]).abs().sum(1)


class Painter(nn.Module):
    """It is always right, as it looks each pixel's colour up. Its loss has a gradient of `scale` in four places."""

    def __init__(self, scale=1.0, device="cpu"):
        super().__init__()
        self.knobs, self.scale = nn.Parameter(torch.ones(4, device=device)), scale

    def forward(self, batch):
        if self.training:
            SEEN.extend((item["image_id"], *item["image"].shape[1:], torch.is_grad_enabled()) for item in batch)
            return {"loss_toy": self.knobs.sum() * self.scale}
        return [self.output(nearest_rows(item)) for item in batch]

    def output(self, logits):
        labels = logits.argmax(0)
        rows, columns = torch.where(labels < 2)
        box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])[None]
        found = {
            "pred_boxes": Boxes(box),
            "scores": torch.ones(1),
            "pred_classes": labels[rows, columns].mode()[0][None],
        }
        return {"instances": Instances(labels.shape, **found)}


@META_ARCH_REGISTRY.register()
class MetadataNet(Painter):
    def __init__(self, cfg):
        self.metadata = MetadataCatalog.get(cfg.DATASETS.TRAIN[0])
        super().__init__(self.metadata.get("loss_scale", 1.0))


@META_ARCH_REGISTRY.register()
class SemanticNet(MetadataNet):
    def output(self, logits):
        return {"sem_seg": logits}


@META_ARCH_REGISTRY.register()
class PanopticNet(MetadataNet):
    __module__ = "detectron2.projects.scenes"  # as any project that is installed with detectron2

    def output(self, logits):
        return {"sem_seg": logits, "panoptic_seg": (logits.argmax(0) * 1000, None)}


@META_ARCH_REGISTRY.register()
class HalfNet(nn.Module):
    """Its gradient is too small for fp16, unless it is scaled."""

    def __init__(self, cfg):
        super().__init__()
        self.layer = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.layer.weight)

    def forward(self, batch):
        with torch.autocast("cpu", torch.float16):
            value = self.layer(torch.ones(1, 1))
        return {"loss_toy": value.float().sum() * 2**-26}


class PlainLoader(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        return build_detection_train_loader(cfg, mapper=DatasetMapper(cfg, True))


class EvenImages(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        records = [record for record in DatasetCatalog.get(cfg.DATASETS.TRAIN[0]) if record["image_id"] % 2 == 0]
        return build_detection_train_loader(cfg, dataset=records, mapper=DatasetMapper(cfg, True))


class OwnFactors(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        factors = torch.ones(len(DatasetCatalog.get(cfg.DATASETS.TRAIN[0])))
        factors[0] = 9
        return build_detection_train_loader(cfg, sampler=RepeatFactorTrainingSampler(factors))


class ListMapper:
    """Keeps its augmentations as they were given. For half of the images it uses a second list, and then a crop."""

    def __init__(self, augmentation, sometimes=None, crop=None):
        self.augmentation, self.sometimes, self.crop = augmentation, sometimes, crop

    def __call__(self, record):
        steps = [*self.sometimes, self.crop] if self.sometimes and np.random.rand() < 0.5 else self.augmentation
        pixels = T.AugInput(np.asarray(Image.open(record["file_name"])))
        for step in steps:
            step(pixels)
        return record | {"image": torch.tensor(pixels.image.transpose(2, 0, 1).copy())}


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, record):
        return self.inner(record)


def with_crops(cfg, is_train):
    crops = ([T.RandomCrop("absolute", (30, 30))], T.RandomCrop("absolute", (20, 20))) if is_train else ()
    return Wrapper(ListMapper([T.ResizeShortestEdge(64)], *crops))
