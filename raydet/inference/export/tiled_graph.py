"""A tiled run as one exported model, which cuts the image up, detects in each tile and merges what it finds.

A trace cannot hold a loop whose length depends on the image. So the three parts are traced apart, and then joined.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from raydet.job.schema import Tiling
from raydet.model.tiling.tile_merge import (
    Merged,
    boxes_in_image,
    keypoints_in_image,
    merge_boxes,
    reduce_rows,
    rotated_in_image,
)
from raydet.model.tiling.tiles import views_of


class Views(nn.Module):
    """`views_of` an image, as a module that can be traced."""

    def __init__(self, tiling: Tiling) -> None:
        super().__init__()
        self._tiling = tiling

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        height, width = (torch.as_tensor(0).add(side) for side in image.shape[:2])
        return views_of(self._tiling, height, width)


class Merge(nn.Module):
    """`merge_boxes` for the outputs that `names` lists, which keeps the `most` best objects.

    It takes the views, the view of each detection, and the detections in their own views' pixels.
    """

    def __init__(self, names: list[str], most: int) -> None:
        super().__init__()
        self._names = names
        self._most = most

    def forward(self, views: torch.Tensor, view_of: torch.Tensor, *outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # One spare detection, of score 0, because a runtime cannot reduce over none.
        found = {name: _with_a_spare(values) for name, values in zip(self._names, outputs, strict=True)}
        view_of = _with_a_spare(view_of)
        boxes = boxes_in_image(found["boxes"], views[view_of])
        rotated_boxes = rotated_in_image(found["obb"], views[view_of]) if "obb" in found else None
        merged = merge_boxes(views, view_of, boxes, found["scores"], found["labels"], self._most, 0, rotated_boxes)
        objects = {"boxes": merged.boxes, "scores": merged.scores, "labels": merged.labels}
        if merged.rotated_boxes is not None:
            objects["obb"] = merged.rotated_boxes
        if "masks" in found:
            objects["masks"] = _joined_masks(found["masks"][merged.parts], boxes[merged.parts], merged)
        if "keypoints" in found:
            objects["keypoints"] = keypoints_in_image(found["keypoints"], views[view_of])[merged.first_part]
        real = (merged.scores > 0).nonzero()[:, 0]
        return tuple(objects[name].index_select(0, real) for name in self._names)


def _with_a_spare(values: torch.Tensor) -> torch.Tensor:
    return torch.cat([torch.zeros([1, *map(int, values.shape[1:])], dtype=values.dtype), values])


def _joined_masks(masks: torch.Tensor, boxes: torch.Tensor, merged: Merged) -> torch.Tensor:
    """Each part's mask is moved from its box into its object's, and the object takes the highest value."""
    side = int(masks.shape[1])
    target = merged.boxes[merged.object_of_part]
    steps = (torch.arange(side) + 0.5) / side
    grids = []
    for low, high in ((0, 2), (1, 3)):
        pixels = target[:, low, None] + steps * (target[:, high] - target[:, low])[:, None]
        grids.append(2 * (pixels - boxes[:, low, None]) / (boxes[:, high] - boxes[:, low]).clamp(min=1e-3)[:, None] - 1)
    grid = torch.stack([grids[0][:, None].expand(-1, side, -1), grids[1][:, :, None].expand(-1, -1, side)], 3)
    moved = functional.grid_sample(masks[:, None], grid.clamp(-2, 2), align_corners=False).flatten(1)
    joined = reduce_rows(moved, merged.object_of_part, torch.zeros(merged.boxes.shape[0], side * side), "amax")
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
    constants["true"] = np.array(True)

    def lists(stage: str) -> list[Any]:
        """The view of each detection, and then each output, as far as the loop has got."""
        return [
            helper.make_tensor_value_info(
                f"{stage}{number}", helper.np_dtype_to_tensor_dtype(values.dtype), [None, *values.shape[1:]]
            )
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
        node("Loop", ["views", "true", *starts], gathered, body=body),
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
