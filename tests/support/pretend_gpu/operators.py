"""torch's operators, also in the backward pass: their inputs must share a device, and some make the host wait."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.support.pretend_gpu.device import place_of, tensors_in

# Each needs a value from the device: to return it, or to know the shape of its result.
_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "is_nonzero", "equal", "nms")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_UNCHECKED = ("lift_fresh", "set_", "is_same_size")
_SUMMED_IN_FP32 = ("convolution", "convolution_backward", "mm", "bmm", "addmm")
_HALF_TYPES = (torch.bfloat16, torch.float16)


class Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs, gpu = operator.__name__.partition(".")[0], kwargs or {}, self._gpu
        if operator.namespace in ("c10d", "profiler") or name in _UNCHECKED:
            return operator(*args, **kwargs)
        if name == "copy_":
            if place_of(args[0]) != place_of(args[1]) and (args[1].ndim or place_of(args[0]) is None):
                gpu.note_copy(args[1], place_of(args[0]), blocks=not (len(args) > 2 and args[2]))
            return operator(*args, **kwargs)

        given = tensors_in(args, kwargs)
        if name in _INDEXING and place_of(args[0]) is not None:
            given = tensors_in(args[0], args[2:])  # the indices may be on the host
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                gpu.wait(name)
        places = {place_of(tensor) for tensor in given if tensor.ndim or place_of(tensor) is not None}
        if len(places) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {places}")
        place = next(iter(places), None) if given else gpu.new_tensors_go_to
        if place is None or (gpu.is_building_ddp and kwargs.get("dtype") == torch.int32):
            return operator(*args, **kwargs)

        if name in _WAITING:
            gpu.wait(name)
        if name == "convolution" and torch.backends.cudnn.benchmark:
            gpu.tuned_shapes[tuple(args[1].shape)].add(tuple(args[0].shape))
        if name.startswith("_fused_"):
            _require_one_layout(args)
        if name in _SUMMED_IN_FP32 and args[0].dtype in _HALF_TYPES:
            result = _in_fp32(operator, args, kwargs)
        else:
            result = operator(*args, **kwargs)
        for tensor in tensors_in(result):
            gpu.put(tensor, place)
        return result


def _in_fp32(operator, args, kwargs):
    """Sums in fp32 and rounds the result, as a GPU does. The CPU's own bf16 kernels are slow or faulty, by machine."""
    widened = tree_map_only(torch.Tensor, torch.Tensor.float, args)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(args[0].dtype), operator(*widened, **kwargs))


def _require_one_layout(args):
    """A fused optimizer walks a parameter, its gradient and its moments through memory together."""
    for group in zip(*(tensors for tensors in args[:4] if isinstance(tensors, list | tuple) and tensors), strict=True):
        layouts = {tuple(step for step, size in zip(own.stride(), own.shape, strict=True) if size > 1) for own in group}
        if len(layouts) > 1:
            raise RuntimeError("params, grads and moments must have the same layout")
