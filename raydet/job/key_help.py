"""The default and the meaning of each key of the job file, for `raydet keys` and the manual's reference."""

import ast
import inspect
import json
from dataclasses import dataclass
from itertools import pairwise

from pydantic.fields import FieldInfo

from raydet.job import schema
from raydet.job.keys import fields_by_key


@dataclass(frozen=True)
class KeyHelp:
    """One dotted key. `default` is as a job file would have it, and is empty where the key is unset."""

    key: str
    default: str
    meaning: str


def key_help() -> list[KeyHelp]:
    """Every key that has a docstring in the schema. `data.val` and `data.test` have the keys of `data.train`."""
    meanings = _meanings()
    return [
        KeyHelp(key, _default(field), meanings[field])
        for key, field in fields_by_key()
        if field in meanings and not key.startswith(("data.val.", "data.test."))
    ]


def _meanings() -> dict[FieldInfo, str]:
    """The docstring under each field. pydantic can read these too, but only on import, which slows every command."""
    meanings = {}
    for section in ast.parse(inspect.getsource(schema)).body:
        if isinstance(section, ast.ClassDef):
            fields = getattr(schema, section.name).model_fields
            for statement, following in pairwise(section.body):
                match statement, following:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                        meanings[fields[name]] = " ".join(text.split())
    return meanings


def _default(field: FieldInfo) -> str:
    if field.is_required() or field.default in (None, (), {}):
        return ""
    return json.dumps(field.default, default=_target_name).replace('"', "")


def _target_name(target: schema.Target) -> str:
    return target.target
