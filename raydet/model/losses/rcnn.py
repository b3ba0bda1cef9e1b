"""Two-stage detectors."""

from typing import Any

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling import GeneralizedRCNN, StandardROIHeads
from detectron2.modeling.roi_heads import FastRCNNOutputLayers, MaskRCNNConvUpsampleHead
from detectron2.structures import Boxes, ImageList, Instances

from raydet.data.loader import Sample
from raydet.model.losses.batch import Batch
from raydet.model.losses.boxes import BOX_LOSSES
from raydet.model.losses.detector import BatchedDetector
from raydet.model.losses.roi_heads import roi_losses
from raydet.model.losses.rpn import propose, rpn_losses


class BatchedRCNN(BatchedDetector, GeneralizedRCNN):
    """The RPN is batched. Any ROI heads but the standard box and mask heads run their own code on its proposals."""

    def network(self, images: torch.Tensor) -> Any:
        features, rpn = self.backbone(images), self.proposal_generator
        outputs = rpn.rpn_head([features[name] for name in rpn.in_features])
        logits, deltas = (torch.cat([level.permute(0, 2, 3, 1).flatten(1) for level in own], 1) for own in outputs)
        return features, logits, deltas.view(len(images), -1, 4)

    def batch_losses(self, batch: Batch, outputs: Any, samples: list[Sample]) -> dict[str, torch.Tensor]:
        (features, logits, deltas), rpn = outputs, self.proposal_generator
        anchors = [level.tensor for level in rpn.anchor_generator([features[name] for name in rpn.in_features])]
        losses = rpn_losses(rpn, torch.cat(anchors), logits, deltas, batch)
        proposals = propose(rpn, anchors, logits, deltas, batch)
        if are_standard(self.roi_heads):
            return roi_losses(self.roi_heads, features, proposals, batch, samples) | losses
        sizes = [tuple(sample["image"].shape[-2:]) for sample in samples]
        counts = (proposals.logits > -torch.inf).sum(1).tolist()
        listed = [
            Instances(size, proposal_boxes=Boxes(boxes[:count]), objectness_logits=scores[:count])
            for size, boxes, scores, count in zip(sizes, proposals.boxes, proposals.logits, counts, strict=True)
        ]
        targets = [sample["instances"].to(self.device) for sample in samples]
        return dict(self.roi_heads(ImageList(batch.images, sizes), features, listed, targets)[1]) | losses


def are_standard(heads: Any) -> bool:
    """Whether the batched losses cover these ROI heads."""
    if type(heads) is not StandardROIHeads or heads.keypoint_on or heads.train_on_pred_boxes:
        return False
    predictor, poolers = heads.box_predictor, [heads.box_pooler]
    if heads.mask_on:
        if type(heads.mask_head) is not MaskRCNNConvUpsampleHead or heads.mask_head.vis_period or not heads.mask_pooler:
            return False
        poolers.append(heads.mask_pooler)
    return (
        type(predictor) is FastRCNNOutputLayers
        and predictor.box_reg_loss_type in BOX_LOSSES
        and not (getattr(predictor, "use_fed_loss", False) or getattr(predictor, "use_sigmoid_ce", False))
        and all(isinstance(pooler.level_poolers[0], ROIAlign) for pooler in poolers)
    )
