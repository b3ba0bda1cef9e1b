"""What the commands print: a standing warning once in a run's life, in short lines that need no clone."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest

import raydet
from raydet.data.checks.problems import Problem
from raydet.reporting.console import Screen
from raydet.reporting.events import Event
from raydet.reporting.progress import RunProgress
from raydet.store import warning_record
from raydet.utils import paths
from tests.support.command_line import exit_code
from tests.support.jobs import TOY, edit_json, tiny_job_file
from tests.support.servers import S3, serving

PACKAGE = Path(raydet.__file__).parent
NO_AREA = "1 box has no area"
ONLY_IN_A_CLONE = re.compile(r"docs/|\w\.md\b|make env|constraints\.txt|environment\.yml")
LONGEST_LINE = 170  # of a message, without the values that are filled in


def add_empty_box(file):
    def add(content):
        content["annotations"].append(content["annotations"][0] | {"id": 9000 + len(content["annotations"])})
        content["annotations"][-1] |= {"bbox": [len(content["annotations"]), 5, 0, 9], "segmentation": []}

    edit_json(file, add)


@pytest.fixture
def data(shapes, tmp_path):
    """The shapes, with an empty box in one training set and in the validation set."""
    folder = shutil.copytree(shapes, tmp_path / "data")
    add_empty_box(folder / "studio_train.json")
    add_empty_box(folder / "studio_val.json")
    return folder


@pytest.fixture
def said(capsys):
    """Runs a command, and returns all that it prints."""

    def run(*arguments, code=0):
        capsys.readouterr()
        ended_with = exit_code(arguments)
        text = "".join(capsys.readouterr())
        assert ended_with == code, text
        return text

    return run


@pytest.fixture
def job(data, tmp_path):
    """The arguments for two steps of a toy model on that data."""
    toy = [f"{key}={json.dumps(value)}" for key, value in TOY.items()]
    return [tiny_job_file(data, tmp_path), *toy, "training.steps=2"]


@pytest.fixture
def folder(tmp_path):
    """Enough of a run folder to keep a record in."""
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text("{}")
    return str(tmp_path / "run")


def printed(capsys, warnings, folder):
    Screen().warn_once(warnings, folder)
    return capsys.readouterr().out.splitlines()


def test_each_warning_is_printed_once_from_init_to_eval(data, said):
    for file in data.glob("field_*.json"):
        file.unlink()
    small = ["scaling.workers=0", "model.weights=none", "training.batch_size=2", "wandb.mode=disabled"]
    small += ["model.overrides.MODEL.BACKBONE.NAME=timm/test_resnet", "model.overrides.INPUT.MIN_SIZE_TRAIN=[96]"]
    outputs = [
        said("init", data, "--gpus", 0),
        said("check", "job.yaml", *small, "training.steps=2"),
        said("train", "job.yaml", *small, "training.steps=2"),
        said("train", "job.yaml", *small, "training.steps=2"),
        said("train", "job.yaml", *small, "training.steps=3"),
        said("audit", "runs/data"),
        said("eval", "runs/data"),
        said("eval", "runs/data/model_final.pth"),
    ]
    assert [text.count(NO_AREA) for text in outputs] == [0, 2, 0, 0, 0, 0, 0, 0]
    assert "The data has warnings, which `raydet check` lists" in outputs[0]
    assert [text.count("not repeated") for text in outputs] == [0, 0, 1, 0, 1, 1, 1, 1]
    assert not any("have changed" in text for text in outputs)
    for name in ("warnings.json", "report.html"):
        assert Path("runs/data", name).read_text().count(NO_AREA) == 2


def test_check_always_lists_everything_and_makes_no_run_folder(job, said):
    assert said("check", *job).count(NO_AREA) == 2
    assert not Path("runs/run").exists()
    said("train", *job)
    assert said("check", *job).count(NO_AREA) == 2


def test_without_check_the_first_training_warns_and_a_resume_only_of_what_has_changed(job, data, said):
    assert said("train", *job).count(NO_AREA) == 2
    add_empty_box(data / "studio_val.json")
    resumed = said("train", *job, "training.steps=3")
    assert "2 boxes have no area" in resumed
    assert NO_AREA not in resumed


@pytest.mark.parametrize("new_life", ["--fresh", "name=other"])
def test_a_new_run_warns_again(job, said, new_life):
    said("check", *job)
    said("train", *job)
    assert said("train", *job, new_life).count(NO_AREA) == 2


def test_a_fresh_start_does_not_repeat_the_check_before_it(job, said):
    said("train", *job)
    said("check", *job)
    assert NO_AREA not in said("train", *job, "--fresh")


def test_a_check_for_a_script_does_not_count_as_seen(job, said):
    said("check", *job, "--json")
    assert said("train", *job).count(NO_AREA) == 2


def test_changed_validation_labels_and_a_dropped_class_are_named_beside_every_score(data, tmp_path, said):
    said("train", tiny_job_file(data, tmp_path), "training.steps=2")
    edit_json(data / "studio_val.json", lambda content: content["categories"][0].update(name="cirlce"))
    for command in ("eval", "eval", "audit"):
        text = said(command, "runs/run")
        assert "validation images or labels have changed" in text
        assert "of unlisted classes are dropped (cirlce" in text


def test_the_warnings_of_other_data_are_always_printed_and_are_not_the_runs(data, tmp_path, said):
    said("train", tiny_job_file(data, tmp_path), "training.steps=2")
    add_empty_box(other := data / "field_val.json")
    for _ in range(2):
        text = said("eval", "runs/run", f"data.val=[{{path: {other}}}]")
        assert NO_AREA in text
        assert "have changed" not in text
    assert "field_val" not in Path("runs/run/warnings.json").read_text()


def test_an_error_is_printed_every_time(job, data, said):
    edit_json(data / "studio_val.json", lambda content: content["annotations"][0].update(image_id=777))
    for command in ("check", "train", "train"):
        assert "777" in said(command, *job, code=2)


def test_the_folds_of_an_audit_and_the_training_after_it_warn_once(data, tmp_path, said):
    job = [tiny_job_file(data, tmp_path), "training.steps=2"]
    outputs = [said("audit", *job, "--folds", 2), said("audit", *job, "--folds", 2), said("train", *job)]
    assert [text.count(f"studio_train.json: {NO_AREA}") for text in outputs] == [1, 0, 0]


def test_a_sweep_warns_once_and_its_trials_keep_the_warnings(cluster, job, said):
    sweep = ["sweep", *job, "scaling.workers=1", "sweep={space: {training.lr: [0.01]}}"]
    said("check", *job)
    assert [said(*sweep, *flag).count(NO_AREA) for flag in ([], [], ["--fresh"])] == [0, 0, 2]
    (trial,) = Path("runs/run-sweep").glob("trial-*")
    assert (trial / "warnings.json").read_text().count(NO_AREA) == 2


@pytest.mark.parametrize("content", [None, b"", b"\xff\0", b"[]", b'{"version": 1, "warnings": [3]}'])
def test_a_missing_or_damaged_record_is_replaced_after_the_warning_is_printed_again(folder, capsys, content):
    if content is not None:
        Path(folder, "warnings.json").write_bytes(content)
    assert printed(capsys, ["Look."], folder) == ["Look."]
    assert json.loads(Path(folder, "warnings.json").read_text()) == {"version": 1, "warnings": ["Look."]}


def test_the_record_of_a_newer_release_is_left_alone(folder, capsys):
    Path(folder, "warnings.json").write_text(content := '{"version": 99, "warnings": ["Look."]}')
    assert printed(capsys, ["Look."], folder) == ["Look."]
    assert Path(folder, "warnings.json").read_text() == content


def test_a_read_only_run_repeats_only_what_it_has_no_record_of(folder, capsys, monkeypatch):
    def refuse(*_):
        raise PermissionError

    printed(capsys, ["Old."], folder)
    monkeypatch.setattr(paths, "write_bytes", refuse)
    assert printed(capsys, ["Old."], folder) == [f"Earlier warnings are not repeated: see {folder}/warnings.json"]
    for _ in range(2):
        assert printed(capsys, ["Old.", "New."], folder)[0] == "New."


def test_a_bucket_keeps_the_record_without_passwords(capsys):
    with serving(S3) as s3:
        folder = f"s3://ID:hunter2@bucket/runs/run?endpoint_override={s3.address}&scheme=http&region=here"
        warning = f"{paths.join(folder, 'val.json')} is odd."
        warning_record.add_pending(folder, [warning])
        assert list(s3.objects) == ["bucket/runs/.run.warnings.json"]
        s3.objects["bucket/runs/run/run.json"] = b"{}"
        (line,) = printed(capsys, [warning], folder)
        assert line.startswith("Earlier warnings are not repeated: see s3://bucket/runs/run/warnings.json")
        assert b"is odd" in s3.objects["bucket/runs/run/warnings.json"]
        assert not any(b"hunter2" in content for content in s3.objects.values())


def test_a_note_of_two_lines_is_the_same_warning_as_the_problem_that_check_makes_of_it(folder, capsys):
    note = "The loop is not run.\nMove it into the class."
    warning_record.add_pending(folder, [Problem("model", "warning", "", 1, note)])
    assert printed(capsys, [note], folder) == [f"Earlier warnings are not repeated: see {folder}/warnings.json"]


def test_a_warning_about_the_machine_is_printed_at_every_start(job, said, monkeypatch):
    monkeypatch.setattr("raydet.api.training._check_this_machine", lambda job: ["The GPU is missing."])
    assert all("The GPU is missing." in said("train", *job, f"training.steps={steps}") for steps in (2, 3))


def test_a_file_name_that_is_not_utf_8_is_recognised(folder, capsys):
    printed(capsys, ["caf\udce9.jpg is odd."], folder)
    assert "is odd" not in printed(capsys, ["caf\udce9.jpg is odd."], folder)[0]


def test_a_workers_event_is_printed_every_time_and_its_standing_warning_once(folder, capsys):
    for _ in range(2):
        progress = RunProgress(Screen(), 1, None, folder)
        progress(Event.note("A worker was lost."))
        progress(Event.note("The evaluator is left out.", is_standing=True))
    text = capsys.readouterr().out
    assert text.count("was lost") == 2
    assert text.count("left out") == 1


def texts_in(node):
    """The strings below a node, less docstrings. An f-string is one text, without its values."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value for part in node.values if isinstance(part, ast.Constant))
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


@pytest.fixture(scope="module")
def messages():
    return [text for file in PACKAGE.rglob("*.py") for text in texts_in(ast.parse(file.read_text()))]


def test_no_message_or_template_points_to_what_only_a_clone_has(messages):
    templates = [file.read_text() for file in [*PACKAGE.glob("reporting/templates/*.*"), PACKAGE / "demo.yaml"]]
    assert not [text for text in [*messages, *templates] if ONLY_IN_A_CLONE.search(text)]


def test_no_line_of_a_message_is_a_paragraph(messages):
    sentences = [line for text in messages for line in text.splitlines() if " the " in line]
    assert not [line for line in sentences if len(line) > LONGEST_LINE]
