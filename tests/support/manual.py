"""The examples in the manual's pages."""

import re
import shlex

from tests.support.jobs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of each `raydet` command in the page's shell examples."""
    return [arguments for block in blocks(page, "sh") for arguments in commands_in(block)]


def commands_in(block):
    return [shlex.split(line, comments=True)[1:] for line in block.splitlines() if line.startswith("raydet ")]
