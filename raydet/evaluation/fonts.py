"""A font for each label, so that a class name in any script can be read."""

from functools import cache
from typing import Any

from PIL import ImageFont


@cache
def label_font(text: str, size: int) -> tuple[str, Any]:
    """The text, and an installed font that has all of it. Where none has, what is missing is written as its code."""
    if text.isascii():
        return text, ImageFont.load_default(size)
    from matplotlib import font_manager

    default = font_manager.findfont("DejaVu Sans")  # it comes with matplotlib
    others = sorted(font_manager.findSystemFonts(), key=lambda file: ("Sans" not in file, "Regular" not in file, file))
    for file in (default, *others):
        if set(map(ord, text)) <= _characters(file):
            return text, ImageFont.truetype(file, size)
    shown = (letter if ord(letter) in _characters(default) else ascii(letter)[1:-1] for letter in text)
    return "".join(shown), ImageFont.truetype(default, size)


@cache
def _characters(file: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(file)
    except (OSError, RuntimeError):  # not a font that FreeType can scale, such as colour emoji
        return frozenset()
    return frozenset(font.get_charmap() if font.scalable else ())
