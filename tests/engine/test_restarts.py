"""The restart policy, with no cluster."""

import pytest

from raydet.engine.restarts import Failures


@pytest.mark.parametrize(
    ("saved_steps", "restarts"),
    [([0] * 9, 2), ([5] * 9, 2), ([5, 5, 9, 9, 9, 9], 4), ([5, 3, 5, 3], 2), (range(9), 9)],
)
def test_only_a_later_checkpoint_starts_the_count_again(saved_steps, restarts):
    failures, allowed = Failures(), []
    for step in saved_steps:
        failures = failures.after_another(step)
        allowed.append(failures.allow_restart(2))
    assert [*allowed, False].index(False) == restarts
