"""Readies a model for its device, and makes it faster without changing what it computes or how it is saved."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d, NaiveSyncBatchNorm, ROIAlign, ROIAlignRotated
from detectron2.modeling.meta_arch.semantic_seg import SemSegFPNHead
from detectron2.modeling.proposal_generator import StandardRPNHead
from detectron2.modeling.roi_heads import FastRCNNOutputLayers, KRCNNConvDeconvUpsampleHead, MaskRCNNConvUpsampleHead
from torch import nn
from torch.nn import functional

from raydet.model.speed import gpu, winograd
from raydet.model.speed.roi_align import TunedRoiAlign
from raydet.utils import private

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_KNOWN_PACKAGES = ("torch", "torchvision", "detectron2", "timm", "raydet")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_ZEN_5_FAMILY = 26


def choose_precision(wanted: str, device: torch.device) -> str:
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if private.cpu_has_bf16() else "fp32"


def foreign_layers(model: nn.Module) -> list[str]:
    """The names of the model's classes that come from neither raydet, detectron2 nor the libraries below them."""
    kinds = dict.fromkeys(type(module) for module in model.modules())
    return [kind.__name__ for kind in kinds if is_foreign(kind.__module__)]


def is_foreign(module_name: str) -> bool:
    """Whether code is a project's. Those that are installed with detectron2, such as PointRend, count too."""
    is_guest = module_name.startswith(("detectron2.projects.", private.LAZY_CONFIG_MODULES))
    return is_guest or module_name.partition(".")[0] not in _KNOWN_PACKAGES


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES[precision]) if precision in _DTYPES else nullcontext()


@contextmanager
def inferring_in(precision: str, model: nn.Module) -> Iterator[None]:
    """Boxes, masks and keypoints are still decoded in fp32. The model is left as it was."""
    device = next(model.parameters()).device
    precision = choose_precision(precision, device)
    with ExitStack() as stack:
        for layer in _last_layers(model) if precision != "fp32" else ():
            stack.enter_context(layer.register_forward_hook(_outputs_in_fp32))
        with autocast(precision, device):
            yield


def tune(model: nn.Module, device: torch.device, precision: str = "fp32", channels_last: bool | str = "auto") -> None:
    if channels_last == "auto":
        # A user's own layer may call `.view`, which this layout breaks. In fp32 a GPU gains nothing from it.
        channels_last = not foreign_layers(model) and (device.type == "cpu" or precision != "fp32")
    for layer in gpu.deformable_layers(model):
        gpu.keep_in_fp32(layer)
        channels_last = False
    for pooler in (module for module in model.modules() if isinstance(module, ROIAlignRotated)):
        gpu.keep_in_fp32(pooler)
        pooler.register_forward_hook(lambda _pooler, inputs, pooled: pooled.to(inputs[0].dtype))
    # A project's matching of boxes may turn on the last digit, so in fp32 its model keeps torch's own arithmetic.
    is_left_alone = bool(foreign_layers(model)) and precision == "fp32" and not channels_last
    for name, module in list(model.named_modules()):
        if type(module) is nn.SyncBatchNorm and device.type == "cpu":
            model.set_submodule(name, _naive(module))
        elif is_left_alone:
            continue
        elif type(module) is ROIAlign:
            module.__class__ = TunedRoiAlign
        elif type(module) in (Conv2d, nn.Conv2d):
            _tune_convolution(module, may_choose_method=bool(channels_last) and device.type == "cpu")
        elif precision != "fp32" and _predicts_boxes(module):
            module.register_forward_hook(_outputs_in_fp32)
    if channels_last:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        for head in model.modules():
            if isinstance(head, KRCNNConvDeconvUpsampleHead):  # its loss calls `.view`
                head.score_lowres.register_forward_hook(lambda _module, _inputs, output: output.contiguous())


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the kernel, which must zero its pages again at every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@cache
def matrix_products_are_slow() -> bool:
    """From Zen 5 on, MKL's fp32 products run at a third of the rate of oneDNN's convolutions.

    It is asked, not timed, because a resumed run must make the same choice.
    """
    cpuinfo = Path("/proc/cpuinfo")
    return bool(torch.backends.mkl.is_available()) and cpuinfo.exists() and is_zen_5(cpuinfo.read_text())


