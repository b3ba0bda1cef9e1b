"""What each Ray Train worker runs: it joins the process group, checks what it can see, and calls the engine."""

import gc
import ipaddress
import os
import pickle
import socket
import sys
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from functools import cache
from importlib import import_module
from itertools import count
from typing import TYPE_CHECKING, Any

import psutil
import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero

from raydet.cluster.mailbox import POLL_SECONDS, Turn, WorkerLink
from raydet.cluster.train.task import DriversCode, Task
from raydet.engine.control import Kind, Link
from raydet.install.installed import code_checksums, folder_of
from raydet.job import targets
from raydet.job.schema import Job
from raydet.utils import downloads, paths, watchdog
from raydet.utils.errors import InputError, RaydetError, one_line, would_repeat
from raydet.utils.imports import without_collection
from raydet.utils.secrets import redact

if TYPE_CHECKING:
    import torch

    from raydet.data.datasets import Datasets
    from raydet.engine.spec import RunSpec

_IMAGES_LOOKED_FOR = 16
_WAIT_FOR_A_TRIAL_SECONDS = 30


def run_tasks(task: Task, group: str) -> None:
    """Does the task, and in a sweep those that follow it. worker_group.py has the protocol."""
    rank = ray.train.get_context().get_world_rank()
    for number in count():
        outcome = _serve(task, rank)
        if rank == 0:
            ray.get(task.mailbox.set_outcome.remote((group, number), outcome))
        if not task.keeps_workers(outcome) or not (following := _next_task(task.mailbox, (group, number), rank)):
            break
        task = following
    import torch.distributed as dist

    dist.destroy_process_group()


def _require_the_drivers_code(code: DriversCode) -> None:
    for package, checksum in code_checksums().items():
        if checksum != code.checksums[package]:
            found = f"another {package} than the driver, in {folder_of(package)}" if checksum else f"no {package}"
            raise InputError(f"There is {found} on {_node()}. Submit the job as `raydet runtime-env` says.")


@cache
def _import_engine() -> None:
    with without_collection():
        import raydet.engine.session  # noqa: F401

        gc.freeze()  # nor later, when a collection would also copy their pages into each loader process


def _next_task(mailbox: Any, turn: Turn, rank: int) -> Task | None:
    import torch

    from raydet.utils import distributed

    gc.collect()  # the trainer and its hooks refer to each other
    torch.cuda.empty_cache()
    deadline = time.monotonic() + _WAIT_FOR_A_TRIAL_SECONDS
    while rank == 0 and not ray.get(mailbox.has_offer.remote(turn)) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS / 4)
    distributed.from_rank_zero(None)
    following = ray.get(mailbox.offer_task.remote(turn, None))
    distributed.from_all_ranks(None)
    if rank == 0 and following:
        mailbox.forget_task.remote(turn)
    return following  # type: ignore[no-any-return]


def _serve(task: Task, rank: int) -> Any:
    link = WorkerLink(task.mailbox, task.job.name, rank == 0, (lambda *_: None) if task.is_trial else report_in_place)
    try:
        spec = load_for(task.job, task.code, ray.get(task.spec))
        device = join_workers(task.job, link)
        return work(task.kind, spec, ray.get(task.datasets), device, link)
    except Exception as error:
        print(redact(traceback.format_exc()), end="", file=sys.stderr)
        if fatal := as_fatal(error, rank):
            with suppress(ray.exceptions.RayError):
                ray.get(task.mailbox.end_attempt.remote(task.job.name, fatal))
        raise RuntimeError(one_line(error)) from None  # its own class could make the controller import torch
    finally:
        link.close()
        # Or the room that this worker is about to free would look like a new node.
        with suppress(ray.exceptions.RayError):
            ray.get(task.mailbox.end_attempt.remote(task.job.name))


def report_in_place(metrics: dict[str, Any], checkpoint: str | None) -> None:
    """Ray Train hears where a finished checkpoint is, and copies nothing."""
    api: Any = ray.train  # mypy sees Train V1
    system, path = paths.locate(checkpoint or "/")
    finished = api.Checkpoint(path, system) if checkpoint else None
    api.report(metrics, finished, checkpoint_upload_mode=api.CheckpointUploadMode.NO_UPLOAD)


def as_fatal(error: Exception, rank: int) -> RaydetError | None:
    """The error for the user, if another attempt would only repeat it. A lost peer or a network fault may not."""
    return None if isinstance(error, ray.exceptions.RayError) else would_repeat(error, rank)


def import_project(job: Job, python_path: tuple[str, ...]) -> None:
    """`python_path` is relative to this process's copy of the working directory."""
    sys.path += [folder for folder in map(os.path.abspath, python_path) if folder not in sys.path]
    targets.import_project(job)
    # One of these may register a set as it is imported, which detectron2 refuses once the run serves that name.
    for module in job.user_modules:
        with suppress(Exception):  # a worker need not have them all, and whatever calls one reports its fault
            import_module(module)


