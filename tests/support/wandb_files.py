"""Reads offline wandb runs back, with wandb's own inspector."""

import json
import subprocess
import sys
from pathlib import Path


def records(folder):
    found = []
    for file in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
        output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        found += [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return found


def runs(found):
    return [record["run"] for record in found if "run" in record]


def history(found):
    """One dict for each call of `log`. A nested value's keys are joined with dots."""
    return [record["history"]["item"] for record in found if "history" in record]


def media(folder, name):
    (file,) = Path(folder).glob(f"wandb/offline-run-*/files/{name}")
    return file
