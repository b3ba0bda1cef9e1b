"""Runs on real Ray workers."""

import json
import os
from itertools import chain, repeat
from pathlib import Path
from types import SimpleNamespace

import pytest

import raydet
from raydet import InputError, TrainingError
from raydet.cluster.mailbox import RunState
from raydet.cluster.train import supervisor
from raydet.engine.control import Order
from raydet.install.installed import code_checksums
from raydet.store.metrics import read_metrics
from raydet.store.result import RunResult
from raydet.utils.background import Background
from tests.support import wandb_files
from tests.support.hooks import watched
from tests.support.jobs import ALL_FIVE, ROOT, column, differing, hook, rows
from tests.support.ranks import train_on_ranks

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.on_each_ray
def test_a_run_whose_worker_is_killed_ends_as_an_unbroken_one(tiny, tmp_path):
    training = {"steps": 12, "batch_size": 5, "log_every": 1}  # which two workers split unevenly
    overrides = {**ALL_FIVE, "training": training, "scaling.workers": 2, "checkpoint.every": 3}
    whole = train_on_ranks(tiny({**overrides, "name": "whole"}), 2)
    kill = hook("Signal", step=8, rank=1, marker=str(tmp_path / "killed"))
    result = raydet.train(tiny({**overrides, "hooks": [kill], "wandb.mode": "offline"}))
    assert Path("killed").exists()
    assert differing(whole, result.folder) == []
    assert [row["step"] for row in rows(result.folder)] == list(range(1, 13))
    assert column(result.folder, "total_val_loss") == column(whole, "total_val_loss")
    assert len({run["run_id"] for run in wandb_files.runs(wandb_files.records(result.folder))}) == 1


@pytest.fixture(scope="module")
def area_head(cluster, workspace):
    """A run of the example project, which has a head, a hook and an evaluator of its own."""
    overrides = ["training.steps=30", "training.batch_size=4", "data.limit=8", "wandb.mode=disabled"]
    with workspace(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETECTRON2_DATASETS", os.getcwd())
        result = raydet.train(raydet.load_job(ROOT / "examples/area_head/job.yaml", overrides))
        scores = raydet.evaluate(result.folder, ["scaling.workers=1"])
        found = raydet.load_model(result.folder)("demo/images/studio_val_000.png")["instances"]
    return SimpleNamespace(result=result, scores_on_one_worker=scores, found=found)


def test_a_projects_head_trains_on_two_workers(area_head):
    assert area_head.result.hardware["workers"] == 2
    assert area_head.result.metrics["loss_fill"] > 0


def test_a_projects_hook_runs_on_the_workers(area_head):
    assert list(column(area_head.result.folder, "fill_bias")) == list(range(3, 31, 3))


def test_what_a_projects_evaluator_prints_is_in_the_log(area_head):
    assert "Average Precision" in Path(area_head.result.folder, "log.txt").read_text()


def test_a_project_is_scored_alike_on_other_workers(area_head):
    assert area_head.scores_on_one_worker["bbox/AP"] == area_head.result.best.value > 0


def test_a_loaded_project_returns_its_own_fields(area_head):
    assert area_head.found.has("pred_fill")


def test_an_error_that_would_repeat_is_not_retried_and_a_worker_uses_its_cpus(toy, tmp_path):
    hooks = [hook("Watch", folder=str(tmp_path / "seen")), hook("Fail", step=2)]
    job = toy({"hooks": hooks, "scaling": {"workers": 1, "cpus_per_worker": 3}})
    with pytest.raises(TrainingError, match=r"a mistake in a hook.*hooks\.py, line"):
        raydet.train(job)
    assert [(line["step"], line["threads"]) for line in watched("seen")] == [(1, 3), (2, 3)]
    assert RunResult.read(job.folder).status == "failed"


def test_a_worker_that_dies_too_often_ends_the_run(toy):
    with pytest.raises(TrainingError, match="failed 1 time: rank 0 died"):
        raydet.train(toy({"hooks": [hook("Signal", step=1)], "scaling.workers": 1, "scaling.max_failures": 0}))


def test_only_missing_nodes_end_the_wait_for_room(toy, cluster, monkeypatch):
    monkeypatch.setattr(supervisor, "_SETTLE_SECONDS", 0.1)
    scaling = {"workers": 4, "cpus_per_worker": 1, "autoscaling": True, "timeout_minutes": 0.01}
    with pytest.raises(TrainingError, match="had no nodes for 4 workers"):
        raydet.train(toy({"scaling": scaling}))
    taken = cluster.util.placement_group([{"CPU": 3}])
    cluster.get(taken.ready())
    orders = chain([Order.NONE] * 20, repeat(Order.STOP))  # after three times the timeout
    monkeypatch.setattr(supervisor.Supervisor, "_state", lambda self, *events: RunState(next(orders)))
    with pytest.raises(KeyboardInterrupt):
        raydet.train(toy({"scaling": scaling | {"workers": 1}}))
    cluster.util.remove_placement_group(taken)


def test_more_workers_than_the_cluster_has_are_refused(tiny):
    with pytest.raises(InputError, match="there is room for 3"):
        raydet.train(tiny({"scaling.workers": 4}))


def test_an_elastic_run_starts_with_what_is_free_and_grows(toy, tmp_path, cluster, monkeypatch):
    monkeypatch.setattr(supervisor, "_LEAST_SECONDS_BEFORE_GROWING", 0)
    taken = cluster.util.placement_group([{"CPU": 2}])
    cluster.get(taken.ready())
    hooks = [hook("Watch", folder=str(tmp_path / "seen")), hook("Dawdle")]
    job = toy({"scaling.workers": [1, 2], "training.steps": 60, "checkpoint.every": 2, "hooks": hooks})
    running = Background(lambda: raydet.train(job))
    while not read_metrics(job.folder) and not running.wait(0.2):
        pass
    cluster.util.remove_placement_group(taken)
    assert running.result().hardware["workers"] == 2
    second = [json.loads(line)["step"] for line in Path("seen/1.jsonl").read_text().splitlines()]
    assert second[0] > 2
    assert sum(len(line["images"]) for line in watched("seen")) == 60 * 4  # no step was lost and done again


@pytest.mark.on_each_ray
def test_a_run_waits_its_turn_on_a_busy_cluster_also_when_another_job_takes_the_room_first(toy, cluster, monkeypatch):
    taken, start_workers = [], supervisor.WorkerGroup

    def start_too_late(*arguments):
        if not taken:
            taken.append(cluster.util.placement_group([{"CPU": 3}]))
            cluster.get(taken[0].ready())
        return start_workers(*arguments)

    def make_room_once_it_waits(self, text):
        assert "Waiting for room" in text
        monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "600")
        cluster.util.remove_placement_group(taken[0])

    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "1")
    monkeypatch.setattr(supervisor, "WorkerGroup", start_too_late)
    monkeypatch.setattr(supervisor.Supervisor, "_say", make_room_once_it_waits)
    assert raydet.train(toy({"scaling.workers": 1, "scaling.max_failures": 0})).status == "finished"


def test_a_worker_with_other_code_than_the_drivers_is_named(tiny, monkeypatch):
    monkeypatch.setitem(code_checksums(), "detectron2", "another")
    with pytest.raises(InputError, match=r"another detectron2 than the driver, in .* on the node"):
        raydet.train(tiny({"scaling.workers": 1}))
