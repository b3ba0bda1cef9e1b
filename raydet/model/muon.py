"""The presets' optimizer: Muon (Jordan et al., 2024) for the new convolutions, and AdamW for all else.

Muon orthogonalises a kernel's momentum, so that its weak directions are learnt as fast as its strong ones. torch's own
takes no convolutions, and works in bf16, which is twenty times slower on some CPUs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw

from raydet.model.backbone_rate import backbone_parameters

RATES = {"kernel_rate": 0.5, "narrow_rate": 4.0}  # a preset's job states them, so that its run stores them
_NARROW = 128  # weights for one output
# A row of these is one class or one coordinate. Orthogonalising would move a rare class as far as a frequent one.
_LAST_LAYERS = (
    "cls_score",
    "bbox_pred",
    "rotation_pred",
    "objectness_logits",
    "anchor_deltas",
    "ctrness",
    "predictor",
    "score_lowres",
)
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # a polynomial that takes a singular value to about 1 in five rounds
_ROUNDS = 5


class Muon(torch.optim.Optimizer):
    """The backbone is left to AdamW, as orthogonalising its wide kernels would cost a CPU more than a step does.

    Args:
        params: As for any of torch's optimizers.
        model: The one that they belong to.
        lr: AdamW's rate.
        weight_decay: As AdamW's.
        betas: AdamW's. The first is also Muon's momentum.
        kernel_rate: The root mean square of an orthogonalised update, as a multiple of `lr`.
        narrow_rate: The multiple of `lr` for new parameters with few weights for each output, such as biases and
            norms. AdamW moves all weights alike, so such an output is slow to change.
    """

    # fp16's scaler then sets `found_inf` and `grad_scale`, in place of waiting for the device to skip a step itself.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Any],
        model: nn.Module,
        lr: float,
        weight_decay: float = 0.05,
        betas: tuple[float, float] = (0.9, 0.99),
        kernel_rate: float = RATES["kernel_rate"],
        narrow_rate: float = RATES["narrow_rate"],
    ) -> None:
        rates = {"lr": lr, "kernel_rate": kernel_rate, "narrow_rate": narrow_rate}
        # `fused` tells torch to load AdamW's step counts onto the parameters' device.
        super().__init__(params, rates | {"weight_decay": weight_decay, "betas": tuple(betas), "fused": True})
        self._kinds = kinds_of_new_parameters(model)

    @property
    def _overflowed(self) -> torch.Tensor | None:
        return getattr(self, "found_inf", None)

    @property
    def _loss_scale(self) -> torch.Tensor | None:
        return getattr(self, "grad_scale", None)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """One update, unless fp16's scaler has found that a gradient overflowed."""
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                by_kind = defaultdict(list)
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        by_kind[self._kinds.get(parameter, "other")].append(parameter)
                self._orthogonal_step(by_kind["kernel"], group)
                self._adamw_step(by_kind["narrow"], group, group["lr"] * group["narrow_rate"])
                self._adamw_step(by_kind["other"], group, group["lr"])
        return loss

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any], lr: float) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.state[parameter].update(moments, step=parameter.new_zeros(()))
        adamw(
            [_as_in_memory(parameter, parameter) for parameter in parameters],
            [_as_in_memory(parameter.grad, parameter) for parameter in parameters],
            [_as_in_memory(self.state[parameter]["exp_avg"], parameter) for parameter in parameters],
            [_as_in_memory(self.state[parameter]["exp_avg_sq"], parameter) for parameter in parameters],
            [],
            [self.state[parameter]["step"] for parameter in parameters],
            fused=True,
            grad_scale=self._loss_scale,
            found_inf=self._overflowed,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=lr,
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _orthogonal_step(self, kernels: list[Any], group: dict[str, Any]) -> None:
        """Kernels of one shape are stacked, which takes a GPU few calls."""
        by_shape = defaultdict(list)
        for kernel in kernels:
            by_shape[kernel.shape].append(kernel)
            if not self.state[kernel]:
                self.state[kernel]["momentum"] = torch.zeros_like(kernel)
        beta = group["betas"][0]
        for alike in by_shape.values():
            gradients = torch.stack([kernel.grad for kernel in alike])
            if self._loss_scale is not None:
                gradients /= self._loss_scale
            old_momenta = torch.stack([self.state[kernel]["momentum"] for kernel in alike])
            momenta = gradients.lerp(old_momenta, beta)
            directions = orthogonalised(gradients.lerp(momenta, beta).flatten(2))  # looks ahead, as Nesterov's does
            # An orthogonal matrix's root mean square is one over the root of its longer side.
            updates = directions.reshape_as(gradients) * group["kernel_rate"] * max(directions.shape[1:]) ** 0.5
            updates += group["weight_decay"] * torch.stack(alike)
            if self._overflowed is not None:
                momenta = old_momenta.where(self._overflowed > 0, momenta)
                updates = updates.masked_fill(self._overflowed > 0, 0)
            for kernel, momentum, update in zip(alike, momenta, updates, strict=True):
                self.state[kernel]["momentum"].copy_(momentum)
                kernel.sub_(update, alpha=group["lr"])


def orthogonalised(matrices: torch.Tensor) -> torch.Tensor:
    """A stack of matrices with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_ROUNDS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear)
    return matrices


def kinds_of_new_parameters(model: nn.Module) -> dict[torch.Tensor, str]:
    """`kernel` or `narrow`, for those outside the backbone that are either."""
    kinds: dict[torch.Tensor, str] = {}
    for parameter in model.parameters():
        if math.prod(parameter.shape[1:]) <= _NARROW:
            kinds[parameter] = "narrow"
    for name, layer in model.named_modules():
        is_last = name.rpartition(".")[2] in _LAST_LAYERS
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.groups == 1 and not is_last:
            kinds[layer.weight] = "kernel"
    for parameter in backbone_parameters(model):
        kinds.pop(parameter, None)
    return kinds


def _as_in_memory(values: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """On a CPU, fused AdamW makes a copy of each channels-last gradient and never reads it. This view spares that."""
    return values if parameter.is_contiguous() else values.movedim(1, -1)
