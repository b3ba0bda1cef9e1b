"""The first step in decoding a one-stage detector's maps, in a form that an export can trace."""

import torch
from torch import Tensor


def best_candidates(scores: Tensor, most: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The anchors, scores and classes of the `most` highest of a level's `scores`, which run anchor by anchor."""
    count = torch.as_tensor(0).add(scores.shape[0]).clamp(max=most)  # a Python number would be frozen in the trace
    best = scores.topk(count).indices  # type: ignore[arg-type]
    best = best.sort().values  # NMS takes the first of equal scores, and each runtime's top-k has its own order
    anchors = best.div(classes, rounding_mode="trunc")
    return anchors, scores[best], best - anchors * classes
