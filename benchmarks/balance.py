"""What `sampling.balance` does to each source of circuits, when one of them is cut to a tenth, with paired seeds.

`python benchmarks/balance.py`. Finished runs in the storage folder are read and not trained again.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from common import DATA, hardware, load_job, mean_and_gain

import raydet

RULES = (False, True, "equal")
SOURCES = ("books", "papers", "web")  # by `dataset_id`


def write_cut(source, file):
    """The training set, with a seeded tenth of this source's images."""
    content = json.loads((DATA / "circuits/train.json").read_text())
    ids = [image["id"] for image in content["images"] if SOURCES[image["dataset_id"]] == source]
    dropped = set(np.random.default_rng(0).permutation(ids)[len(ids) // 10 :].tolist())
    content["images"] = [image for image in content["images"] if image["id"] not in dropped]
    content["annotations"] = [box for box in content["annotations"] if box["image_id"] not in dropped]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cut", choices=SOURCES, default="web")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--storage", default="runs/balance")
    options = parser.parse_args()
    file = Path(options.storage, f"cut-{options.cut}.json").absolute()
    write_cut(options.cut, file)
    settings = {"storage": options.storage, "data.train.0.path": str(file), "scaling.workers": 0, "sweep": None}
    results = {rule: {} for rule in RULES}
    for seed in options.seeds:
        for rule in RULES:
            own = {"name": f"{options.cut}-{rule}-{seed}", "seed": seed, "sampling.balance": rule}
            results[rule][seed] = raydet.train(load_job("circuits-grid.yaml", settings | own))
    print(hardware())
    print("| balance |", " | ".join(SOURCES), "| all |")
    for rule, runs in results.items():
        metrics = [*(f"bbox/APsource-{source}" for source in SOURCES), "bbox/AP"]
        print(f"| {rule} |", " | ".join(mean_and_gain(runs, results[False], metric) for metric in metrics), "|")


if __name__ == "__main__":
    main()
