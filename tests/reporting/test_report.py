import base64
import html
import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import raydet
from raydet.data.demo import SOURCES
from raydet.reporting.text import printable
from tests.support.browser import chromium_command
from tests.support.jobs import edit_json

NAMES = ["<script>alert(1)</script>", "=1+1", "[red]", "红细胞 $x$"]
pytestmark = pytest.mark.charts
# It chooses the last entry of each menu in turn, and notes the crops that the page then shows.
PROBE = """<iframe src="PAGE" onload="
  const page = this.contentDocument, images = [...page.images], menus = [...page.querySelectorAll('select')];
  const shown = () => [...page.querySelectorAll('#crops figure')].filter(crop => crop.offsetHeight);
  const found = {scripts: page.scripts.length, images: images.length, crops: shown().length, filtered: []};
  found.broken = images.filter(image => !image.naturalWidth).length;
  for (const menu of menus) {
    menu.selectedIndex = menu.length - 1;
    menu.dispatchEvent(new Event('change'));
    found.filtered.push([menu.value, shown().map(crop => crop.dataset[menu.name])]);
    menu.selectedIndex = 0;
  }
  document.body.textContent = JSON.stringify({...found, text: page.body.textContent})"></iframe>"""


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
    assert page.count("<script") == 1
    assert not re.search(r'(src|href)="(?!data:)', page)
    charts = [
        ElementTree.fromstring(base64.b64decode(chart)) for chart in re.findall(r"svg\+xml;base64,([^\"]+)", page)
    ]
    assert set(NAMES) <= {text for chart in charts for text in chart.itertext()}


def test_a_name_cannot_send_commands_to_the_terminal():
    assert printable("a\x1b[2Jb\rc") == r"a\x1b[2Jb\rc"


def in_a_browser(page):
    probe = page.with_name("probe.html")
    probe.write_text(PROBE.replace("PAGE", page.name))
    command = [*chromium_command("browser"), "--allow-file-access-from-files", "--dump-dom", probe.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", shown.stdout, re.DOTALL)[1]))


def test_a_browser_shows_every_picture_filters_the_crops_and_takes_no_name_for_markup(scoring, shapes, trained):
    shutil.copytree(shapes, "data")
    odd_file = "images/<img src=x onerror=alert(1)>.png"
    shutil.move("data/images/studio_val_000.png", f"data/{odd_file}")
    edit_json("data/studio_val.json", lambda content: content["images"][0].update(file_name=odd_file))
    # The trained rows go to classes by name, so the odd names are given to the weights too.
    state = torch.load(Path(trained.folder, "model_best.pth"))
    torch.save(state | {"raydet": state["raydet"] | {"classes": NAMES}}, "odd.pth")
    rename = dict(zip(trained.classes, NAMES, strict=True))
    swapped = dict(zip(trained.classes, [NAMES[1], NAMES[0], *NAMES[2:]], strict=True))
    val = [{"path": f"data/{source}_val.json", "rename": swapped, "source": f'"><b>{source}'} for source in SOURCES]
    data = {"train": [{"path": "data/studio_train.json", "rename": rename}], "val": val}
    job = scoring({"data": data, "training.steps": 2, "validation_loss.every": 1, "model.weights": "odd.pth"})
    folder = Path(raydet.train(job).folder)
    report, audit = in_a_browser(folder / "report.html"), in_a_browser(Path(raydet.audit(folder), "audit.html"))
    for page in (report, audit):
        assert (page["scripts"], page["broken"]) == (1, 0)
        assert all(set(values) == {chosen} for chosen, values in page["filtered"])
        assert 0 < min(len(values) for _, values in page["filtered"]) < page["crops"]
        assert NAMES[0] in page["text"] and '"><b>field' in page["text"]
    assert report["images"] >= 6 + report["crops"]
    titles = ("What costs the most AP", "Precision and recall", "Confusion")
    for text in (*NAMES, *titles, odd_file.removeprefix("images/")):
        assert text in report["text"]
