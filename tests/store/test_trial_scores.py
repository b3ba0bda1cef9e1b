import json

import pytest

from raydet.store.history import add_takeover
from raydet.store.result import BestScore, RunResult
from raydet.store.sweep import SweepResult, Trial, read_scores


def scored_trial(tmp_path, logged, best, takeovers=(), mode="max"):
    """`logged` has the scores by step, `best` is the run's own, and a takeover is (step reached, step taken over)."""
    trial, folder = Trial("trial-000", {"training.lr": 0.2}, "key", status="finished"), tmp_path / "trial-000"
    RunResult(str(folder), "finished", step=40, best=BestScore(best[0], "bbox/AP", best[1])).write()
    rows = [{"step": step, "bbox/AP": score} for step, score in logged.items()]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for reached, step in takeovers:
        add_takeover(str(folder), reached, step, "trial-001", {"training.lr": 0.1}, trial.values)
    read_scores(trial, SweepResult(str(tmp_path), "bbox/AP", mode, {}))
    return trial


@pytest.mark.parametrize(
    ("takeovers", "expected"),
    [
        ([], (10, 50)),
        ([(5, 5)], (10, 50)),
        ([(10, 10)], (30, 30)),  # the score of that step was taken before the takeover
        ([(5, 5), (30, 30)], (40, 20)),
        ([(40, 40)], (None, None)),
    ],
)
def test_a_trial_has_only_the_scores_that_its_last_values_earned(tmp_path, takeovers, expected):
    trial = scored_trial(tmp_path, {10: 50, 20: None, 30: 30, 40: 20}, (10, 50), takeovers)
    assert (trial.best_step, trial.score) == expected


def test_a_trial_that_was_moved_back_loses_the_scores_of_the_steps_that_it_took_again(tmp_path):
    trial = scored_trial(tmp_path, {10: 5, 20: 25, 30: 15, 40: 20}, (20, 50), [(30, 10)])
    assert (trial.best_step, trial.score) == (20, 25)


def test_the_lowest_score_since_a_takeover_counts_where_lower_is_better(tmp_path):
    trial = scored_trial(tmp_path, {10: 1, 20: 4, 30: 3, 40: 5}, (10, 1), [(10, 10)], mode="min")
    assert (trial.best_step, trial.score) == (30, 3)
