"""Ordinary mistakes and faults lose no work, and change no result unnoticed."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

import raydet
from raydet import InputError, TrainingError
from raydet.data import datasets
from raydet.data.requirements import DataRequirements
from raydet.job.schema import Data
from raydet.store.checkpoints import Checkpoints
from raydet.store.result import RunResult
from raydet.utils import downloads, paths
from tests.support import faults
from tests.support.hooks import images_by_step
from tests.support.jobs import ROOT, TOY, column, differing, hook, tiny_job_file
from tests.support.ranks import train_on_ranks

FAULTS = "tests.support.faults"


def train(job, ranks):
    return train_on_ranks(job, ranks) if ranks > 1 else raydet.train(job).folder


@pytest.mark.parametrize(
    ("ranks", "step", "broken"),
    [
        (1, 8, {"evaluation.evaluator": f"{FAULTS}:FailsInTraining"}),
        (2, 8, {"evaluation.evaluator": f"{FAULTS}:FailsInTraining"}),
        (2, 5, {"hooks": [{"target": f"{FAULTS}:FailOnRank", "step": 5, "rank": 1}]}),
        (1, 4, {"hooks": [{"target": f"{FAULTS}:FailInForward", "step": 5}]}),
        (
            1,
            4,
            {
                "hooks": [hook("Counter", name="counted", by=1)],
                "evaluation.best": {"metric": "conuted", "mode": "max"},
            },
        ),
    ],
)
def test_an_error_saves_the_finished_step_and_the_mended_command_finishes_the_job(scoring, ranks, step, broken):
    settings = {"evaluation.schedule.every": 4 if step < 8 else 8, "training.ema": 0.9}
    whole, job = train(scoring(settings | {"name": "whole"}), ranks), scoring(settings | broken)
    with pytest.raises((KeyError, TrainingError), match=r"a mistake|is not scored"):
        train(job, ranks)
    assert Checkpoints(job.folder).newest_step() == step
    assert step < 8 or differing(whole, job.folder) == []
    mended = train(scoring(settings), ranks)
    assert differing(whole, mended) == []
    assert column(mended, "bbox/AP") == column(whole, "bbox/AP")
    assert min(column(whole, "bbox/AP").values()) > 1
    ours, theirs = RunResult.read(mended), RunResult.read(whole)
    assert (ours.status, ours.best, ours.evaluations) == ("finished", theirs.best, theirs.evaluations)


def interrupted(job_maker, overrides):
    job = job_maker(overrides | {"hooks": [hook("Signal", step=4, name="SIGHUP")]})
    with pytest.raises(KeyboardInterrupt):
        raydet.train(job)
    return Path(job.folder)


def test_a_run_whose_checkpoints_were_deleted_is_refused_and_keeps_its_best(toy):
    folder = interrupted(toy, {"evaluation.schedule.every": 2})
    best = (folder / "model_best.pth").read_bytes()
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(InputError, match=r"checkpoints are gone.\n.*model\.weights.*\n.*--fresh"):
        raydet.train(toy())
    (folder / "result.json").unlink()
    raydet.train(toy())
    assert [file.read_bytes() == best for file in folder.glob("model_best.step-*.pth")] == [True]


def test_a_best_of_another_basis_is_kept_under_another_name(toy, capsys):
    folder = interrupted(toy, {"evaluation.schedule.every": 2})
    best = (folder / "model_best.pth").read_bytes()
    result = raydet.train(toy({"evaluation.best.metric": "bbox/AP50"}))
    (kept,) = re.findall(r"the best so far is kept as (\S+pth)", capsys.readouterr().out)
    assert ((folder / kept).read_bytes(), result.best.metric) == (best, "bbox/AP50")


def test_fresh_never_moves_a_folder_of_the_users(tiny):
    Path("runs/run").mkdir(parents=True)
    Path("runs/run/run.json").write_text('{"mine": 1}')
    with pytest.raises(InputError, match="raydet did not write") as refusal:
        raydet.train(tiny(), fresh=True)
    assert os.listdir("runs") == ["run"] and "--fresh" not in str(refusal.value)


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 0), (signal.SIGHUP, 1)])
def test_a_signal_saves_although_the_reader_of_the_output_is_gone(shapes, tmp_path, number, workers):
    settings = ["training.steps=10000", f"scaling.workers={workers}", "hooks=[tests.support.hooks:Dawdle]"]
    command = [sys.executable, "-m", "raydet", "train", str(tiny_job_file(shapes, tmp_path)), *settings]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    with subprocess.Popen(command, env=environment, **options) as running:
        next(line for line in running.stdout if line.startswith(b"step "))
        running.stdout.close()
        os.killpg(running.pid, number)  # as a terminal does, to Ray's processes too
        assert running.wait() == 130
    result = RunResult.read("runs/run")
    assert (result.status, Checkpoints("runs/run").newest_step()) == ("interrupted", result.step) != ("interrupted", 0)


def with_cut_images(shapes, *names):
    shutil.copytree(shapes, "data")
    for image in (Path("data/images", name) for name in names):
        image.write_bytes(image.read_bytes()[:2000])
    return {"data.train": [{"path": "data/studio_train.json"}], "data.on_bad_image": "skip"}


def test_a_cut_image_names_both_ways_on_and_the_run_resumes_once_it_is_skipped(toy, shapes):
    settings = with_cut_images(shapes, "studio_train_007.png")
    with pytest.raises(InputError, match=r"studio_train_007\.png.*Replace it\. Or set data\.on_bad_image: skip"):
        raydet.train(toy(settings | {"data.on_bad_image": "fail"}))
    resumed = raydet.train(toy(settings))
    assert differing(resumed.folder, raydet.train(toy(settings | {"name": "whole"})).folder) == []


def test_a_skipped_image_is_named_in_the_result_at_the_terminal_and_in_the_report(toy, shapes, capsys):
    result = raydet.train(toy(with_cut_images(shapes, "studio_train_007.png")))
    assert [Path(file).name for file in result.skipped_images] == ["studio_train_007.png"]
    assert "studio_train_007.png" in capsys.readouterr().out
    assert "studio_train_007.png" in Path(result.folder, "report.html").read_text()


@pytest.fixture(scope="module")
def skipped_on_two_ranks(workspace, shapes):
    """The workspace of a run with one cut image. `seen` has the images of each step."""
    with workspace() as tiny:
        settings = with_cut_images(shapes, "studio_train_007.png")
        train_on_ranks(tiny(TOY | settings | {"hooks": [hook("Watch", folder=os.path.abspath("seen"))]}), 2)
        return Path.cwd()


def test_a_skipped_image_is_replaced_alike_on_any_workers(skipped_on_two_ranks, toy, shapes):
    raydet.train(toy(with_cut_images(shapes, "studio_train_007.png") | {"hooks": [hook("Watch", folder="seen")]}))
    assert images_by_step("seen") == images_by_step(skipped_on_two_ranks / "seen")


def test_a_skipped_image_is_replaced_alike_after_a_kill(skipped_on_two_ranks, toy, shapes):
    kill = hook("Signal", step=6, marker=os.path.abspath("killed"))
    job = toy(with_cut_images(shapes, "studio_train_007.png") | {"checkpoint.every": 2, "hooks": [kill]})
    with pytest.raises(RuntimeError, match=r"terminated abruptly|by peer"):  # the other rank may notice it first
        train_on_ranks(job, 2)
    assert differing(skipped_on_two_ranks / "runs/run", train_on_ranks(job, 2)) == []


def test_too_many_bad_images_end_the_run_anyway(toy, shapes):
    with pytest.raises(InputError, match="2 of 12 training images cannot be read"):
        raydet.train(toy(with_cut_images(shapes, "studio_train_007.png", "studio_train_008.png")))


def test_a_folder_that_is_deleted_in_mid_run_is_saved_whole_again(toy, capsys):
    scores = [hook("Scores", by_step=[[2, 9], [6, 1]])]
    settings = {"evaluation": {"schedule": {"every": 2}, "best": {"metric": "score", "mode": "max"}}, "hooks": scores}
    whole = raydet.train(toy(settings | {"name": "whole"}))
    result = raydet.train(toy(settings | {"hooks": [*scores, {"target": f"{FAULTS}:MoveFolder", "step": 5}]}))
    assert "was deleted or moved" in capsys.readouterr().out
    assert set(os.listdir(whole.folder)) - set(os.listdir(result.folder)) <= {"log.txt", "tensorboard"}
    assert (result.best, Checkpoints(result.folder).newest_step()) == (whole.best, 8)
    assert raydet.evaluate(result.folder) == raydet.evaluate(whole.folder)


def test_a_resume_names_changed_weights_and_code_and_keeps_the_new_codes_numbers(tiny, shapes, trained, capsys):
    shutil.copytree(shapes, "data")
    shutil.copy(f"{trained.folder}/model_best.pth", "start.pth")
    code = "ALPHA = {}"
    Path("my_code.py").write_text(code.format(0.25))
    settings = {
        "data.train": [{"path": "data/studio_train.json"}],
        "model.weights": "start.pth",
        "imports": ["my_code"],
    }
    settings["python_path"] = [str(ROOT), "."]
    folder = interrupted(tiny, settings)
    (state,) = folder.glob("checkpoints/*/state.pt")
    assert set(torch.load(state)["ranks"][0]["model"][""]) == {"loss_normalizer"}  # not its thresholds or loss weights
    shutil.copy(f"{trained.folder}/model_final.pth", "start.pth")
    Path("my_code.py").write_text(code.format(0.5))
    raydet.train(tiny(settings))
    (warning,) = (line for line in capsys.readouterr().out.splitlines() if "have changed" in line)
    assert all(name in warning for name in ("my_code", "the starting weights"))
    del sys.modules["my_code"]


def test_a_mapper_that_blocks_is_named_and_the_run_restarts(toy, capsys):
    mapper = {"target": f"{FAULTS}:BlocksOnce", "marker": "blocked", "call": 14}
    whole = raydet.train(toy({"name": "whole", "data.mapper": mapper | {"call": -1}}))
    result = raydet.train(toy({"data.mapper": mapper, "scaling.timeout_minutes": 0.1}))
    assert re.search(
        r"Rank 0 has waited \d+ s in data \(.*faults\.py, line \d+\).*Restart 1 of 3",
        capsys.readouterr().out,
        re.DOTALL,
    )
    assert differing(whole.folder, result.folder) == []


@pytest.fixture
def outage(monkeypatch):
    """While it is set, file:// storage has lost its connection."""
    is_down, locate = threading.Event(), paths.locate

    def flaky(path):
        if is_down.is_set() and paths.is_remote(path):
            raise ConnectionResetError("Connection reset by peer")
        return locate(path)

    monkeypatch.setattr(paths, "locate", flaky)
    monkeypatch.setattr("raydet.store.writer._PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(faults.Outage, "is_down", is_down)
    return is_down


def test_training_goes_on_through_an_outage_of_the_storage_and_fails_whole_after_a_long_one(
    toy, tmp_path, outage, monkeypatch
):
    whole = raydet.train(toy({"name": "whole"}))
    settings = {"storage": f"file://{tmp_path}/bucket", "checkpoint.every": 1}
    brief = raydet.train(toy(settings | {"hooks": [{"target": f"{FAULTS}:Outage", "steps": [3, 7]}]}))
    assert (brief.step, differing(whole.folder, "bucket/run")) == (8, [])
    monkeypatch.setenv("RAYDET_RETRY_SECONDS", "1")
    with pytest.raises(TrainingError, match="has not answered for 1 s"):
        raydet.train(toy(settings | {"name": "long", "hooks": [{"target": f"{FAULTS}:Outage", "steps": [5, 99]}]}))
    outage.clear()
    paths.remove(f"file://{tmp_path}/bucket/.long.lock")  # or it takes 20 s to lapse
    raydet.train(toy(settings | {"name": "long"}))
    assert differing(whole.folder, "bucket/long") == []


def test_the_download_cache_notices_a_replaced_object_and_keeps_to_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDET_CACHE_GB", "3.5e-6")
    monkeypatch.setattr(downloads, "_IN_USE_SECONDS", 0)
    for name in "abcde":
        Path(name).write_text(name * 1000)
    first = downloads.local_copy(f"file://{tmp_path}/a")
    time.sleep(0.01)
    Path("a").write_text("A" * 1000)
    downloads.forget_checks()
    assert Path(downloads.local_copy(f"file://{tmp_path}/a")).read_text()[0] == "A"
    for name in "bcade":
        downloads.local_copy(f"file://{tmp_path}/{name}")
    assert sorted(os.listdir(Path(first).parent)) == ["a", "d", "e"]


def test_checking_a_yolo_set_in_a_bucket_keeps_no_copy_of_its_images(tmp_path):
    Path("images").mkdir()
    for number in range(100):
        Image.new("RGB", (64, 48)).save(f"images/{number}.png")
        Path(f"images/{number}.txt").write_text("0 0.5 0.5 0.5 0.5")
    Path("data.yaml").write_text("{train: images, names: [bolt]}")
    loaded = datasets.load(Data(train=[{"path": f"file://{tmp_path}/data.yaml"}]), DataRequirements(), thorough=True)
    assert loaded.train.objects.box.tolist() == [[16, 12, 32, 24]] * 100
    assert list(Path(".cache").rglob("*.png")) == []
