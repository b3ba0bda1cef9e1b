"""What ASHA saves over the whole grid, what its pick loses, and how large the noise between seeds is."""

import argparse
import contextlib
import statistics
import sys
import tempfile

import common

import raydet


def sweep(storage, name, overrides):
    job = common.load_job("bccd-sweep.yaml", {"storage": storage, "name": name, **overrides})
    with contextlib.redirect_stdout(sys.stderr):
        return raydet.sweep(job)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("storage", nargs="?", help="by default a new temporary folder")
    storage = parser.parse_args().storage or tempfile.mkdtemp(prefix="raydet-benchmark-")
    grid, asha = sweep(storage, "grid", {"sweep.scheduler": "none"}), sweep(storage, "asha", {})
    seeds = sweep(storage, "seeds", {**grid.best.values, "sweep": {"space": {"seed": [1, 2]}, "scheduler": "none"}})
    print(common.hardware())
    steps = [result.steps_trained for result in (grid, asha)]
    for title, result, count in zip(("grid", "ASHA"), (grid, asha), steps, strict=True):
        print(
            f"{title}: {count} steps in {result.seconds:.0f} s; best AP {result.best.score:.2f} at {result.best.values}"
        )
    scores = [grid.best.score, *(trial.score for trial in seeds.trials)]
    print(f"ASHA used {steps[1] / steps[0]:.0%} of the steps and lost {grid.best.score - asha.best.score:.2f} AP")
    print(
        f"The best setting over three seeds: {common.spread(scores)}, standard deviation {statistics.stdev(scores):.2f}"
    )


if __name__ == "__main__":
    main()
