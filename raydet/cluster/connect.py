"""Finds Ray as Ray's own tools do: an existing `ray.init`, then RAY_ADDRESS or the job's cluster, else a local one."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raydet.job.schema import Job
from raydet.utils import paths
from raydet.utils.background import blocking, handling
from raydet.utils.errors import InputError, one_line

_LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # the first means loopback only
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
    for name, value in _LOCAL.items() if will_be_local() else ():
        os.environ.setdefault(name, value)
    use_our_train_settings()


def will_be_local() -> bool:
    return not os.environ.get("RAY_ADDRESS") and not ("ray" in sys.modules and sys.modules["ray"].is_initialized())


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
    before_importing_ray()
    import ray

    if ray.is_initialized():
        yield
        return
    if os.environ.get("RAY_ADDRESS", "").startswith(("http", "ray://")):
        raise InputError("RAY_ADDRESS names a cluster that this machine is not part of. Use `ray job submit` for it.")
    try:
        if will_be_local():
            # Ray's processes inherit this, and so outlive a closed terminal or a SIGTERM for long enough to save.
            with handling([signal.SIGHUP], signal.SIG_IGN), blocking(signal.SIGTERM):
                ray.init("local", include_dashboard=False, logging_level=logging.WARNING)
        else:
            shipped = {} if _is_a_ray_job() else {"py_modules": [str(Path(__file__).parent.parent)]}
            ray.init(runtime_env=shipped, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Ray cannot be reached: {one_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()
