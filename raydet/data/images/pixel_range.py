"""Finds `data.pixel_range` from the training images, and says what it does to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

from raydet.data.checks.problems import Problems
from raydet.data.images import index, thumbnails
from raydet.data.images.deep_images import PixelScaling
from raydet.data.images.reading import BadImage, header_of, named_faults
from raydet.data.requirements import DataRequirements
from raydet.utils import paths

_IMAGES = 64  # that are decoded, of training's and of validation's
_OUTLIERS = 1e-4  # the share of an image's pixels, at each end, that may be dead or hot
_LEAST_SIDE = 2048  # in pixels. A far larger image is subsampled to about this.
_FLAT_LEVELS = 8  # of 255


@dataclass(frozen=True)
class _Span:
    file: str
    low: float
    high: float

    def levels_within(self, low: float, high: float) -> float:
        return 255 * (min(self.high, high) - max(self.low, low)) / (high - low)

    def __str__(self) -> str:
        return f"{paths.name(self.file)}: {self.low:g} to {self.high:g}"


def _spans(files: Sequence[str]) -> list[_Span]:
    files = [files[place] for place in np.linspace(0, len(files) - 1, min(_IMAGES, len(files))).round().astype(int)]
    answers = zip(files, index.current().of_files("ranges", _ends_of, files), strict=True)
    return [_Span(file, *msgspec.msgpack.decode(ends)) for file, ends in answers if ends]


def _ends_of(file: str) -> bytes | None:
    """Its lowest and its highest value, but for outliers."""
    try:
        with named_faults(file), thumbnails.opened(file) as stream:
            values = thumbnails.sampled_values(stream, header_of(stream), _LEAST_SIDE)
    except BadImage:
        return None  # reported by `check`, or when training meets it
    if not len(values := values[np.isfinite(values)]):
        return b""
    ends = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest", overwrite_input=True)
    return msgspec.msgpack.encode(ends.tolist())


def find_scaling(
    wanted: Literal["auto"] | tuple[float, float],
    train: Sequence[str],
    val: Sequence[str],
    needs: DataRequirements,
    problems: Problems,
) -> PixelScaling:
    """`train` and `val` are the files of more than 8 bits."""
    train_spans, val_spans = _spans(train), _spans(val)
    if not (spans := train_spans or val_spans):
        return PixelScaling(None if wanted == "auto" else wanted)
    low, high = (min(span.low for span in spans), max(span.high for span in spans)) if wanted == "auto" else wanted
    high = high if high > low else low + 1
    narrow = ", a narrow part of what they can hold," if low >= 0 and 2 < high - low < 2**14 else ""
    message = f"{{n}} [image has|images have] more than 8 bits. Values from {low:g} to {high:g}{narrow} become 0 to 255"
    if needs.own_mapper:
        message += ", but not in a mapper that reads images itself: detectron2's read_image cuts them to 8 bits"
    problems.add("pixel_range", "", message, [paths.name(file) for file in [*train, *val]])
    spans = train_spans + val_spans
    flat = [span for span in spans if span.high > span.low and span.levels_within(low, high) < _FLAT_LEVELS]
    if flat and not needs.own_mapper:
        widest = sorted(set(spans) - set(flat), key=lambda span: (span.low - span.high, span.file))[:2]
        problems.add(
            "flat_image",
            "",
            f"{len(flat)} of {len(spans)} images looked at would be nearly one grey, so they cannot share the range "
            f"{low:g} to {high:g} with the rest.\nConvert them to one unit, or set data.pixel_range",
            [str(span) for span in [*flat[: 5 - len(widest)], *widest]],
            fatal=wanted == "auto" and len(flat) > len(spans) / 4,
        )
    cut = [str(span) for span in spans if max(low - span.low, span.high - high) > (high - low) / 10]
    problems.add(
        "clipped_pixels", "", "{n} [image has|images have] values well beyond that range, which are clipped", cut
    )
    return PixelScaling((low, high))
