"""Prints docs/commands.md from the commands' own help: `python tools/list_commands.py > docs/commands.md`."""

import typer.main

from raydet.cli import app

INTRODUCTION = """# The commands

This page is made from the code, by `tools/list_commands.py`. Every command exits with 0 when it is done, 2 on bad
input, 130 when it is interrupted, and 1 on anything else. `raydet --version` prints the version.
"""


def page() -> str:
    """A section for each command, with what its `--help` prints."""
    sections = [INTRODUCTION]
    for name, command in typer.main.get_command(app).commands.items():
        context = command.context_class(command, info_name=f"raydet {name}", terminal_width=116, help_option_names=[])
        sections.append(f"## {name}\n\n```text\n{command.get_help(context)}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(page(), end="")
