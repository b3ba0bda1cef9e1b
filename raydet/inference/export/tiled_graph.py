"""A tiled run as one exported model, which cuts the image up, detects in each tile and merges what it finds.

A trace cannot hold a loop whose length depends on the image. So the three parts are traced apart, and then joined.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import batched_nms

from raydet.job.schema import Tiling
from raydet.model.tiling.tile_merge import DUPLICATE_IOU, EDGE, SAME_OBJECT_IOU

_LEADER_ROUNDS = 4


class Views(nn.Module):
    """`tiling.windows`, and then the whole image, as rows of left, top, right and bottom."""

    def __init__(self, tiling: Tiling) -> None:
        super().__init__()
        self._tiling = tiling

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        height, width = (torch.as_tensor(0).add(side) for side in image.shape[:2])
        rows, columns = self._spans(height), self._spans(width)
        across = columns[None].expand(rows.shape[0], -1, -1)
        down = rows[:, None].expand(-1, columns.shape[0], -1)
        tiles = torch.stack([across[..., 0], down[..., 0], across[..., 1], down[..., 1]], 2).reshape(-1, 4)
        if not self._tiling.whole_image:
            return tiles
        views = torch.cat([tiles, torch.stack([width * 0, height * 0, width, height])[None]])
        count = torch.as_tensor(0).add(tiles.shape[0])
        return views[torch.arange(count + (count > 1).long())]  # type: ignore[call-overload]

    def _spans(self, side: torch.Tensor) -> torch.Tensor:
        size = side.clamp(max=self._tiling.size)
        spare = (side - size).double()
        gaps = (spare / (size.double() * (1 - self._tiling.overlap))).ceil()
        starts = (torch.arange(gaps.long() + 1).double() * (spare / gaps.clamp(min=1))).round().long()  # type: ignore[call-overload]
        return torch.stack([starts, starts + size], 1)


class Merge(nn.Module):
    """`tile_merge.merge` on whole tensors. It differs in that an object's pieces must all touch the best of them.

    It takes the views, the view of each detection, and the detections in their own views' pixels.
    """

    def __init__(self, names: list[str], most: int) -> None:
        super().__init__()
        self._names, self._most = names, most
        self._candidates = min(max(8 * most, 1000), max(2 * most, 4000))  # all pairs of them are compared

    def forward(self, views: torch.Tensor, view_of: torch.Tensor, *outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # One spare detection, of score 0, because a runtime cannot reduce over none.
        found = {name: _with_a_spare(values) for name, values in zip(self._names, outputs, strict=True)}
        found["view"] = _with_a_spare(view_of)
        frames, image = views.float(), torch.cat([torch.zeros(2), views[:, 2:].amax(0).float()])
        found["boxes"] = found["boxes"] + frames[found["view"], :2].repeat(1, 2)
        is_tile = (frames != image).any(1)
        scores = found["scores"] * (is_tile[found["view"]] | ~_fits_a_tile(found["boxes"], frames, is_tile)).float()
        best = scores.topk(torch.as_tensor(0).add(scores.shape[0]).clamp(max=self._candidates))[1]  # type: ignore[arg-type]
        found = {name: values[best] for name, values in (found | {"scores": scores}).items()}

        boxes, scores, frame = found["boxes"], found["scores"], frames[found["view"]]
        is_near_an_edge = (boxes - frame).abs() < EDGE * (frame[:, 2:] - frame[:, :2]).repeat(1, 2)
        is_cut = (is_near_an_edge & (frame != image)).any(1)
        is_member = _groups(boxes, scores, found["labels"], found["view"], frames)
        parts = _chosen(is_member, scores, is_cut, is_tile[found["view"]])
        weights = parts.float() / parts.float().sum(1, keepdim=True).clamp(min=1)
        are_pieces = (parts & is_cut).any(1, keepdim=True)
        merged = {"boxes": torch.where(are_pieces, _hull(parts, boxes), weights @ boxes), "scores": weights @ scores}
        merged["labels"] = found["labels"]
        if "masks" in found:
            merged["masks"] = _joined_masks(found["masks"], boxes, parts, merged["boxes"])
        if "keypoints" in found:
            points = found["keypoints"] + functional.pad(frame[:, :2], (0, 1))[:, None]
            merged["keypoints"] = points[(parts.float() * scores).argmax(1)]
        objects = (merged["scores"] > 0).nonzero()[:, 0]
        merged = {name: values.index_select(0, objects) for name, values in merged.items()}
        kept = batched_nms(merged["boxes"], merged["scores"], merged["labels"], DUPLICATE_IOU)[: self._most]
        return tuple(merged[name].index_select(0, kept) for name in self._names)


def _with_a_spare(values: torch.Tensor) -> torch.Tensor:
    return torch.cat([values, torch.zeros([1, *map(int, values.shape[1:])], dtype=values.dtype)])


def _fits_a_tile(boxes: torch.Tensor, frames: torch.Tensor, is_tile: torch.Tensor) -> torch.Tensor:
    is_inside = (boxes[:, None, :2] >= frames[:, :2]) & (boxes[:, None, 2:] <= frames[:, 2:])
    return (is_inside.all(2) & is_tile).any(1)


def _agreement(boxes: torch.Tensor, frame: torch.Tensor) -> torch.Tensor:
    """For each pair, their IoU within the region that both of their views show."""
    shown, shared = torch.ones(1), torch.ones(1)
    for low, high in ((0, 2), (1, 3)):
        starts, ends = boxes[:, low, None], boxes[:, high, None]
        shown = shown * (torch.minimum(ends, frame[:, high]) - torch.maximum(starts, frame[:, low])).clamp(min=0)
        shared = shared * (torch.minimum(ends, ends.T) - torch.maximum(starts, starts.T)).clamp(min=0)
    return shared / (shown + shown.T - shared).clamp(min=1e-6)


def _groups(
    boxes: torch.Tensor, scores: torch.Tensor, labels: torch.Tensor, view: torch.Tensor, frames: torch.Tensor
) -> torch.Tensor:
    """By leader and detection: whether they are one object. The detections come best first."""
    order = torch.arange(scores.shape[0])
    agreement = _agreement(boxes, frames[view])
    may_follow = (agreement > SAME_OBJECT_IOU) & (labels[:, None] == labels) & (view[:, None] != view)
    may_follow = may_follow & (order[:, None] < order) & (scores > 0)
    fit = may_follow.float() * scores * agreement * agreement
    # A leader takes at most one detection from each view: the one that fits best.
    by_column = view[None].expand(scores.shape[0], -1)
    best_of_view = torch.zeros(scores.shape[0], frames.shape[0]).scatter_reduce(1, by_column, fit, "amax")
    takes = may_follow & (fit >= best_of_view.gather(1, by_column))
    is_leader = scores > 0
    for _ in range(_LEADER_ROUNDS):  # as in NMS, one that is taken itself takes no other
        is_leader = (scores > 0) & ~(takes & is_leader[:, None]).any(0)
    is_wanted = (takes | (order[:, None] == order)) & is_leader[:, None]
    first_leader = (is_wanted.float() * (scores.shape[0] - order)[:, None].float()).argmax(0)
    return is_wanted & (order[:, None] == first_leader)


def _chosen(is_member: torch.Tensor, scores: torch.Tensor, is_cut: torch.Tensor, in_tile: torch.Tensor) -> torch.Tensor:
    """The members that give each object its box and score: either all whole, or all pieces."""
    sure = is_member & (scores >= scores[:, None] / 2)
    whole, pieces = sure & ~is_cut, sure & is_cut
    has_tile = (whole & in_tile).any(1, keepdim=True)
    takes_pieces = ~has_tile & ((pieces.float().sum(1, keepdim=True) > 1) | ~whole.any(1, keepdim=True))
    return (whole & in_tile) | (pieces & takes_pieces) | (whole & ~has_tile & ~takes_pieces)


def _hull(parts: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    far = (~parts).float() * 1e9
    starts, ends = (
        [(boxes[:, side] + far).amin(1) for side in (0, 1)],
        [(boxes[:, side] - far).amax(1) for side in (2, 3)],
    )
    return torch.stack(starts + ends, 1)


def _joined_masks(masks: torch.Tensor, boxes: torch.Tensor, parts: torch.Tensor, merged: torch.Tensor) -> torch.Tensor:
    """Each part's mask is moved into its object's box, and the object takes the highest value."""
    side, leader = int(masks.shape[1]), parts.float().argmax(0)
    target, steps = merged[leader], (torch.arange(side) + 0.5) / side
    grids = []
    for low, high in ((0, 2), (1, 3)):
        pixels = target[:, low, None] + steps * (target[:, high] - target[:, low])[:, None]
        grids.append(2 * (pixels - boxes[:, low, None]) / (boxes[:, high] - boxes[:, low]).clamp(min=1e-3)[:, None] - 1)
    grid = torch.stack([grids[0][:, None].expand(-1, side, -1), grids[1][:, :, None].expand(-1, -1, side)], 3)
    moved = functional.grid_sample(masks[:, None], grid.clamp(-2, 2), align_corners=False).flatten(1)
    moved = moved * parts.any(0).float()[:, None]
    joined = torch.zeros_like(moved).scatter_reduce(0, leader[:, None].expand(-1, side * side), moved, "amax")
    return joined.reshape(-1, side, side)


def merge_example(outputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Inputs to trace `Merge` on: two views with three detections each, shaped as `outputs` are."""
    views = torch.tensor([[0, 0, 64, 64], [32, 0, 96, 64]])
    filled = [torch.ones(6, *values.shape[1:], dtype=values.dtype) for values in outputs]
    filled[0] = torch.tensor([[40.0, 8, 60, 30]]) + torch.arange(6)[:, None]
    return views, torch.tensor([0, 0, 0, 1, 1, 1]), *filled


