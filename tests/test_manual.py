"""The manual says what the code does. tests/cluster/test_tutorial.py runs the examples that need Ray."""

import re
import runpy
import subprocess
import sys

import pytest
import typer.main

from raydet.cli import app
from raydet.job import jobfile
from raydet.utils import yamlio
from tests.support.jobs import ROOT
from tests.support.manual import PAGES, blocks, commands

on_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_page_of_commands_is_current():
    page = runpy.run_path(str(ROOT / "tools/list_commands.py"))["page"]()
    assert (ROOT / "docs/commands.md").read_text() == page, "run: python tools/list_commands.py > docs/commands.md"


@on_each_page
def test_every_link_leads_to_a_file_and_its_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@on_each_page
def test_every_command_and_job_file_is_valid(page):
    known = typer.main.get_command(app).commands
    for name, *arguments in commands(page):
        known[name].make_context(name, arguments)
    least = jobfile.load_job(ROOT / "raydet/demo.yaml")
    for block in blocks(page, "yaml"):
        jobfile.override(least, yamlio.parse(block, page.name))


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme] == []


def test_the_example_of_the_api_runs_outside_the_checkout(tmp_path):
    (code,) = blocks("docs/api.md", "python")
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "BestScore(step=20" in printed.stdout
