"""torch's Python functions: those that ask for a tensor's device, name one, or move a tensor."""

import torch
from torch.overrides import TorchFunctionMode

from tests.support.pretend_gpu.device import INDEX, place_of, tensors_in

_UNTOUCHED = ("_parse_to", "device", "__set__", "_has_compatible_shallow_copy_type")
_FROM_HOST_VALUES = ("tensor", "as_tensor", "new_tensor", "asarray")
# CUDA's autocast runs these in fp32, and the CPU's does not.
_IN_FP32 = (
    *("sum", "cumsum", "prod", "norm", "softmax", "log_softmax", "logsumexp", "softplus", "exp", "log", "log2"),
    *("pow", "__pow__", "rsqrt", "reciprocal", "group_norm", "layer_norm", "interpolate"),
)


def _place_named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return None
    return INDEX if device.index is None else device.index


def _is_meta(device):
    return device is not None and not isinstance(device, int) and torch.device(device).type == "meta"


class Functions(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        is_method = bool(args) and isinstance(args[0], torch.Tensor)
        place = place_of(args[0]) if is_method else None
        if name == "__get__":
            return self._attribute(function, args, place)
        if name in _UNTOUCHED or _is_meta(kwargs.get("device")):
            return function(*args, **kwargs)
        if is_method and name in ("to", "type_as", "cpu", "cuda"):
            return self._converted(name, args, kwargs)
        if place is not None and name in ("numpy", "__array__", "__dlpack__", "pin_memory"):
            raise TypeError(f"{name} needs a tensor on the host, and this one is on cuda:{place}")
        if name == "pin_memory":
            return args[0].clone()
        if place is not None and name == "get_device":
            return place
        if place is not None and name == "tolist":
            self._gpu.wait(name)
        if torch.is_autocast_enabled("cpu"):
            if name == "binary_cross_entropy":
                raise RuntimeError("binary_cross_entropy is unsafe to autocast")
            if name in _IN_FP32 and place is not None and args[0].dtype in (torch.bfloat16, torch.float16):
                args = (args[0].float(), *args[1:])
        return self._called(function, name, args, kwargs)

    def _attribute(self, getter, args, place):
        field = getattr(getter.__self__, "__name__", "")
        if place is not None and field in ("device", "is_cuda", "is_cpu"):
            return {"device": torch.device("cuda", place), "is_cuda": True, "is_cpu": False}[field]
        return getter(*args)

    def _converted(self, name, args, kwargs):
        tensor, *rest = args
        if name == "cpu":
            rest, kwargs = ["cpu"], {}
        elif name == "cuda":
            rest = [next((given for given in (*rest[:1], kwargs.pop("device", None)) if given is not None), "cuda")]
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*rest, **kwargs)
        if _is_meta(device):
            return tensor.to(*rest, **kwargs)
        place = place_of(tensor)
        if rest and isinstance(rest[0], torch.Tensor):
            wanted = place_of(rest[0])
        else:
            wanted = place if device is None else _place_named(device)
        converted = tensor.to(dtype=dtype, copy=copy, memory_format=layout or torch.preserve_format)
        return converted if wanted == place else self._gpu.move(converted, wanted, blocks=not non_blocking)

    def _called(self, function, name, args, kwargs):
        kwargs.pop("pin_memory", None)
        if (named := kwargs.get("device")) is not None:
            place, kwargs["device"] = _place_named(named), "cpu"
        else:
            place = next((place for place in map(place_of, tensors_in(args, kwargs)) if place is not None), None)
        with self._gpu.creating_on(place):
            result = function(*args, **kwargs)
        if name in _FROM_HOST_VALUES and place is not None and not isinstance(args[-1], torch.Tensor):
            return self._gpu.move(result, place)
        if named is not None and isinstance(result, torch.Tensor) and place_of(result) != place:
            return self._gpu.move(result, place)
        return result
