"""BCCD, chess and fruits in one model, with and without the default that undeclared classes are unlabelled.

No image there shows another source's classes, so the default can only cost. `python benchmarks/three_sources.py`
"""

import argparse

from common import hardware, load_job, mean_and_range

import raydet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--storage", default="runs/three-sources")
options = parser.parse_args()
SOURCES = {"BCCD": "bccd", "chess": "chess", "fruits": "fruits-holdout"}


def scores(name, seed, overrides):
    settings = {"name": f"{name}-{seed}", "storage": options.storage, "seed": seed, "wandb.mode": "disabled"}
    settings |= {"scaling": {"workers": 0, "cpus_per_worker": options.threads}}
    job = load_job("three-sources.yaml", settings | overrides)
    result = raydet.train(job)
    return [result.metrics[f"{source}/bbox/AP"] for source in SOURCES.values()]


kinds = {"default": {}, "as-background": {f"data.train.{number}.unlabelled": [] for number in range(3)}}
table = {name: [scores(name, seed, overrides) for seed in options.seeds] for name, overrides in kinds.items()}
print(hardware())
print("| |", " | ".join(SOURCES), "|")
for name, by_seed in table.items():
    print(f"| {name} |", " | ".join(mean_and_range(source) for source in zip(*by_seed, strict=True)), "|")
