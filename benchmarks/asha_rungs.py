"""Sweeps the whole grid on circuits, and replays ASHA on its scores: what it would save, and what its pick would lose.

Training is deterministic, so a stopped trial scores as it does here.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from itertools import permutations

import common
import numpy as np

import raydet
from raydet.job import jobfile
from raydet.store.metrics import read_metrics


def replay(curves, rungs, reduction_factor=3):
    """The steps trained and the last score of the pick, for trials that run one after another, by Tune's rule."""
    seen, steps, finished = {rung: [] for rung in rungs}, 0, []
    for curve in curves:
        for rung in rungs:
            bar = np.percentile(seen[rung], 100 * (1 - 1 / reduction_factor)) if seen[rung] else -np.inf
            seen[rung].append(curve[rung])
            if curve[rung] < bar:
                steps += rung
                break
        else:
            steps += max(curve)
            finished.append(curve[max(curve)])
    return steps, max(finished)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("storage", nargs="?", help="by default a new temporary folder")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    storage = options.storage or tempfile.mkdtemp(prefix="raydet-benchmark-")
    job = jobfile.override(common.load_job("circuits-grid.yaml", {"storage": storage}), options.overrides)
    with contextlib.redirect_stdout(sys.stderr):
        sweep = raydet.sweep(job)
    print(common.hardware(), sweep.verdict.text, sep="\n")
    dense = [trial for trial in sweep.trials if trial.evaluations == 4]
    logs = [read_metrics(f"{sweep.folder}/{trial.name}") for trial in dense]
    curves = [{row["step"]: row["bbox/AP"] for row in log if "bbox/AP" in row} for log in logs]
    for trial, curve in zip(dense, curves, strict=True):
        print(trial.values, {step: round(score, 2) for step, score in curve.items()})
    quarter, half, late, last = curves[0]
    best = max(curve[last] for curve in curves)
    for rungs in ([quarter, half], [half], [half, late]):
        steps, picks = zip(*(replay(order, rungs) for order in permutations(curves)), strict=True)
        print(
            f"rungs {rungs}, over all orders of the trials: {statistics.mean(steps) / last / len(curves):.0%} of the "
            f"steps, the grid's pick in {picks.count(best) / len(picks):.0%}, "
            f"{best - statistics.mean(picks):.2f} AP lost"
        )


if __name__ == "__main__":
    main()
