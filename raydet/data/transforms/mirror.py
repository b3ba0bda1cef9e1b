"""What a flip does to the labels. Where that is not known, images are not flipped."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch
from detectron2.data import transforms

from raydet.data.labels import positions_in
from raydet.data.records import Records
from raydet.data.skeletons import Skeleton
from raydet.data.transforms import mirror_names
from raydet.data.transforms.mirror_names import Pair
from raydet.tasks import label_maps_in, shape_tasks
from raydet.utils.errors import InputError, some, suggest

Axis = Literal["horizontal", "vertical"]
Swaps = tuple[tuple[int, int], ...]
_TRANSFORMS: dict[Axis, Any] = {"horizontal": transforms.HFlipTransform, "vertical": transforms.VFlipTransform}
_UNSURE = "raydet cannot be sure what a flip makes of {}. List the pairs that it swaps in data.mirror, or [] for none"


@dataclass(frozen=True)
class Flip:
    """The numbers that trade places in a flip along one axis."""

    keypoints: tuple[tuple[int, Swaps], ...] = ()  # each class that has keypoints: its label, and their swaps
    classes: Swaps = ()
    stuff_classes: Swaps = ()
    why_not: str = ""  # if images must not be flipped this way

    @property
    def shared_keypoints(self) -> Swaps | None:
        """The keypoints that trade places in every class, or None where the classes differ in them."""
        distinct = {frozenset(map(frozenset, swaps)) for _, swaps in self.keypoints}
        return next((swaps for _, swaps in self.keypoints), ()) if len(distinct) < 2 else None


@dataclass(frozen=True)
class Mirror:
    flips: dict[Axis, Flip] = field(default_factory=lambda: {"horizontal": Flip(), "vertical": Flip()})

    def for_foreign_mapper(self) -> Self:
        """A mapper that is not ours swaps what detectron2's does: one set of keypoints, in a horizontal flip."""
        flips = dict(self.flips)
        for axis, flip in self.flips.items():
            misses_keypoints = flip.shared_keypoints is None or (axis == "vertical" and flip.shared_keypoints)
            if not flip.why_not and (flip.classes or flip.stuff_classes or misses_keypoints):
                flips[axis] = Flip(why_not="your mapper would not swap the labels. Put the RandomFlip in `augment`")
        return replace(self, flips=flips)

    def apply(self, augmentations: Sequence[Any], image: Any) -> Any:
        """Applies them to an `AugInput`, and returns the transforms. A flip that must not be is flipped back."""
        applied = transforms.AugmentationList(augmentations)(image)
        for axis in _flipped_axes(applied):
            if self.flips[axis].why_not:
                height, width = image.image.shape[:2]
                back = _TRANSFORMS[axis](width if axis == "horizontal" else height)
                image.transform(back)
                applied += back
        return applied

    def relabel(self, sample: dict[str, Any], applied: Any) -> None:
        """Swaps the labels of a sample that `applied` has just made."""
        objects = sample.get("instances")
        for flip in (self.flips[axis] for axis in _flipped_axes(applied)):
            if objects is not None:
                for task in shape_tasks():
                    if objects.has(task.target):
                        task.swap_sides(objects, flip)
                objects.gt_classes = _swapped(objects.gt_classes, flip.classes)
            for key in label_maps_in(sample):
                sample[key] = _swapped(sample[key], flip.stuff_classes)


class SafelyFlipped(transforms.Augmentation):
    """A foreign mapper's list of augmentations, less the flips that would teach wrong labels."""

    def __init__(self, augs: Sequence[Any], mirror: Mirror) -> None:
        self.augs, self.mirror = list(augs), mirror

    def __call__(self, image: Any) -> Any:
        return self.mirror.apply(self.augs, image)


def _flipped_axes(applied: Any) -> list[Axis]:
    steps = transforms.TransformList([applied]).transforms
    return [axis for axis, kind in _TRANSFORMS.items() if sum(isinstance(step, kind) for step in steps) % 2]


def _swapped(values: torch.Tensor, swaps: Swaps) -> torch.Tensor:
    swapped = values.clone() if swaps else values
    for one, other in swaps:
        swapped[values == one] = other
        swapped[values == other] = one
    return swapped


def axes_flipped_by(augmentation: Any) -> set[Axis]:
    """For a detectron2 augmentation, or a list of them."""
    if isinstance(augmentation, list | tuple):
        return {axis for part in augmentation for axis in axes_flipped_by(part)}
    if isinstance(augmentation, transforms.RandomFlip):
        return {"horizontal" if augmentation.horizontal else "vertical"}
    inner = getattr(augmentation, "augs", None) or getattr(augmentation, "aug", None)
    return axes_flipped_by(inner) if inner else set()


