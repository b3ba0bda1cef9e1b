"""What must hold on a GPU. Each test also runs on CPUs, so that its logic is checked where there is none."""

import math
from pathlib import Path

import pytest
import torch

import raydet
from raydet.inference.export.exporting import export
from raydet.job import jobfile
from tests.support.hooks import watched
from tests.support.jobs import ALL_FIVE, column, hook, weights
from tests.support.ranks import train_on_ranks


@pytest.mark.parametrize(
    ("preset", "precision"),
    [("retinanet_r18", "fp16"), ("aligned_r18", "bf16"), ("rotated_r18", "bf16"), ("mask_rcnn_r18", "bf16")],
)
def test_mixed_precision_learns(tiny, gpus, preset, precision):
    settings = {"model.config": f"raydet/{preset}", "scaling.gpus_per_worker": gpus, "validation_loss.every": 2}
    training = {"steps": 60 if gpus else 12, "batch_size": 2, "precision": precision, "ema": 0.9}
    training |= {"optimizer": "sgd", "lr": 0.02} if precision == "fp16" else {}
    result = raydet.train(tiny({**settings, "training": training, "model.overrides.INPUT.MIN_SIZE_TRAIN": 64}))
    first, *_, last = column(result.folder, "total_val_loss").values()
    assert (result.hardware["device"] != "CPU", result.hardware["precision"]) == (bool(gpus), precision)
    assert math.isfinite(last) and last < first


def test_a_resumed_run_ends_near_an_unbroken_one_and_exports(tiny, gpus, shapes, tmp_path):
    """A GPU's kernels add in no fixed order, so there it is near, and on a CPU equal."""
    training = {"steps": 40, "batch_size": 4, "lr": 0.005, "precision": "fp32"}
    job = tiny({"scaling.gpus_per_worker": gpus, "training": training, "validation_loss.every": 40})
    whole = raydet.train(jobfile.override(job, {"name": "whole"}))
    with pytest.raises(KeyError, match="a mistake in a hook"):
        raydet.train(jobfile.override(job, {"hooks": [hook("Fail", step=38)]}))
    resumed = raydet.train(job)
    assert resumed.metrics["total_val_loss"] == pytest.approx(whole.metrics["total_val_loss"], rel=0.1 * gpus, abs=0)
    assert weights(resumed.folder).keys() == weights(whole.folder).keys()
    model = raydet.load_model(resumed.folder, device="cuda" if gpus else "cpu")
    assert model(shapes / "images/studio_val_000.png")["instances"].scores.is_cuda == bool(gpus)
    assert Path(export(resumed.folder, "export", "onnx", None, print)).stat().st_size


def test_a_compiled_run_has_the_first_loss_of_an_uncompiled_one(tiny, gpus):
    settings = {"scaling.gpus_per_worker": gpus, "training.log_every": 1, "model.overrides.INPUT.MIN_SIZE_TRAIN": 128}
    plain = raydet.train(tiny(settings | {"name": "plain"}))
    compiled = raydet.train(tiny(settings | {"training.compile": bool(gpus) or "aot_eager"}))
    assert column(compiled.folder, "total_loss")[1] == pytest.approx(column(plain.folder, "total_loss")[1], rel=0.02)


def test_ray_workers_share_sizes_and_score_as_one_process_does(cluster, scoring, gpus, tmp_path):
    """On GPUs this is NCCL, between two of them if there are two."""
    workers = min(torch.cuda.device_count(), 2) if gpus else 2
    scaling = {"workers": workers, "gpus_per_worker": gpus, "cpus_per_worker": 0.5}
    result = raydet.train(
        scoring({**ALL_FIVE, "scaling": scaling, "hooks": [hook("Watch", folder=str(tmp_path / "seen"))]})
    )
    sizes = {}
    for line in watched("seen"):
        sizes.setdefault(line["step"], set()).update(map(tuple, line["sizes"]))
    assert ({len(own) for own in sizes.values()}, result.hardware["workers"]) == ({1}, workers)
    assert len(set().union(*sizes.values())) > 1
    assert all(map(math.isfinite, column(result.folder, "total_val_loss").values()))
    scores = raydet.evaluate(result.folder, {"scaling.workers": 0}, "final")
    assert scores["bbox/AP"] == pytest.approx(result.metrics["bbox/AP"], abs=0.5)
    assert scores["bbox/AP"] > 1


@pytest.mark.parametrize("preset", ["retinanet_r18", "mask_rcnn_r18"])
def test_two_ranks_resume_with_the_losses_of_an_unbroken_run(tiny, gpus, preset):
    """On a GPU this is DDP over NCCL, even if the ranks must share one card."""
    settings = {**ALL_FIVE, "model.config": f"raydet/{preset}", "scaling.gpus_per_worker": gpus}
    settings |= {"training.precision": "fp32"}
    whole = train_on_ranks(tiny(settings | {"name": "whole"}), 2)
    train_on_ranks(tiny(settings), 2, stop_at=3)
    resumed = train_on_ranks(tiny(settings), 2)
    for name in ("total_loss", "total_val_loss"):
        assert column(resumed, name) == pytest.approx(column(whole, name), rel=0.1 * gpus, abs=0)
