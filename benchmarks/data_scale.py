"""Time to the first batch, and memory for annotations, at COCO's size and at ten times that. Needs Linux.

Two workers with two loader processes each make one pass over every record, without decoding images. Memory is the
proportional set size (PSS) of all the processes, above that of the same pass over a set of 100 images.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

OBJECTS_PER_IMAGE = 860_000 / 118_000


def write_dataset(folder, images, polygons):
    """Every name is a link to one picture."""
    rng = np.random.default_rng(0)
    for number in range(images):
        if number % 50_000 == 0:
            Image.new("RGB", (640, 480)).save(picture := folder / f"{number}.jpg")
        else:
            os.link(picture, folder / f"{number}.jpg")
    outlines = [json.dumps([rng.uniform(0, 480, 2 * rng.integers(8, 50)).round(2).tolist()]) for _ in range(1000)]
    count = round(images * OBJECTS_PER_IMAGE)
    columns = zip(rng.integers(0, images, count).tolist(), rng.integers(1, 81, count).tolist(), strict=True)
    with (folder / "train.json").open("w") as file:
        listed = [{"id": number, "file_name": f"{number}.jpg", "width": 640, "height": 480} for number in range(images)]
        categories = [{"id": number, "name": f"class{number}"} for number in range(1, 81)]
        file.write(json.dumps({"images": listed, "categories": categories})[:-1] + ', "annotations": [')
        for number, (image, label) in enumerate(columns):
            mask = f'"segmentation": {outlines[number % 1000]}, ' * polygons
            box = f'"bbox": [{number % 400}.25, {number % 300}.5, 80.75, 60.5], "area": 4885.4, "iscrowd": 0'
            file.write(
                f'{"," * bool(number)}{{{mask}"id": {number + 1}, "image_id": {image}, "category_id": {label}, {box}}}'
            )
        file.write("]}")


def pss():
    """In MiB, of this process and all below it."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            total += process.memory_full_info().pss
        except psutil.Error:
            continue
    return total / 2**20


def count_objects(record):
    return {"objects": len(record["annotations"])}


def make_pass(batches, images, folder, rank):
    """Stops after the first batch, half a pass and a whole one, until the parent has measured."""
    steps = max(images // 128, 3)
    for step, _ in zip(range(steps), batches, strict=False):
        for stage, at in enumerate((0, steps // 2, steps - 1)):
            if step == at:
                Path(folder, f"at-{stage}-{rank}").touch()
                while not Path(folder, f"go-{stage}").exists():
                    time.sleep(0.05)


def stock_worker(rank, file, images, folder):
    from detectron2.data import build_detection_train_loader, get_detection_dataset_dicts
    from detectron2.data.datasets import register_coco_instances

    register_coco_instances("set", {}, file, os.path.dirname(file))
    loader = build_detection_train_loader(
        get_detection_dataset_dicts("set"),
        mapper=count_objects,
        total_batch_size=64,
        num_workers=2,
        aspect_ratio_grouping=False,
    )
    make_pass(iter(loader), images, folder, rank)


class Worker:
    def ready(self):
        import raydet.data.loader  # noqa: F401

    def run(self, datasets, rank, images, folder):
        from raydet.data.loader import TrainLoader

        make_pass(iter(TrainLoader(datasets.train, count_objects, 64, seed=rank, num_workers=2)), images, folder, rank)


def measure(kind, file, images, masks):
    """The clock starts once the libraries are imported, and for raydet once Ray is up."""
    import multiprocessing

    import detectron2.data  # noqa: F401

    from raydet.cluster import connect
    from raydet.data import datasets
    from raydet.data.requirements import DataRequirements
    from raydet.job.schema import Data

    with tempfile.TemporaryDirectory() as folder:
        if kind == "stock":
            np.int = int  # 0.6 still uses it, to print its table of classes
            start = time.perf_counter()
            for rank in range(2):
                multiprocessing.get_context("fork").Process(
                    target=stock_worker, args=(rank, file, images, folder)
                ).start()
        else:
            connect.before_importing_ray()
            import ray

            ray.init("local", include_dashboard=False, log_to_driver=False)
            workers = [ray.remote(Worker).remote() for _ in range(2)]
            ray.get([worker.ready.remote() for worker in workers])
            start = time.perf_counter()
            loaded = datasets.load(
                Data(train=[{"path": file}]), DataRequirements(("bbox", "segm") if masks else ("bbox",))
            )
            shared = ray.put(loaded)
            running = [worker.run.remote(shared, rank, images, folder) for rank, worker in enumerate(workers)]
        memory = []
        for stage in range(3):
            while len(list(Path(folder).glob(f"at-{stage}-*"))) < 2:
                time.sleep(0.02)
            seconds = time.perf_counter() - start if stage == 0 else seconds  # noqa: F821
            memory.append(pss())
            Path(folder, f"go-{stage}").touch()
        if kind == "stock":
            for child in multiprocessing.active_children():
                child.join()
        else:
            ray.get(running)
    print(json.dumps([seconds, memory]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*json.loads(options.measure))
    cases = [(100, True, ["stock", "raydet"]), (options.images, True, ["stock", "raydet"])]
    cases += [(options.images, False, ["raydet"]), (options.images * 10, False, ["raydet"])]
    floor = {}
    for images, polygons, kinds in cases:
        with tempfile.TemporaryDirectory() as folder:
            write_dataset(Path(folder), images, polygons)
            for kind in kinds:
                case = json.dumps([kind, f"{folder}/train.json", images, polygons])
                output = subprocess.run(
                    [sys.executable, __file__, "--measure", case], capture_output=True, text=True, check=True
                )
                seconds, memory = json.loads(output.stdout.splitlines()[-1])
                above = " / ".join(f"{value - floor.setdefault(kind, memory[-1]):,.0f}" for value in memory)
                what = f"{images:>9,} images, {'polygons' if polygons else 'boxes   '} {kind:6}"
                print(f"{what} first batch {seconds:5.1f} s; MiB at its start / middle / end: {above}", flush=True)


if __name__ == "__main__":
    main()
