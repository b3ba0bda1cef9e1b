"""What the batched detectors share: the way from samples to losses, and compiling the network."""

from collections.abc import Callable
from typing import Any

import torch

from raydet.data.loader import Sample
from raydet.model.losses.batch import Batch, collate

_MOST_COMPILED_SHAPES = 32  # any further input size runs uncompiled


class BatchedDetector:
    """Comes before a detectron2 model among a class's bases. Inference stays that model's own."""

    training: bool
    _compiled: Callable[[torch.Tensor], Any] | None = None

    def forward(self, samples: list[Sample]) -> Any:
        if not self.training:
            return super().forward(samples)  # type: ignore[misc]
        batch = collate(samples, self, few_sizes=self._compiled is not None)
        if self._compiled is None or not torch.is_grad_enabled():
            return self.batch_losses(batch, self.network(batch.images), samples)
        torch.compiler.cudagraph_mark_step_begin()
        return self.batch_losses(batch, self._compiled(batch.images), samples)

    def network(self, images: torch.Tensor) -> Any:
        """The backbone and the dense head: all whose shapes follow from the input's."""
        raise NotImplementedError

    def batch_losses(self, batch: Batch, outputs: Any, samples: list[Sample]) -> dict[str, torch.Tensor]:
        """From what `network` gave."""
        raise NotImplementedError

    def compile_network(self, backend: str, cuda_graphs: bool) -> None:
        """For training steps. Each padded input size is compiled once."""
        from raydet.utils import private

        private.allow_recompiles(_MOST_COMPILED_SHAPES)
        mode = "reduce-overhead" if cuda_graphs and backend == "inductor" else None
        self._compiled = torch.compile(self.network, backend=backend, mode=mode, dynamic=False)
