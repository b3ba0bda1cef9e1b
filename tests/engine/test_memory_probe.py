"""What `accumulate: auto` tries before the first step. test_pretend_gpu.py has whole runs on a device with a size."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from detectron2.utils import comm

from raydet.engine import assembly, micro_batches
from raydet.run.start import resolve_job, start_run
from tests.support.ranks import on_ranks


def measuring(job, before_the_backbone):
    """What each rank calls. It returns the images that the rank then takes at once."""
    resolved = resolve_job(job)
    spec = start_run(resolved)
    datasets = resolved.datasets

    def measure():
        trainer, found = assembly.build_trainer(spec, datasets, torch.device("cpu"))
        model = getattr(trainer.model, "module", trainer.model)
        model.backbone.register_forward_pre_hook(lambda module, inputs: before_the_backbone(inputs[0]))
        found.measure(print)
        return found.largest

    return measure


@pytest.mark.parametrize("norm", ["SyncBN", "naiveSyncBN", ""])
def test_ranks_agree_when_one_runs_out_before_a_collective(tiny, norm):
    def smaller_gpu(images):
        if rank_of_this_process == [1] and len(images) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        dist.all_reduce(torch.ones(1))  # as a project's own layer may

    def on_each_rank():
        rank_of_this_process.append(comm.get_rank())
        return measure(), comm.all_gather(comm.get_rank())

    rank_of_this_process = []
    job = tiny({"model.overrides.MODEL.FPN.NORM": norm, "scaling.workers": 2})
    measure = measuring(job, smaller_gpu)
    assert on_ranks(2, on_each_rank) == [(1, [0, 1])] * 2
    assert json.loads(Path(job.folder, "memory.json").read_text())["images"] == 1


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
        "GET was unable to find an engine to execute this computation",
    ],
)
def test_cublas_and_cudnn_running_out_count_too(tiny, message):
    def small_gpu(images):
        if len(images) > 2:
            raise RuntimeError(message)

    assert measuring(tiny(), small_gpu)() == 2


def test_another_error_is_not_taken_for_a_lack_of_memory(tiny):
    def broken(images):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(RuntimeError, match="illegal"):
        measuring(tiny(), broken)()


def test_the_probe_sees_what_augment_makes_of_an_image(tiny):
    heights = []
    enlarging = {"target": "Resize", "shape": [256, 256]}
    measuring(tiny({"augment": [enlarging]}), lambda images: heights.append(images.shape[2]))()
    assert heights == [256]


def test_room_is_left_for_nccl(tiny):
    measure = measuring(tiny({"scaling.workers": 2}), lambda images: None)

    def spare_bytes():
        asked = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(micro_batches.MicroBatches, "_try_pass", lambda self, batch, spare: asked.append(spare))
            patch.setattr(micro_batches, "_uses_nccl", lambda: True)
            measure()
        return asked

    assert on_ranks(2, spare_bytes) == [[2**29]] * 2
