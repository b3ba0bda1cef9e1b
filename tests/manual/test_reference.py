"""The reference that is written from the code, and `raydet keys`."""

import inspect
import pkgutil

import pytest

import raydet
from docs import write_reference
from raydet.job import keys
from raydet.job.key_help import key_help
from tests.support.command_line import exit_code, run


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in write_reference.pages().items() if path.read_text() != text]
    assert stale == [], "run `make reference`"


def test_every_key_of_the_job_has_a_docstring():
    known = {key for key in keys.known_keys() if not key.startswith(("data.val.", "data.test."))}
    known = {key for key in known if not key.endswith(".target")}
    sections = {key.rpartition(".")[0] for key in known}
    assert known - sections <= {entry.key for entry in key_help()}


@pytest.mark.parametrize(
    ("key", "default"),
    [("scaling.workers", "auto"), ("tiling.whole_image", "true"), ("random_size.base", "[640, 640]"),
     ("loggers", "[tensorboard]"), ("seed", "0"), ("training.compile", "false"), ("training.lr", ""), ("hooks", "")],
)  # fmt: skip
def test_a_default_is_shown_as_a_job_file_would_have_it(key, default):
    assert [entry.default for entry in key_help() if entry.key == key] == [default]


def test_keys_finds_a_key_by_the_fields_word_for_it(capsys):
    run(["keys", "Gradient Accumulation"])
    printed = capsys.readouterr().out
    assert [line for line in printed.splitlines() if not line.startswith(" ")] == ["training.accumulate: auto"]


def test_keys_refuses_a_word_that_no_key_has(capsys):
    assert exit_code(["keys", "zebra"]) == 2
    assert "No key mentions 'zebra'" in capsys.readouterr().err


PUBLIC = [f"raydet.{name}" for name in raydet.__all__] + write_reference.RESULTS + write_reference.FOR_DETECTRON2


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_docstring_explains_the_parameters_and_attributes_that_there_are(name):
    item = pkgutil.resolve_name(name)
    before, _, attributes = inspect.getdoc(item).partition("Attributes:")
    if inspect.isfunction(item) or "Args:" in before:
        assert write_reference.entries(before) == list(write_reference.public_signature(item).parameters)
    for attribute in write_reference.entries(attributes):
        is_declared = hasattr(item, attribute) or attribute in inspect.get_annotations(item)
        assert is_declared or f"self.{attribute}" in inspect.getsource(item)