def join_torchscript(views: Any, tile: Any, merge: Any, count: int) -> Any:
    """The three traces as one scripted module. `count` is the number of outputs."""
    numbers = range(count)
    module = torch.jit.script(_Parts(views, tile, merge))
    # Its text is made here, because TorchScript needs the length of a tuple written out.
    module.define(
        "def forward(self, image):\n"
        "    views = self.views(image)\n"
        "    view_of: List[Tensor] = []\n"
        + "".join(f"    found{number}: List[Tensor] = []\n" for number in numbers)
        + "    for view in range(views.shape[0]):\n"
        "        left, top, right, bottom = views[view, 0], views[view, 1], views[view, 2], views[view, 3]\n"
        "        outputs = self.tile(image[int(top) : int(bottom), int(left) : int(right)])\n"
        "        view_of.append(torch.full([outputs[0].shape[0]], view, dtype=torch.long))\n"
        + "".join(f"        found{number}.append(outputs[{number}])\n" for number in numbers)
        + f"    return self.merge(views, torch.cat(view_of), {', '.join(f'torch.cat(found{n})' for n in numbers)})\n"
    )
    return module


class _Parts(nn.Module):
    def __init__(self, views: Any, tile: Any, merge: Any) -> None:
        super().__init__()
        self.views, self.tile, self.merge = views, tile, merge


