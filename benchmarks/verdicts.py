"""How often a sweep's verdict is right, in simulated sweeps that go through the real budget, race and verdict.

`python benchmarks/verdicts.py [SWEEPS]` takes some minutes for the 1,000 that it does by default.
"""

import argparse
import math

import common  # noqa: F401 (it puts the tests on the path)

from tests.support.simulated_sweeps import NO_WINNER, ONE_AHEAD, World, outcomes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sweeps", type=int, nargs="?", default=1000)
sweeps = parser.parse_args().sweeps
WITH_A_WINNER = {
    "one of 12 is 2 ahead": (ONE_AHEAD, {}),
    "the same, 2 trials at a time": (ONE_AHEAD, {"concurrency": 2}),
    "the same, 8 trials at a time": (ONE_AHEAD, {"concurrency": 8}),
    "the same, with confirm 3 and no budget": (ONE_AHEAD, {"budgets": [math.inf], "confirms": [3]}),
    "the same, with luck on the images as large as the seeds'": (World(ONE_AHEAD.means, image_luck=1), {}),
    "one is 3 ahead": (World([30] * 11 + [33]), {}),
}
print("| sweep | the best is named | a false winner | a false bound | trainings |")
for name, (world, options) in (WITH_A_WINNER | NO_WINNER).items():
    is_the_headline = world is ONE_AHEAD and not options
    found = outcomes(world, 4 * sweeps if is_the_headline else sweeps, **options)
    named = f"{found['best named']:.1%}" if name in WITH_A_WINNER else ""
    errors = f"{found['false winner']:.1%} | {found['false bound']:.1%}"
    print(f"| {name} | {named} | {errors} | {found['trainings']:.1f} |", flush=True)
