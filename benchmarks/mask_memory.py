"""Peak memory of `raydet predict` with masks, on twelve photos of 12 megapixels: `python benchmarks/mask_memory.py`."""

import os
import resource
import subprocess
import sys
import tempfile

from common import DATA, hardware
from PIL import Image

print(hardware())
with tempfile.TemporaryDirectory() as folder:
    os.mkdir(f"{folder}/photos")
    for file in sorted(DATA.glob("fruits_nuts/images/*.jpg"))[:12]:
        Image.open(file).resize((4000, 3000)).save(f"{folder}/photos/{file.name}")
    with open(f"{folder}/job.yaml", "w") as job:
        job.write("model: {config: raydet/mask_rcnn_r18}\ndata: {classes: [date, fig, hazelnut]}\n")
    # With no threshold, an untrained head gives every image its full 100 masks, which is the worst case.
    command = [sys.executable, "-m", "raydet", "predict", "job.yaml", "photos", "--threshold", "0"]
    subprocess.run(command, cwd=folder, check=True)
print(f"Peak memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 10**6:.2f} GB")
