"""The `raydet` command, in the test's own process."""

import pytest

from raydet.cli import main


def exit_code(arguments):
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return ended.value.code


def run(arguments):
    assert exit_code(arguments) == 0, arguments
