"""A pretend CUDA device for a CPU build of torch: `with pretend_gpu() as gpu: raydet.train(job)`, with `workers: 0`.

The values are real, and are computed on the CPU. Each storage carries a mark that says where it is supposed to be, and
CUDA's rules on mixing devices are enforced. docs/contributing.md says what this cannot show.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype
from torch.utils._python_dispatch import _disable_current_modes

from raydet.inference.export import tracing
from tests.support.pretend_gpu.device import INDEX, Device, place_of, tensors_in
from tests.support.pretend_gpu.functions import Functions
from tests.support.pretend_gpu.operators import Operators


@contextmanager
def pretend_gpu(capability=(8, 0), memory=None):
    """Yields the `Device`, which counts waits, copies and bytes. `memory` is its size in bytes."""
    device = Device(memory)
    replaced = {f"torch.cuda.{name}": value for name, value in _cuda_module(capability).items()}
    replaced |= _collectives(device) | {
        "torch.version.cuda": "12.9",
        "torch.autocast.__init__": _autocast_on_the_cpu(torch.autocast.__init__),
        "torch.Tensor.record_stream": lambda *_: None,
        "torch.nn.parallel._functions._get_stream": _Stream,
        "torch.accelerator.device_index": _Stream,
        "torch.accelerator.current_stream": _Stream,
        "torch.nn.utils.clip_grad._group_tensors_by_device_and_dtype": _grouped_by_pretend_device,
        "raydet.inference.export.tracing.trace_onnx": _on_the_host(tracing.trace_onnx),
        "raydet.inference.export.tracing.trace_torchscript": _on_the_host(tracing.trace_torchscript),
        "raydet.model.speed.gpu.machine_has_gpu": lambda: True,
    }
    with ExitStack() as stack:
        for name, value in replaced.items():
            stack.enter_context(mock.patch(name, value))
        stack.enter_context(Functions(device))
        stack.enter_context(Operators(device))
        yield device


class _Stream(nullcontext):
    def __init__(self, *arguments, **options):
        super().__init__()

    def wait_stream(self, other):
        pass


def _cuda_module(capability):
    generator_state = torch.get_rng_state()  # all draws come from the CPU's generator
    does_nothing = ("set_device", "manual_seed", "manual_seed_all", "set_rng_state", "synchronize", "empty_cache")
    return dict.fromkeys(does_nothing, lambda *_: None) | {
        "is_available": lambda: True,
        "is_initialized": lambda: False,  # or a loader would start a thread that pins memory
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: 8,
        "current_device": lambda: INDEX,
        "get_device_name": lambda _=None: "pretend",
        "get_device_capability": lambda _=None: capability,
        "get_rng_state": lambda _=None: generator_state,
        **dict.fromkeys(("Stream", "stream", "current_stream"), _Stream),
    }


def _autocast_on_the_cpu(real):
    def initialise(self, device_type, dtype=None, *arguments, **options):
        real(self, "cpu", dtype or (torch.float16 if device_type == "cuda" else None), *arguments, **options)

    return initialise


def _grouped_by_pretend_device(lists):
    """torch's own grouping is compiled, and sees where the tensors really are."""
    groups = _group_tensors_by_device_and_dtype(lists)
    return {(group[0][0][0].device, dtype): group for (_, dtype), group in groups.items()}


def _on_the_host(trace):
    """torch's tracer cannot work under these modes. An export is made on the CPU, and this makes sure of that."""

    def checked(graph, *arguments):
        assert {place_of(tensor) for tensor in (*graph.parameters(), *graph.buffers())} == {None}
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return trace(graph, *arguments)

    return checked


def _collectives(device):
    """The default group is gloo, and passes for NCCL, which takes no tensor that is on the host."""
    real_reducer, real_backend = dist.Reducer, dist.get_backend

    def reducer(*arguments):
        with device.creating_on(INDEX), mock.patch.object(device, "is_building_ddp", True):
            return real_reducer(*arguments)

    def backend(group=None):
        return "nccl" if group in (None, dist.group.WORLD) else real_backend(group)

    def as_on_nccl(collective):
        def checked(*arguments, **options):
            is_nccl = backend(options.get("group")) == "nccl"
            if is_nccl and any(place_of(tensor) is None for tensor in tensors_in(arguments)):
                raise RuntimeError(f"No backend type associated with device type cpu ({collective.__name__})")
            return collective(*arguments, **options)

        return checked

    names = ("all_reduce", "broadcast", "all_gather", "gather")
    checked = {f"torch.distributed.{name}": as_on_nccl(getattr(dist, name)) for name in names}
    return checked | {"torch.distributed.Reducer": reducer, "torch.distributed.get_backend": backend}
