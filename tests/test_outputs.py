"""raydet overwrites only files that it wrote, and never an input."""

import errno
import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import pytest
from detectron2.modeling import RetinaNet
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import raydet
from raydet import InputError, cli
from raydet.api import predicting
from raydet.inference.export.exporting import export
from raydet.store.outputs import LIST_NAME, Outputs
from tests.support.drawn import photo, photos, write_set
from tests.support.jobs import tiny_job_file

FOLDERS = st.sampled_from([".", "mine", "mine/images", "out"])
NAMES = [
    "a.jpg",
    "images/a.jpg",
    "detections.json",
    "unreadable.txt",
    "model.json",
    "model.ts",
    "job.yaml",
    "page.html",
]


def predict(run, place, out, draw=True, **options):
    predicting.predict(run.folder, [place], out, 0.0, draw, None, 0, **options)


def test_no_sequence_of_commands_changes_a_file_of_the_users(trained, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("raydet.inference.export.export_check.require_same_scores", lambda *given: {})
    job, other, outcomes = tiny_job_file(shapes, tmp_path), shutil.copytree(trained.folder, tmp_path / "other"), set()

    class Commands(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.home, self.users = Path(tempfile.mkdtemp(dir=tmp_path), "home"), {}
            write_set(self.home / "mine/images", {"a.jpg": photo(0), "b.png": photo(1)})
            self.users = {file: file.read_bytes() for file in self.home.rglob("*") if file.is_file()}

        def run(self, *arguments):
            with chdir(self.home), pytest.raises(SystemExit) as end:
                cli.main([str(argument) for argument in arguments])
            assert end.value.code in (0, 2)
            outcomes.add((arguments[0], end.value.code))

        @rule(folder=FOLDERS, name=st.sampled_from(NAMES))
        def save_a_file(self, folder, name):
            """It may take the place of one of raydet's."""
            file = self.home / folder / name
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                photo(len(self.users)).save(file) if name.endswith(".jpg") else file.write_text(
                    f"mine {len(self.users)}"
                )
                self.users[file.resolve()] = file.read_bytes()

        @rule(place=FOLDERS, out=FOLDERS, flags=st.sampled_from([[], ["--overwrite"], ["--no-draw"]]))
        def predict(self, place, out, flags):
            self.run("predict", trained.folder, place, "--out", out, *flags)

        @rule(out=FOLDERS)
        def export(self, out):
            self.run("export", trained.folder, "--format", "torchscript", "--out", out)

        @rule(
            command=st.sampled_from(["init", "check", "report", "label"]), folder=FOLDERS, name=st.sampled_from(NAMES)
        )
        def write_one_file(self, command, folder, name):
            given = {"init": ["mine/images/labels.json"], "check": [job], "report": [trained.folder, other]}
            flag = "--sheet" if command == "check" else "--out"
            self.run(command, *given.get(command, [trained.folder]), flag, f"{folder}/{name}")

        @invariant()
        def the_users_files_are_as_they_were(self):
            assert {file: file.read_bytes() for file in self.users} == self.users

    run_state_machine_as_test(Commands, settings=settings(max_examples=4, stateful_step_count=12))
    assert {("predict", 0), ("predict", 2), ("export", 0)} <= outcomes


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_predicting_into_the_folder_of_the_inputs_is_refused_before_any_work(name):
    write_set("mine/images", {name: photo(0)})
    with pytest.raises(InputError, match="holds the input"):
        predicting.predict("no run is opened", ["mine/images"], "mine", 0.5, True, None, 0)


def test_a_second_prediction_sets_the_first_aside_whole_unless_told_to_overwrite(trained):
    write_set("first", photos([0]))
    write_set("second", photos([1]))
    predict(trained, "first", "out")
    before = Path("out/detections.json").read_bytes()
    predict(trained, "second", "out")
    (aside,) = Path().glob("out.old-*")
    assert ((aside / "detections.json").read_bytes(), (aside / "images/photo0.png.jpg").exists()) == (before, True)
    predict(trained, "first", "out", overwrite=True)
    assert ([*Path().glob("out.old-*")], [*Path("out/images").iterdir()]) == (
        [aside],
        [Path("out/images/photo0.png.jpg")],
    )


def test_raydets_own_drawings_are_no_inputs(trained):
    write_set("mine", photos([0]))
    for out in ("mine/one", "mine/one", "mine/two", "mine"):
        predict(trained, "mine", out)
        assert {row["file_name"] for row in json.loads(Path(out, "detections.json").read_text())} == {
            str(Path("mine/photo0.png").absolute())
        }
    with pytest.raises(InputError, match="would replace the input"):
        predict(trained, "mine/two/images", "mine/two", draw=False)


def test_an_export_replaces_one_of_the_first_format_and_not_a_model_of_the_users(trained):
    Path("out").mkdir()
    Path("out/model.onnx").write_text("an earlier export")
    Path("out/model.ts").write_text("the user's")
    Path("out/model.json").write_text('{"version": 1, "raydet": "0.1.0", "format": "onnx"}')
    with pytest.raises(InputError, match=r"model\.ts already exists"):
        export(trained.folder, "out", "torchscript", None, print)
    Path("out/model.ts").unlink()
    export(trained.folder, "out", "torchscript", None, print)
    assert not Path("out/model.onnx").exists()


def test_the_job_file_of_a_copied_run_acts_on_the_copy(tiny):
    original = raydet.train(tiny({"training.steps": 1})).folder
    shutil.copytree(original, "elsewhere/copy")
    assert raydet.train(raydet.load_job("elsewhere/copy/job.yaml", {"training.steps": 2})).folder.endswith(
        "elsewhere/copy"
    )
    assert [raydet.RunResult.read(folder).step for folder in (original, "elsewhere/copy")] == [1, 2]


@pytest.mark.parametrize("content", [b"", b"\0" * 9, b"[]", b'{"version": null}', b'{"version": 1, "commands": [1]}'])
def test_a_folder_whose_list_is_damaged_can_still_be_written_to(content):
    Path("out").mkdir()
    Path("out", LIST_NAME).write_bytes(content)
    Outputs(str(Path("out").absolute()), "predict").write("new.json", b"{}")
    assert Outputs(str(Path("out").absolute()), "predict").earlier() == ["new.json"]


def test_the_files_of_a_damaged_list_are_never_overwritten():
    folder = str(Path("out").absolute())
    Outputs(folder, "predict").write("detections.json", b"[]")
    Path(folder, LIST_NAME).write_text("")
    with pytest.raises(InputError, match=r"detections\.json already exists"):
        Outputs(folder, "predict").write("detections.json", b"[1]")


@pytest.mark.parametrize("command", ["eval", "export", "label", "report"])
def test_a_damaged_run_names_no_flag_that_the_command_lacks(trained, command, capsys):
    shutil.copytree(trained.folder, "damaged")
    Path("damaged/run.json").write_text("")
    with pytest.raises(SystemExit):
        cli.main([command, "damaged"])
    assert re.fullmatch(r"error: \S+run\.json is damaged\.[^-]*", capsys.readouterr().err)


@pytest.fixture
def read_only(monkeypatch):
    """A folder in which no file can be made. Permissions would not stop root."""
    folder = Path("locked").absolute()
    folder.mkdir()
    real_open = os.open

    def refusing(path, flags, *rest, **options):
        if flags & os.O_ACCMODE and Path(path).is_relative_to(folder) and "mounted" not in Path(path).parts:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real_open(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", refusing)
    return folder


@pytest.mark.parametrize(
    ("command", "way_on"),
    [
        ("audit locked/run", "--out"),
        ("export locked/run", "--out"),
        ("predict locked/run mine --out locked/found", "--out"),
        ("report locked/run", "--out"),
        ("report locked/run locked/run --out locked/page.html", "--out"),
        ("check {job} --sheet locked/sheet.jpg", "--sheet"),
    ],
)
def test_a_read_only_place_is_refused_before_any_model_is_built(
    trained, shapes, tmp_path, read_only, monkeypatch, capsys, command, way_on
):
    shutil.copytree(trained.folder, read_only / "run")
    write_set("mine", photos([0]))
    monkeypatch.setattr(RetinaNet, "__init__", lambda *_, **__: pytest.fail("the work has begun"))
    with pytest.raises(SystemExit):
        cli.main(command.format(job=tiny_job_file(shapes, tmp_path)).split())
    assert re.search(f"locked.* cannot be written to .*{way_on}", capsys.readouterr().err)


def test_scoring_a_read_only_run_says_first_that_nothing_is_kept(trained, read_only, monkeypatch, capsys):
    shutil.copytree(trained.folder, read_only / "run")
    monkeypatch.setattr("raydet.api.evaluating.evaluation_of", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        raydet.evaluate(read_only / "run")
    assert "score a copy" in " ".join(capsys.readouterr().err.split())


def test_earlier_results_stay_inside_the_only_folder_that_can_be_written_to(read_only):
    outputs = Outputs(str(read_only / "mounted"), "predict")
    Path(outputs.folder).mkdir()
    outputs.write("detections.json", b"[]")
    assert Path(outputs.set_earlier_aside()).parent == read_only / "mounted"
