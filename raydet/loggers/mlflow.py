"""An MLflow run. It needs the extra: pip install 'raydet[mlflow]'."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from more_itertools import batched

from raydet.job.schema import flatten
from raydet.job.targets import blame
from raydet.loggers.base import Logger, Picture, RunInfo
from raydet.utils.errors import InputError

_SERVERS = ("http://", "https://", "databricks", "postgresql", "mysql", "mssql")


class MlflowLogger(Logger):
    """MLflow cannot forget a point, so a step that a resumed run repeats keeps the value that it had first."""

    def __init__(self, tracking_uri: str | None = None, experiment: str | None = None) -> None:
        if not find_spec("mlflow"):
            raise InputError("loggers: mlflow is not installed. Run: pip install 'raydet[mlflow]'")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._uri = tracking_uri
        self._experiment = str(experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "raydet")

    @property
    def uri(self) -> str:
        """The tracking address. A store on disk has its whole path, as workers start in another folder."""
        from mlflow import get_tracking_uri

        uri = self._uri or get_tracking_uri()
        prefix, path = _split(uri)
        return prefix + os.path.abspath(path) if path else uri

    @property
    def store_on_disk(self) -> str | None:
        """The file or folder that it logs to, unless that is a server."""
        return _split(self.uri)[1]

    def require_accepted(self) -> None:
        """Refuses an address that MLflow cannot open, or a deleted experiment. A server is not asked."""
        from mlflow import MlflowClient

        if self.uri.startswith(_SERVERS):
            return
        with blame(f"loggers: MLflow refuses the tracking_uri {self.uri}"):
            client = MlflowClient(self.uri)
            # It is made here, since its artifacts go into the working folder of the process that makes it.
            experiment = client.get_experiment(_experiment_named(client, self._experiment))
        if experiment.lifecycle_stage != "active":
            raise InputError(f"loggers: MLflow's experiment '{self._experiment}' is deleted. Name another.")

    def start(self, run: RunInfo) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = self._client = MlflowClient(self.uri)
        experiment = _experiment_named(client, self._experiment)
        self._logged: set[tuple[str, int]] = set()
        if earlier := client.search_runs([experiment], f"tags.raydet_id = '{run.id}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
            for key in earlier[0].data.metrics:
                self._logged |= {(key, point.step) for point in client.get_metric_history(self._id, key)}
        else:
            self._id = client.create_run(experiment, tags={"raydet_id": run.id}, run_name=run.name).info.run_id
            settings = {_key(key): str(value)[:6000] for key, value in flatten(dict(run.config)).items()}
            for some in batched(settings.items(), 100):
                client.log_batch(self._id, params=[Param(*pair) for pair in some])
        for step, scalars in run.history.items():  # whatever a killed attempt had not sent yet
            self.log_scalars(step, scalars)
        self._logged |= {(_key(name), run.step) for name in run.history.get(run.step, {})}

    def log_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = time.time_ns() // 10**6
        points = [Metric(_key(name), value, now, step) for name, value in scalars.items()]
        for some in batched((point for point in points if (point.key, step) not in self._logged), 1000):
            self._client.log_batch(self._id, metrics=list(some))

    def log_images(self, step: int, key: str, pictures: Sequence[Picture]) -> None:
        for number, picture in enumerate(pictures):
            self._client.log_image(self._id, picture.pixels, f"{_key(key)}/{step:08}-{number}.png")

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


def _split(uri: str) -> tuple[str, str | None]:
    """What comes before the path of a store on disk, and that path. Any other address has none."""
    if found := re.fullmatch(r"(sqlite[+\w]*:///|file:(?://)?|)([^:]+)", uri):
        return found[1], None if uri.startswith(_SERVERS) else found[2]
    return "", None


def _experiment_named(client: Any, name: str) -> str:
    """Its id. Trials that start together all try to create it, and only one succeeds."""
    from mlflow.exceptions import MlflowException

    if not client.get_experiment_by_name(name):
        try:
            client.create_experiment(name)
        except MlflowException:
            if not client.get_experiment_by_name(name):
                raise
    return str(client.get_experiment_by_name(name).experiment_id)


def _key(name: str) -> str:
    """MLflow refuses other characters, and names that read as another path. They are spelled as their code."""
    return re.sub(r"[^\w\-./ ]|^/|/$|(?<=/)[/.]|^\.", lambda found: f"_{ord(found[0]):x}_", name)[:250]
