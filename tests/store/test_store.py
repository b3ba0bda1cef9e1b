import csv
import json
import pickle
import time
from pathlib import Path

import filelock
import pytest
import torch

from raydet import InputError
from raydet.store.checkpoints import Checkpoints
from raydet.store.lock import Lease, LeaseLost, exclusive
from raydet.store.metrics import MetricsLog
from raydet.store.result import RunResult
from raydet.store.sweep import SweepResult, Trial


@pytest.fixture(params=["", "file://"], ids=["path", "uri"])
def checkpoints(request, tmp_path):
    store = Checkpoints(f"{request.param}{tmp_path}/run")
    for step in (5, 10, 15):
        store.write(step, {"value": torch.tensor(step)}, keep=2)
    return store


def test_only_the_newest_checkpoints_are_kept(checkpoints):
    assert [int(checkpoints.read(name)["value"]) for name in checkpoints.names()] == [15, 10]
    assert len(list(Path("run/checkpoints").iterdir())) == 2


@pytest.mark.parametrize("file", ["state.pt", "manifest.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before_with_a_warning(checkpoints, file):
    newest, earlier = checkpoints.names()
    Path("run/checkpoints", newest, file).write_bytes(b"{ cut off")
    warnings = []
    assert checkpoints.newest_sound(warnings.append) == earlier
    assert newest in warnings[0]
    checkpoints.write(12, {}, keep=2)
    assert checkpoints.names()[1:] == [earlier]


def test_a_run_with_no_sound_checkpoint_left_is_not_started_over_in_silence(checkpoints):
    for file in Path("run").glob("*/*/state.pt"):
        file.unlink()
    with pytest.raises(InputError, match="--fresh"):
        checkpoints.newest_sound(print)


def test_a_checkpoint_without_its_manifest_does_not_exist(checkpoints):
    Path("run/checkpoints", checkpoints.names()[0], "manifest.json").unlink()
    assert checkpoints.newest_step() == 10


def test_loading_a_checkpoint_runs_no_pickled_code(checkpoints):
    class Trap:
        def __reduce__(self):
            return Path("ran").touch, ()

    checkpoints.write(20, {"value": Trap()}, keep=2)
    with pytest.raises(pickle.UnpicklingError):
        checkpoints.read(checkpoints.names()[0])
    assert not Path("ran").exists()


def test_a_file_from_a_later_release_asks_for_an_upgrade(tmp_path):
    Path("result.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(InputError, match="Upgrade raydet"):
        RunResult.read(str(tmp_path))


def test_metrics_after_the_checkpoint_are_dropped_and_no_step_appears_twice(tmp_path):
    Path("metrics.jsonl").write_text('{"step": 10, "a": 1}\n{"step": 15, "a": 2}\n')
    log = MetricsLog(str(tmp_path), 10)
    log.add({"step": 10, "b": float("nan")})
    assert log.content() == b'{"step": 10, "a": 1, "b": null}\n'


def test_a_second_writer_is_refused_until_the_first_is_done(tmp_path):
    with exclusive(f"{tmp_path}/run"), pytest.raises(InputError, match="Another command"), exclusive(f"{tmp_path}/run"):
        pass
    with exclusive(f"{tmp_path}/run"):
        pass


def test_a_lease_is_refused_while_it_is_renewed_and_taken_over_once_it_is_not(tmp_path):
    path = f"file://{tmp_path}/lease"
    Path("lease").write_text("a holder that has died")
    holder = Lease(path, renew_seconds=0.05)
    holder.acquire()
    with pytest.raises(filelock.Timeout):
        Lease(path, renew_seconds=2).acquire()
    with pytest.raises(LeaseLost):
        for _ in range(1000):
            Path("lease").write_text("someone who took it over")
            time.sleep(0.02)
            holder.check()
    holder.release()
    assert Path("lease").exists()


def test_a_spreadsheet_gets_text_and_numbers_and_no_formula(tmp_path):
    names = ["=1+1", "<script>alert(1)</script>", "[red]", "红细胞"]
    trials = [Trial(f"t{n}", {"class": name}, "", "failed", name, score=-1.5) for n, name in enumerate(names)]
    sweep = SweepResult(str(tmp_path), "bbox/AP", "max", {}, trials=trials)
    sweep.write()
    with open("trials.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["class"] for row in rows] == [row["reason"] for row in rows] == ["'=1+1", *names[1:]]
    assert rows[0]["score"] == "-1.5"
    assert SweepResult.read(str(tmp_path)) == sweep
