"""What a GPU needs of the installed builds and of the model, and the settings that make it faster."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.layers import DeformConv, ModulatedDeformConv
from detectron2.modeling.anchor_generator import RotatedAnchorGenerator
from detectron2.modeling.proposal_generator.rrpn import RRPN
from detectron2.modeling.roi_heads import RROIHeads
from torch import nn

from raydet.utils import private
from raydet.utils.errors import InputError, one_line

_CUDA_TORCH = "Install a CUDA build: `pip install --force-reinstall torch torchvision`, or conda-forge's pytorch-gpu."
_CUDA_DETECTRON2 = "For a CUDA build: `conda install -c conda-forge 'detectron2=*=cuda*'`"


def machine_has_gpu() -> bool:
    """Asked of the driver's device files, as a CPU build of torch sees no GPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    under_wsl = Path("/dev/dxg").exists() and Path("/usr/lib/wsl/lib/libcuda.so.1").exists()
    return under_wsl or any(Path("/dev").glob("nvidia[0-9]*"))


def default_device() -> torch.device:
    """For a model that runs in this process: a GPU if torch can use one."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def check_builds(gpus_per_worker: int | str, has_gpu: bool) -> list[str]:
    """Refuses builds that would leave this machine's GPU idle, and returns notes on other mismatches."""
    if gpus_per_worker == 0:
        return []
    if not has_gpu:
        # PyPI's torch is a CUDA build on any Linux machine, so only a driver's tool suggests that a GPU is expected.
        if torch.version.cuda and shutil.which("nvidia-smi"):
            return ["This is the CUDA build of torch, and this machine has no GPU. If it should, check `nvidia-smi`."]
        return []
    otherwise = "Or set scaling.gpus_per_worker=0 to train on CPUs."
    if not torch.version.cuda:
        raise InputError(f"This machine has a GPU, and the CPU build of torch.\n{_CUDA_TORCH}\n{otherwise}")
    if not torch.cuda.is_available():
        raise InputError(
            f"This machine has a GPU that torch cannot use. Its driver must support CUDA {torch.version.cuda}: "
            f"check `nvidia-smi`.\n{otherwise}"
        )
    if private.detectron2_is_compiled() and not private.detectron2_has_cuda():
        return [
            "This is the CPU build of detectron2, so its deformable and rotated layers fail on a GPU.\n"
            + _CUDA_DETECTRON2
        ]
    return []


def deformable_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, DeformConv | ModulatedDeformConv)]


def has_rotated_layers(model: nn.Module) -> bool:
    """Whether it has detectron2's own parts for rotated boxes, which call its compiled operators."""
    return any(isinstance(module, RRPN | RROIHeads | RotatedAnchorGenerator) for module in model.modules())


def keep_in_fp32(layer: Any) -> None:
    """detectron2's compiled kernels know nothing of autocast, and take contiguous tensors of one type."""
    layer.forward = partial(_in_fp32, layer)


def _in_fp32(layer: Any, *inputs: torch.Tensor) -> Any:
    with torch.autocast(inputs[0].device.type, enabled=False):
        return type(layer).forward(layer, *(tensor.float().contiguous() for tensor in inputs))


@contextmanager
def fast_kernels(tf32: bool, autotune: bool) -> Iterator[None]:
    """For a training step. Evaluation keeps torch's defaults, so that it scores as `raydet eval` does."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # torch refuses a mixture of its old and new ways to set this, so a project's own choice is left alone.
    sets_tf32 = tf32 and getattr(matmul, "fp32_precision", "none") == "none" and not matmul.allow_tf32
    was_autotuning, cudnn.benchmark = cudnn.benchmark, cudnn.benchmark or autotune
    if sets_tf32:
        matmul.allow_tf32 = True
    try:
        yield
    finally:
        cudnn.benchmark = was_autotuning
        if sets_tf32:
            matmul.allow_tf32 = False
            if hasattr(matmul, "fp32_precision"):
                matmul.fp32_precision = "none"


def require_compiler(device: torch.device) -> None:
    """Compiles a small function, since torch looks for its C++ compiler or for Triton only at the first call."""
    try:
        torch.compile(_small_function)(torch.ones(3, device=device))
    except RuntimeError as error:
        needed = "Triton and a C compiler" if device.type == "cuda" else "a C++ compiler, such as g++"
        raise InputError(
            f"training.compile: torch cannot compile on this machine ({one_line(error):.200}). "
            f"Install {needed}, or remove the key."
        ) from None


def _small_function(values: torch.Tensor) -> torch.Tensor:
    return values.sin() + 1


def start_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Before each update. Fused SGD makes its buffers only at its first step, and for all parameters or for none.

    So it fails on a parameter whose first gradient comes later, and where fp16's scaler skips that first step.
    """
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
        for parameter in group["params"] if group.get("fused") and group["momentum"] else ():
            if parameter.grad is not None and "momentum_buffer" not in optimizer.state[parameter]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
