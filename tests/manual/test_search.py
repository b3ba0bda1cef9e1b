"""The built site's search, in a browser and from the disk."""

import subprocess
import sys
from urllib.parse import quote

import lxml.html
import pytest

from tests.support.browser import chromium_command
from tests.support.jobs import ROOT

pytestmark = pytest.mark.xdist_group("site")  # so that it is built once


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "sphinx", "--quiet", ROOT / "docs", folder], check=True)
    return folder


@pytest.mark.parametrize(
    ("words", "guide"),
    [
        ("hyperparameter", "sweeps"),
        ("multi-GPU", "multi-gpu"),
        ("distributed", "multi-node"),
        ("gradient accumulation", "multi-gpu"),
        ("mixed precision", "multi-gpu"),
        ("YOLO", "data"),
    ],
)
def test_the_fields_words_find_their_guide_first(site, words, guide):
    address = f"{(site / 'search.html').as_uri()}?q={quote(words)}"
    command = [*chromium_command("browser"), "--virtual-time-budget=20000", "--dump-dom", address]
    page = lxml.html.fromstring(subprocess.run(command, capture_output=True, check=True).stdout)
    assert page.xpath("//ul[@class='search']/li/a/@href")[0] == f"guides/{guide}.html"
