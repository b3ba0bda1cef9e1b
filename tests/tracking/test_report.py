import base64
import html
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

import raydet
from raydet.tracking.console import printable

NAMES = ["<script>alert(1)</script>", "=1+1", "[red]", "红细胞 $x$"]
pytestmark = pytest.mark.charts
PROBE = """<iframe src="report.html" onload="
  const page = this.contentDocument, images = [...page.images];
  const broken = images.filter(image => !image.naturalWidth);
  document.body.textContent = JSON.stringify([page.scripts.length, images.length, broken.length])
    + page.body.textContent"></iframe>"""


@pytest.fixture
def odd_run(tiny, shapes, trained):
    rename = dict(zip(trained.classes, NAMES, strict=True))
    data = [{"path": str(shapes / "studio_train.json"), "rename": rename}]
    return lambda: raydet.train(
        tiny({"data": {"train": data, "val": data}, "training.steps": 2, "validation_loss.every": 1})
    )


def test_odd_class_names_stay_text_at_the_terminal_and_in_the_charts(odd_run, capsys):
    page = Path(odd_run().folder, "report.html").read_text()
    output = capsys.readouterr().out
    assert all(output.count(name) >= 2 for name in NAMES)
    assert "<script" not in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    charts = [
        ElementTree.fromstring(base64.b64decode(chart)) for chart in re.findall(r"svg\+xml;base64,([^\"]+)", page)
    ]
    assert set(NAMES) <= {text for chart in charts for text in chart.itertext()}


def test_a_name_cannot_send_commands_to_the_terminal():
    assert printable("a\x1b[2Jb\rc") == r"a\x1b[2Jb\rc"


def test_a_browser_shows_every_picture_and_runs_no_script(odd_run, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("Chromium is not installed")
    probe = Path(odd_run().folder, "probe.html")
    probe.write_text(PROBE)
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += [
        "--allow-file-access-from-files",
        f"--user-data-dir={tmp_path}/browser",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    shown = subprocess.run(
        [browser, *flags, "--dump-dom", probe.as_uri()], capture_output=True, text=True, check=True
    ).stdout
    scripts, images, broken = map(int, re.search(r"\[(\d+),(\d+),(\d+)\]", shown).groups())
    assert (scripts, broken) == (0, 0)
    assert images >= 7 + 2
    for text in (
        *NAMES,
        "Loss",
        "Precision and recall",
        "Confusion",
        "Sampling by class",
        "Where the time went",
        "Worst images",
    ):
        assert text in html.unescape(shown)
