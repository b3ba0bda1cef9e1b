"""Packs a mask as Label Studio's brush does. `readers/masks.py` describes the format."""

import numpy as np

_CHANNELS = 4
_LENGTH_BITS = (3, 4, 8, 16)  # the four widths that a stretch's length may have


def packed(pixels: np.ndarray) -> list[int]:
    """The bytes of a region's `rle`, from booleans of the image's shape."""
    flat = pixels.ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    lengths = np.diff(starts, append=len(flat)) * _CHANNELS
    bits = [f"{len(flat) * _CHANNELS:032b}", f"{8 - 1:05b}", *(f"{width - 1:04b}" for width in _LENGTH_BITS)]
    for is_painted, length in zip(flat[starts].tolist(), lengths.tolist(), strict=True):
        while length:
            stretch = min(length, 2 ** _LENGTH_BITS[-1])
            number = next(number for number, width in enumerate(_LENGTH_BITS) if stretch <= 2**width)
            bits.append(f"1{number:02b}{stretch - 1:0{_LENGTH_BITS[number]}b}{255 if is_painted else 0:08b}")
            length -= stretch
    text = "".join(bits)
    size = (len(text) + 7) // 8
    return list(int(text.ljust(8 * size, "0"), 2).to_bytes(size))
