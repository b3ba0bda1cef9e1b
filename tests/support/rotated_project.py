"""A mapper and an evaluator as projects write them for detectron2's rotated models."""

import torch
from detectron2.data import detection_utils as utils
from detectron2.data import transforms
from detectron2.evaluation import RotatedCOCOEvaluator
from detectron2.structures import BoxMode


def evaluator(cfg, dataset_name):
    return [RotatedCOCOEvaluator(dataset_name, output_dir="inference")]


class RotatedMapper:
    def __init__(self, cfg, is_train=True):
        self.augmentations = utils.build_augmentation(cfg, is_train)

    def __call__(self, record):
        image, moves = transforms.apply_augmentations(self.augmentations, utils.read_image(record["file_name"], "RGB"))
        annotations = record.pop("annotations")
        assert all(item["bbox_mode"] == BoxMode.XYWHA_ABS for item in annotations)
        for item in annotations:
            item["bbox"] = moves.apply_rotated_box(torch.tensor([item["bbox"]]).numpy())[0].tolist()
        objects = utils.annotations_to_instances_rotated(annotations, image.shape[:2])
        return record | {"image": torch.from_numpy(image.transpose(2, 0, 1).copy()), "instances": objects}
