"""The dotted keys of the job file, and what the schema says about each."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from raydet.job.roles import TRAINING, OnResume, Role
from raydet.job.schema import Job


def fields_by_key(model: type[BaseModel] = Job, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every field under its dotted key, without list positions. A section comes before its keys."""
    for name, field in model.model_fields.items():
        yield prefix + name, field
        pending: list[Any] = [field.annotation]
        while pending:
            kind = pending.pop()
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from fields_by_key(kind, f"{prefix}{name}.")
            pending += get_args(kind)


@cache
def known_keys() -> list[str]:
    """Every dotted key of the job file."""
    return [key for key, _ in fields_by_key()]


@cache
def stated_roles() -> dict[str, Role]:
    """Those that the schema states, by key."""
    return {key: role for key, field in fields_by_key() for role in field.metadata if isinstance(role, Role)}


def roles_of(key: str) -> list[Role]:
    """The role of a key, which may have list positions. For a section without one, the roles of the keys in it."""
    key, stated = re.sub(r"\.\d+", "", key), stated_roles()
    around = [name for name in stated if f"{key}.".startswith(f"{name}.")]
    if around:
        return [stated[max(around, key=len)]]
    inside = [role for name, role in stated.items() if name.startswith(f"{key}.")]
    return inside or [TRAINING]  # an unknown key is refused when the job is checked


def keys_that(test: Callable[[Role], bool]) -> list[str]:
    """The keys whose stated role passes the test."""
    return [key for key, role in stated_roles().items() if test(role)]


def only_watches(key: str) -> bool:
    """Whether jobs that differ in this key alone can share one training."""
    return all(role.only_watches for role in roles_of(key))


def decides_data(key: str) -> bool:
    """Whether the key can change the classes, or which images are in which set."""
    return any(role.decides_data for role in roles_of(key))


def fixed_settings(job: Job) -> dict[str, Any]:
    """The values that a resumed run may not change, by key, without secrets."""
    settings, fixed = job.without_secrets(), {}
    for key in keys_that(lambda role: role.on_resume == OnResume.FIXED):
        section, _, name = key.rpartition(".")
        fixed[key] = (settings[section] if section else settings).get(name)
    return fixed


def fixed_defaults() -> dict[str, Any]:
    """What a run had for such a key, if it was stored before the key existed."""
    return fixed_settings(Job.model_validate({"model": {"config": ""}}))
