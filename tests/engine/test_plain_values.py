"""What a project's trainer keeps in its attributes comes back the same from a checkpoint."""

from collections import defaultdict, deque

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raydet.engine.project.plain_values import as_plain, restored
from raydet.store.weights import deserialise, serialise

_NUMBERS = st.lists(st.integers(-9, 9), max_size=3)
_LEAVES = st.one_of(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(max_size=3),
    *(_NUMBERS.map(kind) for kind in (torch.tensor, np.array, set)),
)
_VALUES = st.recursive(
    _LEAVES,
    lambda values: st.one_of(
        *(st.lists(values, max_size=3).map(kind) for kind in (list, tuple, lambda items: deque(items, 5))),
        st.dictionaries(st.integers() | st.text(max_size=2), values, max_size=3),
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None)
@given(_VALUES)
def test_a_value_comes_back_from_a_checkpoint_with_its_types(value):
    saved = deserialise(serialise({"value": as_plain(value)}))["value"]
    back = restored(saved)
    assert _described(back) == _described(value)


def _described(value):
    if isinstance(value, dict):
        return {key: _described(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), list(map(_described, value))
    return value if isinstance(value, set) else repr(value)


def test_tensors_and_dicts_are_filled_in_place():
    weight = torch.nn.Parameter(torch.zeros(2))
    present = defaultdict(int, weight=weight, stale=1)
    back = restored({"weight": torch.ones(2), "count": 3}, present)
    assert back["weight"] is weight and weight.tolist() == [1, 1]
    assert ("stale" in back, back["count"], back["new"]) == (False, 3, 0)
