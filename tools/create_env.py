"""Installs the conda-forge packages of environment.yml into a folder, with no need for conda.

Usage: python tools/create_env.py FOLDER    (needs py-rattler and PyYAML; the Makefile sees to that)
"""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml
from rattler import VirtualPackage, VirtualPackageOverrides, install, solve


def wants_cuda() -> bool:
    """CUDA=yes or CUDA=no decides. Otherwise the driver must answer, and list a GPU."""
    if choice := os.environ.get("CUDA"):
        return choice.lower() not in ("no", "0", "false")
    if "CONDA_OVERRIDE_CUDA" in os.environ:
        return bool(os.environ["CONDA_OVERRIDE_CUDA"])
    if not shutil.which("nvidia-smi"):
        return False
    listed = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True)
    return listed.returncode == 0 and listed.stdout.startswith("GPU")


async def create(folder: str) -> None:
    environment = yaml.safe_load((Path(__file__).parent.parent / "environment.yml").read_text())
    specs = environment["dependencies"]
    if wants_cuda():
        specs = [spec.replace(" cpu*", " cuda*") for spec in specs]
    print(f"Installing into {folder}: {', '.join(specs)}", flush=True)
    packages = await solve(
        environment["channels"], specs, virtual_packages=VirtualPackage.detect(VirtualPackageOverrides.from_env())
    )
    await install(packages, Path(folder).resolve(), show_progress=sys.stdout.isatty())


if __name__ == "__main__":
    asyncio.run(create(sys.argv[1]))
    # rattler's threads can crash an interpreter that is shutting down, which would fail a finished install.
    os._exit(0)
