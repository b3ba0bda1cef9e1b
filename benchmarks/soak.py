"""SIGKILLs a worker or the driver at random steps, and compares the final weights with an unbroken run's."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import common
import torch
from detectron2.engine import HookBase
from detectron2.utils import comm


class Killer(HookBase):
    """`kills` holds (step, victim), where a victim is a rank or `driver`. Each happens once."""

    def __init__(self, folder, kills):
        self._folder, self._kills = Path(folder), kills

    def after_step(self):
        for step, victim in self._kills:
            done = self._folder / f"killed-{step}"
            if (
                step == self.trainer.iter + 1
                and comm.get_rank() == (0 if victim == "driver" else victim)
                and not done.exists()
            ):
                done.touch()
                os.kill(int((self._folder / "pid").read_text()) if victim == "driver" else os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, steps, folder = random.Random(options.seed), 6 * options.kills, Path(tempfile.mkdtemp(prefix="raydet-soak-"))
    kills = [
        [6 * number + rng.randint(1, 4), rng.choice(["driver", *range(options.workers)])]
        for number in range(options.kills)
    ]
    settings = {
        "training": {"steps": steps, "batch_size": 6, "log_every": 1, "ema": 0.9},
        "evaluation.schedule": {"every": 25},
        "checkpoint.every": 4,
        "scaling": {"workers": options.workers, "cpus_per_worker": min(os.cpu_count() / options.workers - 0.01, 1)},
        "python_path": [str(Path(__file__).resolve().parent)],
        "data.limit": 24,
    }

    def train(name, **more):
        overrides = [f"{key}={json.dumps(value)}" for key, value in (settings | more).items()]
        with subprocess.Popen(
            [sys.executable, "-m", "raydet", "demo", f"name={name}", *overrides], cwd=folder
        ) as driver:
            (folder / "pid").write_text(str(driver.pid))
        return driver.returncode

    assert train("whole") == 0
    while status := train("broken", hooks=[{"target": "soak:Killer", "folder": str(folder), "kills": kills}]):
        assert status == -signal.SIGKILL, f"the command failed with status {status}"

    whole, broken = (torch.load(folder / "runs" / name / "model_final.pth")["model"] for name in ("whole", "broken"))
    logged = [json.loads(line)["step"] for line in (folder / "runs/broken/metrics.jsonl").read_text().splitlines()]
    checks = {
        f"{options.kills} kills, {sum(victim == 'driver' for _, victim in kills)} of the driver": len(
            list(folder.glob("killed-*"))
        )
        == options.kills,
        "the weights are bit-identical": all(torch.equal(whole[name], broken[name]) for name in whole),
        "metrics.jsonl has each step once": logged == list(range(1, steps + 1)),
        "wandb has one run id": len({file.name for file in folder.glob("runs/broken/wandb/*/*.wandb")}) == 1,
    }
    print(
        common.hardware(), *(f"{'ok' if passed else 'FAILED'}: {check}" for check, passed in checks.items()), sep="\n"
    )
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