def join_onnx(views: bytes, tile: bytes, merge: bytes, outputs: list[torch.Tensor]) -> bytes:
    """The three models as one, with `tile` in a Loop. `outputs` shows the type and the shape of each of its outputs."""
    import numpy as np
    import onnx
    from onnx import compose, helper, numpy_helper

    whole = onnx.load_from_string(tile)
    before, inner, after = (
        compose.add_prefix_graph(onnx.load_from_string(model).graph, f"{prefix}/")
        for prefix, model in (("views", views), ("tile", tile), ("merge", merge))
    )
    node, integer = helper.make_node, onnx.TensorProto.INT64
    empty = [np.zeros(0, np.int64), *(values.numpy()[:0] for values in outputs)]
    constants = {f"empty{number}": values for number, values in enumerate(empty)}
    constants |= {"0": np.array([0]), "2": np.array([2]), "4": np.array([4]), "x, y": np.array([1, 0])}

    def lists(stage: str) -> list[Any]:
        """The view of each detection, and then each output, as far as the loop has got."""
        return [
            helper.make_tensor_value_info(f"{stage}{number}", helper.np_dtype_to_tensor_dtype(values.dtype), None)
            for number, values in enumerate(empty)
        ]

    views_name, new = before.output[0].name, ["view of each", *(output.name for output in inner.output)]
    body = helper.make_graph(
        [
            node("Gather", [views_name, "view"], ["window"]),
            node("Slice", ["window", "0", "2"], ["start"]),
            node("Slice", ["window", "2", "4"], ["end"]),
            node("Slice", ["image", "start", "end", "x, y"], [inner.input[0].name]),
            *inner.node,
            node("Shape", [inner.output[1].name], ["detections"]),
            node("Expand", ["view", "detections"], ["view of each"]),
            *(node("Concat", [f"before{n}", name], [f"after{n}"], axis=0) for n, name in enumerate(new)),
            node("Identity", ["goes on"], ["still goes on"]),
        ],
        "tile",
        [helper.make_tensor_value_info("view", integer, []), _flag(onnx, "goes on"), *lists("before")],
        [_flag(onnx, "still goes on"), *lists("after")],
        inner.initializer,
    )
    starts, gathered = [f"empty{number}" for number in range(len(empty))], [value.name for value in after.input[1:]]
    nodes = [
        node("Identity", ["image"], [before.input[0].name]),
        *before.node,
        node("Shape", [views_name], ["view count"], end=1),
        node("Squeeze", ["view count"], ["views"]),
        node("Loop", ["views", "", *starts], gathered, body=body),
        node("Identity", [views_name], [after.input[0].name]),
        *after.node,
        *(
            node("Identity", [ours.name], [named.name])
            for ours, named in zip(after.output, whole.graph.output, strict=True)
        ),
    ]
    initializers = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    initializers += [*before.initializer, *after.initializer]
    whole.graph.CopyFrom(helper.make_graph(nodes, "tiled", whole.graph.input, whole.graph.output, initializers))
    return bytes(whole.SerializeToString())


def _flag(onnx: Any, name: str) -> Any:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.BOOL, [])
