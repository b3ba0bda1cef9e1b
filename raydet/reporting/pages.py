"""Writes an HTML page that opens offline. All that goes into a template is escaped."""

import base64
import hashlib
from importlib import resources
from typing import Any

import jinja2

from raydet.reporting.breakdown import INTERVAL_NOTE
from raydet.reporting.text import duration
from raydet.store.metrics import Row
from raydet.store.outputs import one_file
from raydet.store.sweep import as_text
from raydet.utils import paths
from raydet.utils.secrets import redact

_MOST_POINTS = 1000


def require_room_for_a_page(path: str) -> None:
    """Refuses a file of the user's. A page says in its title that it is raydet's, so it needs no list beside it."""
    outputs, name = one_file(path, "report")
    if paths.is_file(path):
        with paths.open_input(path) as file:
            if " · raydet</title>".encode() in file.read(4096):
                outputs.adopt([name])
    outputs.require_free([name])


def render(template: str, path: str, name: str, content: dict[str, Any]) -> str:
    """Writes a page to `path`, and returns that."""
    paths.write_bytes(path, page_of(template, name, content))
    return path


def page_of(template: str, name: str, content: dict[str, Any], script: str = "filter.js", style: str = "") -> bytes:
    """The browser is told to run only the file `script`, which it knows by its hash. `style` is a page's own sheet."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raydet.reporting"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "as_text": as_text,
        "duration": duration,
        "score": lambda value: "-" if value is None else f"{value:.2f}",
        "signed": lambda value: "-" if value is None else f"{value:+.2f}",
    }
    environment.globals["interval_note"] = INTERVAL_NOTE
    for kind, file in {"script": script, "style": style}.items():
        if file:
            text = resources.files("raydet.reporting").joinpath(f"templates/{file}").read_text(encoding="utf-8")
            environment.globals[kind] = text
            environment.globals[f"{kind}_hash"] = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    page = environment.get_template(template).render(name=name, **content)
    return redact(page).encode(errors="backslashreplace")


def points_of(rows: list[Row], name: str) -> list[tuple[float, float]]:
    """The (step, value) of one logged key, thinned out if there are very many."""
    points = [(row["step"], row[name]) for row in rows if row.get(name) is not None]
    return points[:: max(len(points) // _MOST_POINTS, 1)]
