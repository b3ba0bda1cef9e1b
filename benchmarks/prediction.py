"""Prediction with a trained run: `python benchmarks/prediction.py latency|snippet|scale RUN`.

latency: one image through DefaultPredictor, raydet.load_model and onnxruntime.
snippet: the AP of the manual's snippet, run by --python, on validation images of sizes that export did not see.
scale: --images small images through `--workers 2`, with a worker and then the driver killed.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from pathlib import Path

import common
import numpy as np
import psutil
import torch
from PIL import Image
from pyarrow import parquet
from pycocotools import mask as rle

import raydet
from raydet.evaluation.scoring import Detections
from raydet.evaluation.truth import coco_annotations
from raydet.inference.export.exporting import _onnx_runner, export
from raydet.inference.sources import open_model
from raydet.tasks.masks import MaskTask, as_text

RUN_SNIPPET = """
import glob, pickle
found = {}
for file in glob.glob("*.png"):
    own = found[file] = detect(file)
    size = Image.open(file).size[::-1]
    own["pasted"] = [np.packbits(paste(mask, box, *size)) for mask, box in zip(own.get("masks", ()), own["boxes"])]
pickle.dump(found, open("found.pickle", "wb"))
"""


def latency(run, options):
    from detectron2.config import get_cfg
    from detectron2.engine import DefaultPredictor

    cfg = get_cfg()
    cfg.merge_from_file(f"{run}/config.yaml")
    rgb = np.array(Image.open(open_model(run, None, print, for_scoring=True).datasets.val[0].records.file(0)))
    stock, ours, bgr = DefaultPredictor(cfg), raydet.load_model(run), rgb[..., ::-1].copy()
    onnx = _onnx_runner(Path(export(run, "export", "onnx", None, print)).read_bytes())
    sides = {"DefaultPredictor": lambda: stock(bgr), "load_model": lambda: ours(bgr), "onnxruntime": lambda: onnx(rgb)}
    times = {name: [] for name in sides}
    for _ in range(7):
        for name, call in sides.items():
            times[name].append(1000 * statistics.median(timeit.repeat(call, number=1, repeat=10)))
    for name, own in times.items():
        ratio = statistics.median(times["DefaultPredictor"]) / statistics.median(own)
        print(f"{name}: {common.spread(own)} ms, x{ratio:.2f}")


def snippet(run, options):
    import pickle

    export(run, "runs/demo/export", "onnx", None, print)  # where the snippet looks
    records = open_model(run, None, print, for_scoring=True).datasets.val[0].records
    rng, images, annotations = np.random.default_rng(0), [], coco_annotations(records, shapes=True)
    for index in range(len(records)):
        picture = Image.open(records.file(index)).convert("RGB")
        resized = picture.resize([round(side * rng.uniform(0.7, 1.3)) for side in picture.size])
        resized.save(f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "width": resized.width, "height": resized.height})
        scale = np.divide(resized.size, picture.size)
        for own in (own for own in annotations if own["image_id"] == index):
            own["bbox"], own["area"] = (own["bbox"] * np.tile(scale, 2)).tolist(), own["area"] * scale.prod()
            own["segmentation"] = [(np.reshape(part, (-1, 2)) * scale).ravel().tolist() for part in own["segmentation"]]
    categories = [{"id": label, "name": name} for label, name in enumerate(records.classes)]
    Path("val.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    overrides = {"data.val": [{"path": "val.json"}], "scaling.workers": 0}
    code = re.search(r"```python\n(.*?)```", (common.ROOT / "docs/export.md").read_text(), re.S)[1]
    subprocess.run([options.python, "-I", "-c", code + RUN_SNIPPET], check=True)
    opened, parts = open_model(run, None, print, overrides, for_scoring=True), []
    found, (val,) = pickle.loads(Path("found.pickle").read_bytes()), opened.datasets.val
    for index, size in enumerate(val.records.images.size.tolist()):
        own = found[Path(val.records.file(index)).name]
        corner, extent = own["boxes"][:, :2], own["boxes"][:, 2:] - own["boxes"][:, :2]
        planes = (np.unpackbits(bits, count=size[0] * size[1]).reshape(size) for bits in own["pasted"])
        rows = np.column_stack([np.full(len(corner), index), corner, extent, own["scores"], own["labels"]])
        parts.append(
            Detections(rows, {MaskTask(): [as_text(rle.encode(np.asfortranarray(plane))) for plane in planes]})
        )
    theirs, ours = opened.scoring_rules.scorer(val).score(Detections.join(parts)), raydet.evaluate(run, overrides)
    for name in (name for name in ours if name.endswith("/AP")):
        print(f"{name}: snippet {theirs[name]:.2f}, raydet eval {ours[name]:.2f}")


def family(process):
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def watch(command, until=lambda process: False):
    """Runs the command, and returns the peak of its processes' proportional memory in MiB."""
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None and not until(process):
        with suppress(psutil.Error):
            peak = max(peak, sum(member.memory_full_info().pss for member in family(process)) >> 20)
        time.sleep(2)
    for member in family(process):
        with suppress(psutil.Error):
            member.kill()
    return peak


def scale(run, options):
    records = open_model(run, None, print, for_scoring=True).datasets.val[0].records
    pictures = [Image.open(records.file(index)).convert("RGB").resize((96, 96)) for index in range(len(records))]
    for number in range(options.images):
        folder = Path("all", "tenth" if number < options.images // 10 else "rest")
        folder.mkdir(parents=True, exist_ok=True)
        pictures[number % len(pictures)].rotate(number // len(pictures) * 0.05).save(folder / f"{number:06}.jpg")
    predict, killed = [sys.executable, "-m", "raydet", "predict", run, "--no-draw", "--threshold", "0.3"], []

    def kill_a_worker_and_later_the_driver(process):
        share = 256 * len(list(Path("many/detections").glob("part*"))) / options.images
        if share > 0.2 and not killed:
            killed.append(next(member for member in family(process) if "MapWorker" in " ".join(member.cmdline())))
            killed[0].kill()
        return share > 0.6

    few = watch([*predict, "all/tenth", "--workers", "2", "--out", "few"])
    command = [*predict, "all", "--workers", "2", "--out", "many"]
    many = max(watch(command, kill_a_worker_and_later_the_driver), watch(command))
    subprocess.run([*predict, "all", "--out", "one"], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    expected, found = (
        json.loads(Path("one/detections.json").read_text()),
        parquet.read_table("many/detections").to_pylist(),
    )
    is_equal = len(found) == len(expected) and all(
        own.items() >= other.items() for own, other in zip(found, expected, strict=True)
    )
    print(
        f"{len(found):,} detections with {len(killed)} worker and the driver killed; equal to one process: {is_equal}"
    )
    print(f"peak MiB: {few:,} for a tenth of the images, {many:,} for all ({many / few - 1:+.0%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["latency", "snippet", "scale"])
    parser.add_argument("run", type=os.path.abspath)
    parser.add_argument("--python", default=sys.executable, help="one that has only onnxruntime, numpy and Pillow")
    parser.add_argument("--images", type=int, default=20_000)
    arguments = parser.parse_args()
    print(f"{common.hardware()}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        globals()[arguments.part](arguments.run, arguments)
