"""The restart policy, with no cluster."""

import pytest

from raydet import TrainingError
from raydet.engine.restarts import AttemptFailed, Failures, with_restarts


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


def test_a_failure_that_saves_the_same_step_again_is_restarted_only_so_often():
    said = []

    def attempt():
        raise AttemptFailed("The workers failed", "a fault that never passes")

    with pytest.raises(TrainingError, match="The workers failed 3 times in a row: a fault that never passes"):
        with_restarts(attempt, lambda: 2, 2, said.append)
    assert said == [f"The workers failed (a fault that never passes). Restart {count} of 2." for count in (1, 2)]


def test_any_other_error_is_not_tried_again():
    attempts = iter([KeyError("a mistake"), None])

    def attempt():
        raise next(attempts)

    with pytest.raises(KeyError):
        with_restarts(attempt, lambda: 0, 5, print)
