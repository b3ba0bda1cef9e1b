"""The dotted keys of the job file, and what the schema says about each."""

import re
from collections.abc import Callable, Iterator
from functools import cache, reduce
from operator import getitem
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from raydet.job.roles import TRAINING, Role, blocks_resume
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
    return _values(job.without_secrets(), keys_that(blocks_resume))


def free_settings(job: Job) -> dict[str, Any]:
    """The other values that can make another run. The scored sets count by their checksums, and are not among them."""
    free = keys_that(lambda role: not blocks_resume(role) and (role.can_be_swept or role.only_watches))
    with_defaults = Job(**job.without_secrets()).model_dump(mode="json")
    return _values(with_defaults, [key for key in free if not f"{key}.".startswith(("data.val.", "data.test."))])


def _values(tree: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    """Less the keys of a list's entries, which the list itself holds."""
    values = {}
    for key in keys:
        *sections, name = key.split(".")
        section = reduce(getitem, sections, tree)
        if isinstance(section, dict):
            values[key] = section.get(name)
    return values


@cache
def fixed_defaults() -> dict[str, Any]:
    """What a run had for such a key, if it was stored before the key existed."""
    return fixed_settings(Job.model_validate({"model": {"config": ""}}))
