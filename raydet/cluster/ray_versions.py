"""What depends on Ray's version. docs/reference/clusters.md has it as a table.

Elsewhere raydet uses only what Ray 2.52 has, and so does without `Result.return_value`.
"""

import sys
from functools import cache
from importlib import metadata
from typing import Any

from packaging.version import Version

from raydet.job.schema import Scaling
from raydet.utils.errors import InputError

# The first version that has each.
LABEL_SELECTOR = (2, 53)
PREEMPTION_NOTICES = (2, 58)
TOKEN_BY_DEFAULT = (2, 59)


@cache
def installed() -> Version:
    """The version of this environment's Ray, which is also that of any cluster that it can join."""
    return Version(metadata.version("ray"))


def has(feature: tuple[int, int]) -> bool:
    """Whether this Ray has one of the features above."""
    return installed().release >= feature


def require_features(scaling: Scaling) -> None:
    """Refuses a job that needs what this Ray lacks."""
    if scaling.label_selector and not has(LABEL_SELECTOR):
        first = ".".join(map(str, LABEL_SELECTOR))
        raise InputError(
            f"scaling.label_selector needs Ray {first} or later, and this is Ray {installed()}.\n"
            "Choose the nodes with scaling.accelerator_type or scaling.resources, or upgrade the cluster."
        )


def local_authentication() -> dict[str, str]:
    """The environment that makes a local Ray ask for a token. Ray reads it once, as it is imported."""
    if has(TOKEN_BY_DEFAULT) or "ray" in sys.modules:
        return {}
    return {"RAY_AUTH_MODE": "token"}


def no_retries() -> Any:
    """A `FailureConfig` under which Ray Train never starts workers a second time."""
    import ray.train

    limits: dict[str, Any] = {"max_failures": 0, "controller_failure_limit": 0}
    if has(PREEMPTION_NOTICES):
        limits["max_preemption_failures"] = 0
    return ray.train.FailureConfig(**limits)


def is_preempted() -> bool:
    """Whether a worker's node is about to go. All workers call this together. An older Ray never tells."""
    if not has(PREEMPTION_NOTICES):
        return False
    from ray.train import get_preemption_info

    return get_preemption_info() is not None
