"""What holds for every page. `make docs` checks the site's own links, and the other modules here run the examples."""

import re

import pytest
import typer.main

import raydet
from raydet.cli import app
from raydet.job import jobfile
from raydet.utils import yamlio
from tests.support.command_line import run
from tests.support.jobs import ROOT
from tests.support.manual import PAGES, blocks, commands

on_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@on_each_page
def test_every_link_leads_to_a_file_and_its_heading_when_the_page_is_read_as_markdown(page):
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
        keys = yamlio.parse(block, page.name)
        if "MODEL" not in keys:  # which is a detectron2 config
            jobfile.override(least, keys)


def test_the_overview_links_to_every_page():
    overview = ROOT / "docs/index.md"
    others = [page.relative_to(overview.parent) for page in overview.parent.glob("**/*.md") if page != overview]
    assert [page for page in others if f"({page})" not in overview.read_text()] == []


def test_the_code_names_only_pages_that_exist():
    files = [file for folder in ("raydet", "benchmarks", "jobs", "examples") for file in ROOT.glob(f"{folder}/**/*")]
    texts = [file.read_text() for file in files if file.suffix in (".py", ".yaml")]
    named = {page for text in texts for page in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_version_is_the_changelogs_newest_release(capsys):
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    run(["--version"])
    assert capsys.readouterr().out == f"raydet {newest}\n"
    assert f"raydet-{raydet.__version__}+" in (ROOT / "jobs/rayjob.yaml").read_text()
