"""What each Ray Train worker runs: it joins the process group, checks what it can see, and calls the engine."""

import gc
import os
import pickle
import socket
import sys
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero

from raydet.cluster.mailbox import POLL_SECONDS, WorkerLink
from raydet.cluster.ticket import Ticket
from raydet.job import targets
from raydet.tracking.events import Event
from raydet.utils import downloads, paths, watchdog
from raydet.utils.errors import InputError, RaydetError, one_line, would_repeat
from raydet.utils.imports import without_collection

_IMAGES_LOOKED_FOR = 16
_WAIT_FOR_A_TRIAL_SECONDS = 30


def run_worker(config: dict[str, Ticket]) -> Any:
    with without_collection():
        import torch.distributed as dist

        import raydet.engine.session  # noqa: F401

        gc.freeze()  # nor later, when a collection would also copy their pages into each loader process

    ticket: Ticket | None = config["ticket"]
    rank = ray.train.get_context().get_world_rank()
    while ticket:
        outcome = _serve(ticket, rank)
        stays = ticket.keeps_workers and outcome in ("finished", "stopped")
        ticket = _next_ticket(ticket, rank, outcome) if stays else None
    dist.destroy_process_group()
    return outcome


def _next_ticket(done: Ticket, rank: int, outcome: str) -> Ticket | None:
    """crew.py has the protocol."""
    import torch

    from raydet.utils import distributed

    mailbox, name = done.mailbox, done.job.name
    gc.collect()  # the trainer and its hooks refer to each other
    torch.cuda.empty_cache()
    following = None
    if rank == 0:
        ray.get(mailbox.put.remote(name, "outcome", outcome))
        deadline = time.monotonic() + _WAIT_FOR_A_TRIAL_SECONDS
        while ray.get(mailbox.get.remote(name, "next")) is None and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 4)
        following = ray.get(mailbox.offer.remote(name, "next", False))
    following = distributed.from_rank_zero(following)
    return ray.get(mailbox.get.remote(following, "ticket")) if following else None


def _serve(ticket: Ticket, rank: int) -> Any:
    link = WorkerLink(ticket.mailbox, ticket.job.name, rank == 0)
    try:
        return _work(ticket, link)
    except Exception as error:
        traceback.print_exc()
        if fatal := as_fatal(error, rank):
            with suppress(ray.exceptions.RayError):
                ray.get(ticket.mailbox.put.remote(ticket.job.name, "error", fatal))
        raise RuntimeError(one_line(error)) from None  # its own class could make the controller import torch
    finally:
        link.close()
        # Or the room that this worker is about to free would look like a new node.
        with suppress(ray.exceptions.RayError):
            ray.get(ticket.mailbox.put.remote(ticket.job.name, "started", False))


def as_fatal(error: Exception, rank: int) -> RaydetError | None:
    """The error for the user, if another attempt would only repeat it. A lost peer or a network fault may not."""
    return None if isinstance(error, ray.exceptions.RayError) else would_repeat(error, rank)


def _work(ticket: Ticket, link: WorkerLink) -> Any:
    import torch

    from raydet.engine import assembly, session
    from raydet.model import gpu, tuning
    from raydet.tracking.logs import library_logs

    job = ticket.job
    sys.path += map(os.path.abspath, ticket.relative_python_path)
    try:
        targets.import_project(job)
        spec, datasets = pickle.loads(ray.get(ticket.spec)), ray.get(ticket.datasets)
    except (InputError, ImportError) as error:
        raise InputError(f"On {_node()}: {error}. Send your code with `ray job submit --working-dir .`") from None
    os.environ.update(spec.environment)
    downloads.forget_checks()
    _require_shared_files(ticket, spec.run_id, datasets)

    torch.set_num_threads(max(int(job.scaling.cpus_per_worker), 1))
    tuning.keep_freed_memory()
    device = torch.device("cpu")
    if job.scaling.gpus_per_worker:
        from ray.train.torch import get_device

        for note in gpu.check_builds(1, has_gpu=True):
            link.send(Event.note(note))
        device = get_device()
        torch.cuda.set_device(device)
    if not torch.distributed.is_initialized():
        timeout = timedelta(minutes=job.scaling.timeout_minutes)
        _join_process_group("nccl" if device.type == "cuda" else "gloo", timeout)

    def restart(text: str) -> None:
        link.alert(f"{text}, so the workers restart.")
        os._exit(1)  # the blocked thread cannot be interrupted

    rank, timeout_seconds = torch.distributed.get_rank(), job.scaling.timeout_minutes * 60
    with library_logs(), watchdog.watching(rank, timeout_seconds, link.alert, restart):
        if ticket.task == "train":
            return session.train(spec, datasets, device, link)
        return assembly.evaluate(spec, datasets, device)


def _node() -> str:
    return f"the node {socket.gethostname()} ({ray.util.get_node_ip_address()})"


def _require_shared_files(ticket: Ticket, run_id: str, datasets: Any) -> None:
    from raydet.store.run import RunRecord

    folder = ticket.job.folder
    if ticket.task == "train" and getattr(RunRecord.read(folder), "id", None) != run_id:
        raise InputError(
            f"{folder} is not visible on {_node()}. Set `storage` to a bucket or a disk that all nodes share."
        )
    for records in (datasets.train, *(val.records for val in datasets.val)):
        for index in range(0, len(records), len(records) // _IMAGES_LOOKED_FOR + 1):
            if not paths.is_file(file := records.file(index)):
                raise InputError(
                    f"{file} is not visible on {_node()}. Keep the images in a bucket or on a shared disk."
                )


def _join_process_group(backend: str, timeout: timedelta) -> None:
    """The rendezvous listens on the node's own address alone, so a local run stays on loopback."""
    import torch.distributed as dist

    from raydet.utils import distributed, private

    context, address = ray.train.get_context(), ray.util.get_node_ip_address()
    rank, size = context.get_world_rank(), context.get_world_size()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(own.address == address for own in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    listener = socket.create_server((address, 0)) if rank == 0 else None
    host, port = broadcast_from_rank_zero(listener.getsockname()[:2] if listener else ())
    store = dist.TCPStore(
        host, port, size, rank == 0, timeout, master_listen_fd=listener.detach() if listener else None
    )
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    distributed.cpu_group(timeout)
    nodes = distributed.from_all_ranks(context.get_node_rank())
    by_node = [[other for other in range(size) if nodes[other] == node] for node in sorted(set(nodes))]
    private.set_local_process_group(dist.new_subgroups_by_enumeration(by_node, timeout)[0])