def find_mirror(
    listed: Sequence[Pair] | None,
    train: Records,
    metadata: dict[str, Any],
    skeletons: Sequence[Skeleton],
    has_stuff: bool,
) -> Mirror:
    """From `data.mirror`, or else from the sets' own pairs and from the names. `skeletons` has each class's."""
    every_keypoint = [*(name for own in skeletons for name in own.names), *metadata.get("keypoint_names", ())]
    names = {
        "keypoints": list(dict.fromkeys(every_keypoint)),
        "classes": list(train.classes),
        "stuff_classes": list(metadata.get("stuff_classes", ())) if has_stuff else [],
    }
    given = None if listed is None else _by_kind(listed, names)
    flips = {axis: Flip() for axis in _TRANSFORMS}
    for label, skeleton in enumerate(skeletons):
        if skeleton.names:
            found = _for_keypoints(list(skeleton.names), given["keypoints"] if given else skeleton.flip_pairs)
            for axis, pairing in zip(_TRANSFORMS, found, strict=True):
                keypoints = (*flips[axis].keypoints, (label, _swaps(pairing, skeleton.names)))
                flips[axis] = _off_if_doubtful(replace(flips[axis], keypoints=keypoints), pairing)
    for kind in ("classes", "stuff_classes"):
        for axis, pairing in zip(_TRANSFORMS, _for_classes(names[kind], given[kind] if given else None), strict=True):
            changes: Any = {kind: _swaps(pairing, names[kind])}
            flips[axis] = _off_if_doubtful(replace(flips[axis], **changes), pairing)
    return Mirror({axis: _unless_partly_labelled(flip, train) for axis, flip in flips.items()})


def _swaps(pairing: mirror_names.Pairing, names: Sequence[str]) -> Swaps:
    return tuple((names.index(one), names.index(other)) for one, other in pairing.pairs)


def _off_if_doubtful(flip: Flip, pairing: mirror_names.Pairing) -> Flip:
    return replace(flip, why_not=_UNSURE.format(some(pairing.doubtful))) if pairing.doubtful else flip


def _by_kind(listed: Sequence[Pair], names: dict[str, list[str]]) -> dict[str, list[Pair]]:
    by_kind: dict[str, list[Pair]] = {kind: [] for kind in names}
    for pair in listed:
        for kind, known in names.items():
            one, other = positions_in(known, pair)
            if one is not None and other is not None:
                by_kind[kind].append((known[one], known[other]))
                if kind == "keypoints":  # classes may be called `0` and `1` too
                    break
        if not any(None not in positions_in(known, pair) for known in names.values()):
            known = [name for kind in names.values() for name in kind]
            unknown = next((name for name in pair if name not in known), pair[0])
            raise InputError(
                f"data.mirror: {list(pair)} is not two keypoints or two classes. {suggest(unknown, known)}"
            )
    return by_kind


def _for_keypoints(names: list[str], stated: Sequence[Pair] | None) -> tuple[mirror_names.Pairing, ...]:
    """A vertical flip is a horizontal one and half a turn, so it swaps left and right too. Only corners differ."""
    if stated is None:
        sideways = mirror_names.left_and_right_keypoints(names)
    else:
        pairs = {tuple(sorted(pair)) for pair in stated if pair[0] != pair[1] and set(pair) <= set(names)}
        sideways = mirror_names.Pairing(tuple(sorted((one, other) for one, other in pairs)), ())
    upright = mirror_names.top_and_bottom_keypoints(names)
    sided, cornered = ({name for pair in pairs for name in pair} for pairs in (sideways.pairs, upright))
    return sideways, replace(sideways, pairs=upright) if sided and sided <= cornered else sideways


def _for_classes(names: list[str], given: Sequence[Pair] | None) -> tuple[mirror_names.Pairing, ...]:
    """Upside down, a left arrow stays one and a left hand does not. So sided classes get no vertical flip."""
    sideways, upright = mirror_names.left_and_right_classes(names), mirror_names.up_and_down_classes(names)
    if given is not None:
        vertical = tuple(pair for pair in given if mirror_names.up_and_down_classes(pair).pairs)
        sideways = mirror_names.Pairing(tuple(pair for pair in given if pair not in vertical), ())
        upright = mirror_names.Pairing(vertical, ())
    sided = [*(name for pair in sideways.pairs for name in pair), *sideways.doubtful]
    return sideways, replace(upright, doubtful=(*upright.doubtful, *sided))


def _unless_partly_labelled(flip: Flip, train: Records) -> Flip:
    if flip.classes and train.has_unlabelled and not flip.why_not:
        unlabelled = train.unlabelled()
        for one, other in flip.classes:
            if (unlabelled[:, one] != unlabelled[:, other]).any():
                pair = f"{train.classes[one]} and {train.classes[other]}"
                return Flip(why_not=f"a set labels only one of {pair}. Label both there to turn it on")
    return flip