def load_for(job: Job, code: DriversCode, pickled: bytes) -> Any:
    """Every worker's first step: unpickles what may refer to the engine and to the job's own modules."""
    # Before anything is imported, since other code may fail in any way, or quietly compute something else.
    _require_the_drivers_code(code)
    _import_engine()
    try:
        import_project(job, code.python_path)
        return pickle.loads(pickled)
    except (InputError, ImportError) as error:
        raise InputError(f"On {_node()}: {error}. Send your code with `ray job submit --working-dir .`") from None


def join_workers(job: Job, link: Link) -> "torch.device":
    """Readies this process and its process groups, and returns its device."""
    import torch

    from raydet.model.speed import gpu, tuning

    torch.set_num_threads(max(int(job.scaling.cpus_per_worker), 1))
    tuning.keep_freed_memory()
    device = torch.device("cpu")
    if job.scaling.gpus_per_worker:
        from ray.train.torch import get_device

        for note in gpu.check_builds(1, has_gpu=True):
            link.say(note)
        device = get_device()
        torch.cuda.set_device(device)
    timeout = timedelta(minutes=job.scaling.timeout_minutes)
    if not torch.distributed.is_initialized():  # a user's TorchTrainer has done so already
        _join_process_group("nccl" if device.type == "cuda" else "gloo", timeout)
    _make_other_groups(timeout)
    return device


def work(kind: Kind, spec: "RunSpec", datasets: "Datasets", device: "torch.device", link: Link) -> Any:
    """Trains or evaluates. Returns the run's status, or on rank 0 the scores."""
    from raydet.engine import assembly, session
    from raydet.reporting.logs import library_logs

    job = spec.job
    os.environ.update(spec.logins.environment)
    downloads.forget_checks()
    _require_shared_files(job.folder if kind == "train" else None, spec.run_id, datasets)
    if kind == "train":
        _require_shared_trackers(job)

    def restart(text: str) -> None:
        link.alert(f"{text}, so the workers restart.")
        os._exit(1)  # the blocked thread cannot be interrupted

    rank, timeout_seconds = ray.train.get_context().get_world_rank(), job.scaling.timeout_minutes * 60
    with library_logs(), watchdog.watching(rank, timeout_seconds, link.alert, restart):
        if kind == "train":
            return session.train(spec, datasets, device, link)
        return assembly.evaluate(spec, datasets, device)


def _node() -> str:
    return f"the node {socket.gethostname()} ({ray.util.get_node_ip_address()})"


def _require_shared_files(folder: str | None, run_id: str, datasets: "Datasets") -> None:
    from raydet.data.readers.labelme import unpack_images
    from raydet.store.run import ResolvedRun

    unpack_images(datasets.embedded_images)
    if folder and getattr(ResolvedRun.read(folder), "id", None) != run_id:
        raise InputError(
            f"{folder} is not visible on {_node()}. Set `storage` to a bucket or a disk that all nodes share."
        )
    for records in (datasets.train, *(val.records for val in datasets.val)):
        for index in range(0, len(records), len(records) // _IMAGES_LOOKED_FOR + 1):
            if not paths.is_file(file := records.file(index)):
                raise InputError(
                    f"{file} is not visible on {_node()}. Keep the images in a bucket or on a shared disk."
                )


def _require_shared_trackers(job: Job) -> None:
    """Or rank 0 would make a store of its own, which goes with its node."""
    from raydet.loggers import stores_on_disk

    for store in stores_on_disk(job):
        if not os.path.exists(store):
            raise InputError(
                f"{store} is not visible on {_node()}. Set MLflow's tracking_uri to a server or a shared disk."
            )


def _join_process_group(backend: str, timeout: timedelta) -> None:
    """The rendezvous listens on the node's own address alone, so a local run stays on loopback."""
    import torch.distributed as dist

    context, address = ray.train.get_context(), ray.util.get_node_ip_address()
    rank, size = context.get_world_rank(), context.get_world_size()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if ipaddress.ip_address(address).is_loopback:  # on a cluster, NCCL knows the fastest network itself
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    listener = socket.create_server((address, 0)) if rank == 0 else None
    host, port = broadcast_from_rank_zero(listener.getsockname()[:2] if listener else ())
    store = dist.TCPStore(
        host, port, size, rank == 0, timeout, master_listen_fd=listener.detach() if listener else None
    )
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


@cache
def _make_other_groups(timeout: timedelta) -> None:
    """One for small messages, and detectron2's group of the workers on this node."""
    import torch.distributed as dist

    from raydet.utils import distributed, private

    distributed.cpu_group(timeout)
    nodes = distributed.from_all_ranks(ray.train.get_context().get_node_rank())
    by_node = [[rank for rank, its_node in enumerate(nodes) if its_node == node] for node in sorted(set(nodes))]
    private.set_local_process_group(dist.new_subgroups_by_enumeration(by_node, timeout)[0])
