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
    installed = {font.fname for font in font_manager.fontManager.ttflist}
    # matplotlib's font of last resort has every character, each as a box.
    others = sorted(
        (file for file in installed if "LastResort" not in file), key=lambda file: ("Sans" not in file, file)
    )
    for file in (default, *others):
        if set(map(ord, text)) <= _characters(file):
            return text, ImageFont.truetype(file, size)
    shown = (letter if ord(letter) in _characters(default) else ascii(letter)[1:-1] for letter in text)
    return "".join(shown), ImageFont.truetype(default, size)


@cache
def _characters(file: str) -> frozenset[int]:
    from matplotlib import font_manager

    return frozenset(font_manager.get_font(file).get_charmap())
