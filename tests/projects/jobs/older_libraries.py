"""Names that CutLER, FsDet and Unbiased Teacher import, and that Pillow, Python and detectron2 have dropped."""

import collections
import collections.abc
import sys
from unittest.mock import MagicMock

import torch
from detectron2.modeling.roi_heads import fast_rcnn
from detectron2.structures import Boxes
from fvcore.nn import smooth_l1_loss
from PIL import Image


class FastRCNNOutputs:
    """As much of it as Unbiased Teacher's focal loss builds on."""

    def __init__(self, transform, logits, deltas, proposals, beta, loss_type):
        self.pred_class_logits = logits
        self.gt_classes = torch.cat([own.gt_classes for own in proposals])
        self._no_instances = not len(self.gt_classes)
        self._transform, self._deltas, self._proposals, self._beta = transform, deltas, proposals, beta

    def box_reg_loss(self):
        starts = Boxes.cat([own.proposal_boxes for own in self._proposals]).tensor
        ends = Boxes.cat([own.get_fields().get("gt_boxes", own.proposal_boxes) for own in self._proposals]).tensor
        (rows,) = torch.where(self.gt_classes < self.pred_class_logits.shape[1] - 1)
        predicted = self._deltas.unflatten(1, (-1, 4))[rows, self.gt_classes[rows]]
        wanted = self._transform.get_deltas(starts[rows], ends[rows])
        return smooth_l1_loss(predicted, wanted, self._beta, "sum") / max(len(self.gt_classes), 1)


sys.modules.setdefault("colored", MagicMock())  # CutLER colours some text with it
Image.LINEAR = Image.BILINEAR
collections.Mapping = collections.abc.Mapping
fast_rcnn.FastRCNNOutputs = FastRCNNOutputs
