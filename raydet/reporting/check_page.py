"""The page that `raydet check` writes: each problem with pictures of it, and the classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from raydet.data.checks.problems import Problem, Shown
from raydet.data.images.reading import BadImage, upright_size
from raydet.data.images.thumbnails import read_thumbnail
from raydet.reporting.drawing import Line, as_jpeg, outline
from raydet.reporting.pages import page_of
from raydet.utils import paths

_SIDE = 280
_MARGIN = 14  # around the image, where a box that runs past its edge shows
_BLUE, _RED = (0, 110, 255), (235, 20, 20)


def check_page(name: str, problems: Sequence[Problem], found: dict[str, Any]) -> bytes:
    """`found` is what `check --json` prints. Errors come first."""
    sections = []
    for problem in sorted(problems, key=lambda problem: problem.severity != "error"):
        cases = [[_figure(shown) for shown in case] for case in problem.pictures]
        sections.append({"problem": problem, "text": str(problem), "cases": cases})
    return page_of("check.html", name, {"sections": sections, "found": found})


def _figure(shown: Shown) -> dict[str, Any]:
    caption = f"{paths.name(paths.parent(shown.file))}/{paths.name(shown.file)}"
    try:
        picture = as_jpeg(_drawn(shown))
    except BadImage:
        picture = None
    return {"caption": caption, "role": shown.role, "picture": picture}


def _drawn(shown: Shown) -> Image.Image:
    height, width = upright_size(shown.file)
    scale = _SIDE / max(height, width)
    size = (max(round(scale * width), 1), max(round(scale * height), 1))
    page = Image.new("RGB", (size[0] + 2 * _MARGIN, size[1] + 2 * _MARGIN), "white")
    page.paste(read_thumbnail(shown.file, "RGB", _SIDE).resize(size), (_MARGIN, _MARGIN))
    lines: list[Line] = []
    too_thin = []  # to be seen
    for boxes, colour in ((shown.boxes, _BLUE), (shown.bad_boxes, _RED)):
        for box in np.nan_to_num(np.array(boxes, float).reshape(-1, 4), posinf=0, neginf=0):
            ends = np.sort([box[:2], box[:2] + box[2:]], axis=0) * scale + _MARGIN
            ends = ends.clip(3, np.subtract(page.size, 4))
            lines.append((ends.ravel().tolist(), colour, 3 if colour == _RED else 2))
            if colour == _RED and np.ptp(ends, axis=0).min() < 4:
                too_thin.append(ends.mean(0).tolist())
    outline(page, lines)
    for centre in too_thin:
        for radius, ink in ((13, "white"), (12, "black"), (11, _RED)):
            ImageDraw.Draw(page).circle(centre, radius, outline=ink, width=2)
    return page