def is_zen_5(cpuinfo: str) -> bool:
    """Or a later one."""
    family = re.search(r"AuthenticAMD\ncpu family\s*: (\d+)", cpuinfo)
    return family is not None and int(family[1]) >= _ZEN_5_FAMILY


def _tune_convolution(layer: Any, may_choose_method: bool) -> None:
    norm, is_slow = getattr(layer, "norm", None), matrix_products_are_slow()
    is_plain = may_choose_method and layer.padding_mode == "zeros"
    uses_winograd = is_plain and not is_slow and winograd.suits(layer)
    avoids_product = is_plain and is_slow and layer.kernel_size == layer.stride == (1, 1)
    is_strided = layer.stride[1] > 1 and layer.padding_mode == "zeros"
    if uses_winograd or avoids_product or is_strided or type(norm) is FrozenBatchNorm2d:
        layer.__class__ = TunedConv2d
        layer.norm, layer.activation = norm, getattr(layer, "activation", None)
        layer.uses_winograd, layer.avoids_product = uses_winograd, avoids_product


class TunedConv2d(Conv2d):
    """Applies a frozen BatchNorm to the small kernel instead of the large output, and picks the CPU's faster method."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        norm, kernel, bias = self.norm, self.weight, self.bias
        if type(norm) is FrozenBatchNorm2d:
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            bias = norm.bias - (norm.running_mean if bias is None else norm.running_mean - bias) * scale
            norm, kernel = None, kernel * scale[:, None, None, None]
        # On one thread, torch runs a 1x1 convolution as a matrix product unless it is dilated, which is harmless.
        is_dilated = self.avoids_product and not torch.is_autocast_enabled("cpu") and not torch.jit.is_tracing()
        geometry = (self.stride, self.padding, (2, 2) if is_dilated else self.dilation, self.groups)
        if self.uses_winograd and not torch.compiler.is_compiling() and winograd.pays_off(images):
            features = winograd.convolve(images, kernel, bias)
        elif torch.is_autocast_enabled("cpu") and images.shape[-1] < self.stride[1]:
            # For a map narrower than the stride, as P6 can be, oneDNN 3.7's bf16 kernel gradient is stray memory.
            with torch.autocast("cpu", enabled=False):
                features = functional.conv2d(images.float(), kernel, bias, *geometry)
            features = features.to(torch.get_autocast_dtype("cpu"))
        else:
            features = functional.conv2d(images, kernel, bias, *geometry)
        features = features if norm is None else norm(features)
        return self.activation(features) if self.activation else features  # type: ignore[no-any-return]


def _naive(norm: nn.SyncBatchNorm) -> nn.Module:
    """torch's own refuses CPU tensors."""
    naive: nn.Module = NaiveSyncBatchNorm(norm.num_features, norm.eps, norm.momentum, stats_mode="N")
    naive.load_state_dict(norm.state_dict())
    return naive.requires_grad_(norm.weight.requires_grad)


def _predicts_boxes(module: nn.Module) -> bool:
    dense_head = hasattr(module, "cls_score") and hasattr(module, "bbox_pred")
    return dense_head or isinstance(module, StandardRPNHead | FastRCNNOutputLayers)


def _last_layers(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if _predicts_boxes(module):
            yield module
        elif isinstance(module, MaskRCNNConvUpsampleHead | SemSegFPNHead):
            yield module.predictor
        elif isinstance(module, KRCNNConvDeconvUpsampleHead):
            yield module.score_lowres


def _outputs_in_fp32(_module: nn.Module, _inputs: Any, outputs: Any) -> Any:
    return _as_fp32(outputs)


def _as_fp32(outputs: Any) -> Any:
    """In bf16, a coordinate above 256 is not even exact to the pixel."""
    if type(outputs) in (list, tuple):
        return type(outputs)(map(_as_fp32, outputs))
    return outputs.float() if isinstance(outputs, torch.Tensor) and outputs.is_floating_point() else outputs
