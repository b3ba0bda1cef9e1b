"""Finds the rows of a model's layers that belong to each class, to carry a pretrained head over by class name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from raydet.config.builder import Builder
from raydet.data import metadata
from raydet.utils.errors import InputError


@dataclass(frozen=True)
class ClassAxis:
    """How one parameter is laid out along the axis that grows with the classes."""

    axis: int
    per_class: int  # 4 for a box for each class, or the number of anchors in a dense head
    extra: int  # rows for the background, which detectron2 puts after the classes
    is_anchor_major: bool  # a convolution lists all classes for one anchor, then for the next

    def class_count(self, shape: Sequence[int], like: Sequence[int]) -> int | None:
        """The classes of a tensor of this shape, or None if it differs from `like` in another way too."""
        others = [(*sides[: self.axis], *sides[self.axis + 1 :]) for sides in (shape, like)]
        if len(shape) != len(like) or others[0] != others[1]:
            return None
        count, rest = divmod(shape[self.axis] - self.extra, self.per_class)
        return count if count > 0 and not rest else None

    def rows(self, classes: int) -> torch.Tensor:
        """The row numbers, by class. After the classes come the background's, where they form one more."""
        rows = torch.arange(classes * self.per_class + self.extra - self.extra % self.per_class)
        return rows.view(self.per_class, -1).T if self.is_anchor_major else rows.view(-1, self.per_class)

    def carry(
        self, theirs: torch.Tensor, ours: torch.Tensor, sources: Sequence[int | None], count: int
    ) -> torch.Tensor:
        """`ours`, with the rows of each class that has a position in `sources` taken from `theirs` of
        `count` classes.
        """
        pairs = [(label, source) for label, source in enumerate(sources) if source is not None]
        pairs += [(len(sources) + spare, count + spare) for spare in range(self.extra // self.per_class)]
        into, out_of = (list(side) for side in zip(*pairs, strict=True))
        taken = theirs.index_select(self.axis, self.rows(count)[out_of].flatten()).to(ours.dtype)
        return ours.index_copy(self.axis, self.rows(len(sources))[into].flatten(), taken)


def class_axes(builder: Builder, model: nn.Module) -> dict[str, ClassAxis]:
    """By parameter name. They are found by building the model again with one class more, so any head will do."""
    known = builder.data_metadata
    more = replace(known, classes=[*known.classes, "one more"], images_per_class=[*known.images_per_class, 1])
    larger = builder.refitted(data_metadata=more)
    try:
        with metadata.described_as(more):
            shapes = {
                name: value.shape
                for name, value in larger.build_model(torch.device("cpu")).named_parameters(remove_duplicate=False)
            }
    except InputError:  # the model ties its classes to something else, such as a file of text embeddings
        return {}
    axes = {}
    for name, value in model.named_parameters(remove_duplicate=False):
        growth = [grown - side for grown, side in zip(shapes.get(name, value.shape), value.shape, strict=True)]
        if sum(map(bool, growth)) == 1:
            axis = growth.index(max(growth))
            is_convolution = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Conv2d) and axis == 0
            extra = value.shape[axis] - growth[axis] * len(known.classes)
            axes[name] = ClassAxis(axis, growth[axis], extra, is_convolution)
    return axes
