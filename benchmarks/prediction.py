"""Prediction with a trained run: `python benchmarks/prediction.py latency|snippet|scale RUN...`.

latency: one image through DefaultPredictor, raydet.load_model, and the float and int8 exports in onnxruntime and
  OpenVINO, for all the runs in alternating rounds. The image is the first run's first validation image.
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
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import common
import numpy as np
import psutil
import torch
from PIL import Image
from pyarrow import parquet
from pycocotools import mask as rle

import raydet
from raydet.data.images.reading import picture_of
from raydet.evaluation.scoring import Detections
from raydet.evaluation.truth import coco_annotations
from raydet.inference.export.exporting import export
from raydet.inference.export.runners import onnx_runner
from raydet.inference.sources import open_model
from raydet.store.weights import weights_file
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


def openvino_runner(content):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # it is read on import
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    return core.compile_model(core.read_model(content), "CPU", settings | {"ENABLE_CPU_PINNING": False})


def ways_to_predict(run, rgb, options):
    """By name, a call that detects in the image. The exports say their AP as they are made."""
    from detectron2.config import get_cfg
    from detectron2.engine import DefaultPredictor

    bgr = rgb[..., ::-1].copy()
    ours = raydet.load_model(run, device="cpu")
    cfg = get_cfg()
    cfg.merge_from_file(f"{run}/config.yaml")
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", weights_file(run, None)])
    calls = {"DefaultPredictor": partial(DefaultPredictor(cfg), bgr), "load_model": partial(ours, bgr)}
    runtimes = {"onnxruntime": onnx_runner}
    if find_spec("openvino"):
        runtimes["OpenVINO"] = openvino_runner
    files = {"": export(run, "export", "onnx", None, print)}
    if not options.no_int8:
        try:
            files[" int8"] = export(run, "export", "onnx", None, print, int8=True)
        except raydet.RaydetError as error:
            print(f"no int8: {error}")
    for suffix, file in files.items():
        for name, runtime in runtimes.items():
            calls[name + suffix] = partial(runtime(Path(file).read_bytes()), rgb)
    return calls


def latency(runs, options):
    records = open_model(runs[0], None, print, for_scoring=True).datasets.val[0].records
    rgb = np.array(picture_of(records, 0))
    calls = {}
    for run in runs:
        print(run)
        calls |= {(run, way): call for way, call in ways_to_predict(run, rgb, options).items()}
    clock = time.process_time if options.cpu_time else time.perf_counter
    times = {key: [] for key in calls}
    for _ in range(options.rounds):
        for key, call in calls.items():
            times[key].append(1000 * statistics.median(timeit.repeat(call, timer=clock, number=1, repeat=5)))

    def speed(key, other):
        """Taken round by round, so that a slow spell of the machine cancels out."""
        return f"x{statistics.median(np.divide(times[other], times[key])):.2f}"

    for run in runs:
        print(f"\n{run}, on an image of {rgb.shape[1]}x{rgb.shape[0]}")
        for way in (way for its_run, way in calls if its_run == run):
            key = (run, way)
            parts = [f"{common.spread(times[key])} ms", f"{speed(key, (run, 'DefaultPredictor'))} DefaultPredictor"]
            if way.endswith(" int8"):
                parts.append(f"{speed(key, (run, way.removesuffix(' int8')))} float")
            if run != runs[0] and (runs[0], way) in times:
                parts.append(f"{speed(key, (runs[0], way))} the first run")
            print(f"  {way:17}{', '.join(parts)}")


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
    blocks = re.findall(r"```python\n(.*?)```", (common.ROOT / "docs/guides/export.md").read_text(), re.S)
    code = next(block for block in blocks if "InferenceSession" in block)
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
    parser.add_argument("runs", type=os.path.abspath, nargs="+")
    parser.add_argument("--rounds", type=int, default=7, help="for latency")
    parser.add_argument("--no-int8", action="store_true", help="for latency")
    parser.add_argument("--cpu-time", action="store_true", help="for latency on one thread of a busy machine")
    parser.add_argument("--python", default=sys.executable, help="one that has only what the snippet imports")
    parser.add_argument("--images", type=int, default=20_000)
    arguments = parser.parse_args()
    print(f"{common.hardware()}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if arguments.part == "latency":
            latency(arguments.runs, arguments)
        elif len(arguments.runs) > 1:
            parser.error(f"{arguments.part} takes one run")
        else:
            globals()[arguments.part](arguments.runs[0], arguments)
