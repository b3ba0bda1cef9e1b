"""Finds Ray as `ray.init()` does.

In order: a connection that is there, RAY_ADDRESS, the cluster that `ray start` made this machine part of, a local Ray.
"""

import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tenacity

from raydet.cluster import ray_versions
from raydet.job.schema import Job
from raydet.utils import paths
from raydet.utils.background import blocking, handling
from raydet.utils.errors import InputError, one_line

_LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # the first means loopback only
_ANSWER_SECONDS = 10
_TRAIN = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "60",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


def use_our_train_settings() -> None:
    """Ray Train reads them from the process that starts a run."""
    for name, value in _TRAIN.items():
        os.environ.setdefault(name, value)


def before_importing_ray() -> None:
    """Sets what Ray reads from the environment, where the user has not."""
    settings: dict[str, str] = {}
    if will_be_local():
        settings |= _LOCAL | ray_versions.local_authentication()
    if not _is_a_ray_job():
        # Under `uv run`, Ray would upload the working folder, and build the workers an environment without detectron2.
        settings["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    use_our_train_settings()


def import_ray() -> Any:
    """Ray, with our settings, also where the user's program has imported it first."""
    before_importing_ray()
    import ray

    from raydet.cluster import private

    private.read_environment_again()
    return ray


def cluster_address() -> str | None:
    """Where `ray.init()` would connect to, or None if it would start a Ray. Ray is not imported for this."""
    address = os.environ.get("RAY_ADDRESS")
    if not address and _started_cluster_file().is_file():
        address = _started_cluster_file().read_text().strip()
    return address if address and address != "local" else None


def _started_cluster_file() -> Path:
    """`ray start` writes its cluster's address here, on the head and on every other node."""
    temporary = os.environ.get("RAY_TMPDIR", os.environ.get("TMPDIR", "/tmp"))
    return Path(temporary, "ray", "ray_current_cluster")


def is_outside_the_cluster() -> bool:
    """Whether RAY_ADDRESS is one that jobs are submitted to, as on a laptop."""
    return not _is_connected() and "://" in (cluster_address() or "")


def will_be_local() -> bool:
    """Whether `connected` would start a Ray of its own."""
    return not _is_connected() and cluster_address() is None


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _is_a_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def require_lasting_storage(job: Job) -> None:
    if _is_a_ray_job() and not paths.is_remote(job.storage) and "working_dir_files" in Path(job.storage).parts:
        raise InputError(
            "storage is inside the job's uploaded working directory, which Ray deletes afterwards. "
            "Add storage=s3://... or the path of a shared disk."
        )


@contextmanager
def connected() -> Iterator[None]:
    """Ends the connection afterwards only if it made it."""
    if _is_connected():
        use_our_train_settings()
        yield
        return
    if is_outside_the_cluster():
        raise InputError("RAY_ADDRESS names a cluster that this machine is not part of. Use `ray job submit` for it.")
    ray = import_ray()
    try:
        if address := cluster_address():
            _join(address)
        else:
            # Ray's processes inherit this, and so outlive a closed terminal or a SIGTERM for long enough to save.
            with handling([signal.SIGHUP], signal.SIG_IGN), blocking(signal.SIGTERM):
                ray.init("local", include_dashboard=False, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(f"Ray cannot be reached: {one_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _join(address: str) -> None:
    import ray

    if address != "auto":
        _require_running(address)
    shipped = {} if _is_a_ray_job() else {"py_modules": [str(Path(__file__).parent.parent)]}
    ray.init(runtime_env=shipped, logging_level=logging.WARNING)


def _require_running(address: str) -> None:
    """A cluster that has stopped leaves its address behind, and Ray would go on trying it for many minutes."""
    host, _, port = address.rpartition(":")
    retrying = tenacity.Retrying(stop=tenacity.stop_after_delay(_ANSWER_SECONDS), wait=tenacity.wait_fixed(0.5))
    with suppress(tenacity.RetryError):  # it is asked again, since it may be starting
        return retrying(socket.create_connection, (host.strip("[]"), int(port)), _ANSWER_SECONDS).close()
    origin = "RAY_ADDRESS" if os.environ.get("RAY_ADDRESS") else f"{_started_cluster_file()}, from `ray start`,"
    raise ConnectionError(
        f"{origin} names the cluster at {address}, which does not answer. "
        "Start it again, or set RAY_ADDRESS=local to use this machine alone."
    )
