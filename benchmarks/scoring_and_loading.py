"""A whole evaluation, and the loader on large photographs, each beside stock detectron2's. Needs no Ray."""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
import warnings
from itertools import islice

import common
import torch
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from detectron2.evaluation import COCOEvaluator, inference_on_dataset

from raydet.data import metadata
from raydet.data.loader import TrainLoader
from raydet.engine.assembly import build_evaluator
from raydet.evaluation.truth_file import publish_truth
from raydet.inference.saved_run import SavedRun
from raydet.model import state
from raydet.model.speed import tuning
from raydet.run.resolve import Resolver
from raydet.store.weights import serialise

ROUNDS = 3


def evaluate(device, folder, kind):
    warnings.simplefilter("ignore")
    common.use_fork()
    run = SavedRun.open(folder)
    job, builder, datasets = run.for_scoring({"evaluation.precision": "fp32" if kind == "stock" else kind})
    (weights, _), (val,) = run.read_weights(None), datasets.val
    metadata.register(builder.data_metadata, datasets)
    if kind != "stock":
        tuning.keep_freed_memory()
        model = builder.ready_model(bytes(serialise(weights)), device, "fp32")
        start = time.perf_counter()
        ap = build_evaluator(job, builder, builder.config.traits, datasets.val)(model).scores.get("bbox/AP")
        return time.perf_counter() - start, ap
    model, (name,) = builder.build_model(device), builder.cfg.DATASETS.TEST
    state.load_weights(model, weights)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        publish_truth(val, name, scratch, shapes=False)
        start = time.perf_counter()
        scores = inference_on_dataset(model, build_detection_test_loader(builder.cfg, name), COCOEvaluator(name))
    return time.perf_counter() - start, scores.get("bbox", {}).get("AP")


def load(kind):
    settings = {"data": {"train": [{"path": str(common.DATA / "chess/valid")}]}, "training.batch_size": 4}
    settings |= {"model.overrides.INPUT.MAX_SIZE_TRAIN": 1333, "model.overrides.DATALOADER.NUM_WORKERS": 0}
    resolved = Resolver()(common.bccd_job("raydet/retinanet_r18", settings, side=480))
    builder = resolved.builder
    batches = iter(
        TrainLoader(resolved.datasets.train, builder.mapper(True), 4)
        if kind == "raydet"
        else build_detection_train_loader(builder.cfg)
    )
    next(batches)
    start = time.perf_counter()
    return sum(map(len, islice(batches, 14))) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run of jobs/bccd.yaml, so that there are real detections to score")
    run = parser.parse_args().run
    print(common.hardware())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    seconds, scores = {kind: [] for kind in ("stock", "fp32", tuning.choose_precision("auto", device))}, {}
    rates = {"stock": [], "raydet": []}
    torch.set_num_threads(1)
    for _ in range(ROUNDS):
        for kind, own in seconds.items():
            taken, scores[kind] = common.on_ranks(torch.cuda.device_count() or 2, evaluate, run, kind)[0]
            own.append(taken)
        for kind, own in rates.items():
            own.append(load(kind))
    for kind, own in seconds.items():
        ratio = statistics.median(seconds["stock"]) / statistics.median(own)
        print(f"evaluation, {kind}: {common.spread(own)} s, x{ratio:.2f}, AP {scores[kind]:.3f}")
    for kind, own in rates.items():
        ratio = statistics.median(own) / statistics.median(rates["stock"])
        print(f"loader, {kind}: {common.spread(own)} images a second, x{ratio:.2f}")


if __name__ == "__main__":
    main()
