"""The usual spellings of a split's name."""

import re

_SPELLINGS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval"),
    "test": ("test", "testing"),
    "trainval": ("trainval",),
}
_SPLITS = {spelling: split for split, spellings in _SPELLINGS.items() for spelling in spellings}


def split_named(name: str) -> str | None:
    """`train`, `val`, `test` or `trainval`, if the whole name is one of their spellings, in any case."""
    return _SPLITS.get(name.strip().lower())


def split_in(path: str) -> str | None:
    """The split that a relative path speaks of, as in `instances_val2017.json`. The file's name comes first."""
    for part in reversed(path.split("/")):
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", re.sub(r"train[_-]?val(id)?(?![a-z])", "trainval", part, flags=re.I))
        if split := next(filter(None, map(split_named, words)), None):
            return split
    return None


def same_split(wanted: str, names: list[str]) -> str | None:
    """The one of `names` that is `wanted`, or else another spelling of it."""
    key = split_named(wanted) or wanted.lower()
    return (
        wanted
        if wanted in names
        else next((name for name in names if (split_named(name) or name.lower()) == key), None)
    )
