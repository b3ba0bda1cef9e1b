"""TensorBoard, MLflow, a user's own logger, and wandb's login."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raydet
from raydet import loggers
from raydet.run.resolve import Resolver
from raydet.run.start import start_run
from tests.support.jobs import ROOT, column, hook, tiny_job_file
from tests.support.servers import Trackers, serving


class Lines(raydet.Logger):
    def __init__(self, file):
        self._file = Path(file)

    def log_scalars(self, step, scalars):
        with self._file.open("a") as lines:
            print(step, scalars["total_loss"], file=lines)

    def finish(self, failed):
        raise KeyError("a mistake in a logger")


def command(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True, env=environment)


def test_tensorboard_and_mlflow_hold_each_scalar_once_after_a_kill_and_a_resume(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    client = MlflowClient(uri)
    client.search_experiments()  # making the database takes longer than the run's first steps
    killing = [hook("Pictures"), hook("Dawdle"), hook("Signal", step=7, marker="killed")]
    overrides = {"loggers": ["tensorboard", {"target": "mlflow", "tracking_uri": "sqlite:///mlflow.db"}]}
    overrides |= {"checkpoint.every": 4, "hooks": killing, "training.log_every": 1}
    file = tiny_job_file(shapes, tmp_path)
    assert command("raydet", "train", file, *(f"{k}={json.dumps(v)}" for k, v in overrides.items())).returncode == -9
    folder = raydet.train(raydet.load_job(file, overrides)).folder

    events = EventAccumulator(f"{folder}/tensorboard", purge_orphaned_data=False).Reload()
    (run,) = client.search_runs([client.get_experiment_by_name("raydet").experiment_id])
    for name in ("total_loss", "bbox/AP"):
        steps, values = zip(*column(folder, name).items(), strict=True)
        in_mlflow = sorted(client.get_metric_history(run.info.run_id, name), key=lambda point: point.step)
        for points in (events.Scalars(name), in_mlflow):
            assert tuple(point.step for point in points) == steps
            assert [point.value for point in points] == pytest.approx(values)
    assert (run.info.status, run.data.params["training.lr"]) == ("FINISHED", "0.003")
    assert "samples/1" in EventAccumulator(f"{folder}/tensorboard/images").Reload().Tags()["images"]


def test_a_users_logger_gets_every_row_and_cannot_end_the_run(tiny, capsys):
    sys.modules["my_loggers"] = sys.modules[__name__]
    result = raydet.train(tiny({"loggers": [{"target": "my_loggers:Lines", "file": "lines.txt"}]}))
    expected = [f"{step} {loss}" for step, loss in column(result.folder, "total_loss").items()]
    assert Path("lines.txt").read_text().splitlines() == expected
    assert "Lines failed (KeyError" in capsys.readouterr().out


def test_a_login_written_by_wandb_gives_online_mode(shapes, tmp_path, monkeypatch):
    key = "0123456789" * 4
    for name, value in {"HOME": tmp_path, "XDG_CONFIG_HOME": tmp_path / ".config", "WANDB_PROJECT": "cells"}.items():
        monkeypatch.setenv(name, str(value))
    with serving(Trackers) as server:
        assert command("wandb", "login", "--no-verify", "--host", f"http://{server.address}", key).returncode == 0
        done = command("raydet", "train", tiny_job_file(shapes, tmp_path), "wandb.mode=auto", "wandb.images=0")
    assert done.returncode == 0
    assert "offline" not in done.stdout and key not in done.stdout + done.stderr
    assert any(b"upsertBucket" in body and b'"cells"' in body for _, _, _, body in server.requests)
    assert {"file_stream", "config.yaml"} <= {Path(path).name for _, path, _, _ in server.requests}


def test_a_login_for_wandbs_own_service_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    script = (
        "from wandb.sdk.lib import wbauth; from raydet.loggers import wandb_run as ours\n"
        "import wandb; wbauth.write_netrc_auth(host=wandb.Settings().base_url, api_key='a' * 40); print(ours.api_key())"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == "a" * 40


def test_the_drivers_wandb_settings_travel_to_the_workers_without_its_key(tiny, monkeypatch):
    settings = {"WANDB_MODE": "offline", "WANDB_ENTITY": "lab", "WANDB_BASE_URL": "http://127.0.0.1:9"}
    for name, value in (settings | {"WANDB_API_KEY": "k" * 40, "WANDB_DIR": "/the/drivers"}).items():
        monkeypatch.setenv(name, value)
    resolved = Resolver()(tiny({"wandb.mode": "auto"}))
    spec = start_run(resolved)
    assert settings.items() <= spec.logins.environment.items()
    assert not {"WANDB_API_KEY", "WANDB_DIR"} & spec.logins.environment.keys()
    assert "k" * 40 not in repr(spec)


@pytest.mark.parametrize(
    ("variable", "uri", "store"),
    [
        (None, "sqlite:///{here}/mlflow.db", "{here}/mlflow.db"),
        ("sqlite:///logs/a.db", "sqlite:///{here}/logs/a.db", "{here}/logs/a.db"),
        ("mlruns", "{here}/mlruns", "{here}/mlruns"),
        ("http://host:5000", "http://host:5000", None),
        ("databricks", "databricks", None),
    ],
)
def test_workers_get_mlflows_store_by_its_whole_path(tiny, monkeypatch, tmp_path, variable, uri, store):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", variable or "")
    job = tiny({"loggers": ["mlflow"]})
    assert loggers.tracker_environment(job)["MLFLOW_TRACKING_URI"] == uri.format(here=tmp_path)
    assert loggers.stores_on_disk(job) == ([store.format(here=tmp_path)] if store else [])
