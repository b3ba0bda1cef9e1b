"""Installs the conda-forge packages of environment.yml into a folder, with no need for conda.

Usage: python tools/create_env.py FOLDER    (needs py-rattler and PyYAML; the Makefile sees to that)
"""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import yaml
from rattler import VirtualPackage, VirtualPackageOverrides, install, solve


async def create(folder: str) -> None:
    environment = yaml.safe_load((Path(__file__).parent.parent / "environment.yml").read_text())
    specs = environment["dependencies"]
    if shutil.which("nvidia-smi") or os.environ.get("CONDA_OVERRIDE_CUDA"):
        specs = [spec.replace(" cpu*", " cuda*") for spec in specs]
    print(f"Installing into {folder}: {', '.join(specs)}", flush=True)
    packages = await solve(
        environment["channels"], specs, virtual_packages=VirtualPackage.detect(VirtualPackageOverrides.from_env())
    )
    await install(packages, Path(folder).resolve(), show_progress=sys.stdout.isatty())


if __name__ == "__main__":
    asyncio.run(create(sys.argv[1]))
