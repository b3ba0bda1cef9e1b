"""What the benchmarks share. None of it needs Ray."""

import json
import os
import platform
import re
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

ROOT = Path(__file__).resolve().parent.parent
# docs/benchmarks/index.md says how to fill this folder. The default is where the project's CI keeps it.
DATA = Path(os.environ.get("RAYDET_DATA", ROOT.parent / "shared" / "data")).absolute()
sys.path.insert(0, str(ROOT))  # so that they also run where raydet is not installed


def hardware():
    from raydet.utils import private

    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    kind = f"{torch.backends.cpu.get_cpu_capability()}, {'with' if private.cpu_has_bf16() else 'no'} bf16"
    return f"{os.cpu_count()} cores of {model[1] if model else platform.machine()} ({kind}), torch {torch.__version__}"


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def mean_and_range(scores):
    return f"{statistics.mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})"


def mean_and_gain(runs, plain, metric):
    """The mean of `runs`, and their paired gain over `plain` with its 95% interval. Both are results by seed."""
    from scipy.stats import ttest_rel

    scores, base = ([side[seed].metrics[metric] for seed in runs] for side in (runs, plain))
    mean = statistics.mean(scores)
    if runs is plain or len(scores) < 2:
        return f"{mean:.1f}"
    low, high = ttest_rel(scores, base).confidence_interval()
    return f"{mean:.1f}, {mean - statistics.mean(base):+.1f} ({low:.1f} to {high:.1f})"


def load_job(name, overrides=()):
    """A file of benchmarks/jobs, with its datasets taken from `DATA`."""
    from raydet.job import jobfile

    job = jobfile.load_job(ROOT / "benchmarks/jobs" / name)
    moved = {}
    for role in ("train", "val"):
        for number, dataset in enumerate(getattr(job.data, role)):
            for key in ("path", "images"):
                if place := getattr(dataset, key):
                    moved[f"data.{role}.{number}.{key}"] = str(DATA / place.rpartition("datasets/")[2])
    return jobfile.override(job, moved | dict(overrides))


def write_coco(file, images, classes):
    """Each of `images` is its file's name, its height, its width and a list of (label, box)."""
    listed, annotations = [], []
    for number, (name, height, width, objects) in enumerate(images):
        listed.append({"id": number, "file_name": name, "height": height, "width": width})
        for label, box in objects:
            place = {"image_id": number, "category_id": label, "bbox": list(map(float, box))}
            annotations.append({"id": len(annotations), **place})
    categories = [{"id": number, "name": name} for number, name in enumerate(classes)]
    file.write_text(json.dumps({"images": listed, "annotations": annotations, "categories": categories}))


def preset_at(preset, side):
    """A job's `model`: the preset, with one short side for training and scoring."""
    return {"config": f"raydet/{preset}", "overrides": {"INPUT.MIN_SIZE_TRAIN": side, "INPUT.MIN_SIZE_TEST": side}}


def bccd_job(config, overrides=(), side=240):
    """BCCD at one size, with nothing downloaded."""
    from raydet.job import jobfile
    from raydet.job.schema import Job

    sets = {role: [{"path": str(DATA / "bccd"), "split": role}] for role in ("train", "val")}
    # Without pretrained weights, the zoo's frozen norms need unit pixels and a small rate to stay finite.
    settings = {"INPUT.MIN_SIZE_TRAIN": side, "INPUT.MIN_SIZE_TEST": side, "MODEL.PIXEL_STD": [57.4] * 3}
    job = Job(model={"config": config, "weights": "none", "overrides": settings}, data=sets, wandb={"mode": "disabled"})
    return jobfile.override(job, {"storage": tempfile.mkdtemp(prefix="raydet-benchmark-"), **dict(overrides)})


def _enter(rank, size, folder, call, arguments):
    from raydet.utils import private

    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(rank)
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // size, 1))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl" if on_gpu else "gloo", f"file://{folder}/group", rank=rank, world_size=size)
    private.set_local_process_group(dist.group.WORLD)
    outcome = call(torch.device("cuda", rank) if on_gpu else torch.device("cpu"), *arguments)
    Path(folder, f"{rank}.json").write_text(json.dumps(outcome))
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(size, call, *arguments):
    """What `call(device, *arguments)` returns in each of `size` new processes, which share the cores evenly."""
    torch.multiprocessing.get_context("forkserver").set_forkserver_preload(["raydet.engine.session", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_enter, (size, folder, call, arguments), size, start_method="forkserver")
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(size)]


def use_fork():
    """Loader processes fork, as they do under train_net.py on Linux."""
    torch.multiprocessing.set_start_method("fork", force=True)
