"""The examples in the manual's pages, and a reader who follows them."""

import re
import shlex
from pathlib import Path

from tests.support.jobs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks_in(text):
    """The language and the content of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [block for found, block in blocks_in((ROOT / page).read_text()) if found == language]


def commands(page):
    """The arguments of each `raydet` command in the page's shell examples."""
    return [arguments for block in blocks(page, "sh") for arguments in commands_in(block)]


def commands_in(block):
    return [shlex.split(line, comments=True)[1:] for line in block.splitlines() if line.startswith("raydet ")]


def first_example(guide):
    """All of a guide that stands above its first subheading."""
    return (ROOT / f"docs/guides/{guide}.md").read_text().partition("\n## ")[0]


def follow(text, run_command):
    """Saves each block that starts with a file's name, and runs the others. Returns the Python blocks' variables."""
    variables = {}
    for language, block in blocks_in(text):
        if file := re.match(r"# (\w[\w-]*\.\w+)\n", block):
            Path(file[1]).write_text(block)
        elif language == "python":
            exec(block, variables)
        elif language == "sh":
            for arguments in commands_in(block):
                run_command(arguments)
    return variables
