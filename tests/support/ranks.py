"""Real process groups without Ray. Forking them from a warm server makes them start in no time."""

import multiprocessing
import os
import pickle
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from datetime import timedelta

import cloudpickle
import torch
import torch.distributed as dist

from raydet.engine import control, session
from raydet.engine.control import Order
from raydet.job import targets
from raydet.run.earlier import EarlierRun
from raydet.run.resolve import Resolver
from raydet.run.start import start_run
from raydet.utils import private

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = ["raydet.engine.session", "torch.utils.tensorboard", "pyarrow.fs", "pytest", "transformers.modeling_utils"]
_CONTEXT.set_forkserver_preload(_PRELOADED)


def _enter(rank, size, file, call, gpus):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if gpus:
        # NCCL lets two ranks use one card if it takes them for two machines. They then talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl" if gpus else "gloo", f"file://{file}", timedelta(minutes=5), size, rank)
    private.set_local_process_group(dist.group.WORLD)
    outcome = pickle.loads(call)()
    dist.destroy_process_group()
    return outcome


def on_ranks(size, call, gpus=0):
    """What `call` returns on each rank. The first to fail takes the others with it, as under Ray Train."""
    earlier = set(multiprocessing.active_children())
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, _CONTEXT) as pool:
        arguments = size, f"{folder}/group", cloudpickle.dumps(call), gpus
        ranks = [pool.submit(_enter, rank, *arguments) for rank in range(size)]
        for rank in as_completed(ranks):
            if rank.exception():
                for process in set(multiprocessing.active_children()) - earlier:
                    process.kill()
                rank.result()
        return [rank.result() for rank in ranks]


class Link(control.Link):
    """Orders a stop that takes effect after the step `stop_at`."""

    def __init__(self, stop_at=None):
        self._stop_at, self._step = stop_at, 0

    def send(self, event):
        if event.kind == "start":
            self._step = event.step

    def order(self):
        self._step += 1
        return Order.STOP if self._step == self._stop_at else Order.NONE


def train_on_ranks(job, size, stop_at=None):
    """Trains or resumes a job, with loader processes, and returns its folder."""
    gpus = job.scaling.gpus_per_worker == 1
    train = training_of(job, size, stop_at)
    on_ranks(size, train, gpus)
    return job.folder


def training_of(job, size, stop_at=None):
    """Opens the run folder, and returns what each rank is to call."""
    job = job.model_copy(
        update={"scaling": job.scaling.model_copy(update={"workers": job.scaling.workers or (size, size)})}
    )
    resolved = Resolver()(job, EarlierRun.read(job.folder))
    spec = start_run(resolved)

    gpus = job.scaling.gpus_per_worker == 1

    def train():
        targets.import_project(job)
        device = torch.device("cuda", torch.cuda.current_device()) if gpus else torch.device("cpu")
        session.train(spec, resolved.datasets, device, Link(stop_at))

    return train
