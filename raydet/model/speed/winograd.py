"""3x3 convolutions with a quarter of the multiplications: Winograd's F(4x4, 3x3), from Lavin and Gray (2016).

On most CPUs an fp32 convolution runs at the rate of a matrix product, so only less arithmetic makes it faster.
The result differs from a direct convolution's by about 1e-5 of its largest value.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

# Below these, the transforms cost more than the products that they save.
_LEAST_CHANNELS, _LEAST_PIXELS = 128, 1024


def _on_both_axes(rows: list[list[float]]) -> torch.Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64)
    return torch.kron(matrix, matrix).float()


_INPUT = _on_both_axes(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = _on_both_axes(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
_OUTPUT = _on_both_axes([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


def suits(layer: nn.Conv2d) -> bool:
    shape = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
    is_wide = min(layer.in_channels, layer.out_channels) >= _LEAST_CHANNELS
    return is_wide and shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")


def pays_off(images: torch.Tensor) -> bool:
    if torch.jit.is_tracing():  # an exported model should hold the plain operation
        return False
    is_fp32 = images.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return images.is_cpu and is_fp32 and images.ndim == 4 and images.numel() >= _LEAST_PIXELS * images.shape[1]


def convolve(images: torch.Tensor, kernel: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """As `conv2d` with a padding of 1. The result is laid out channels last."""
    count, inputs, height, width = images.shape
    outputs = len(kernel)
    tiles = _Tiles.apply(images.permute(0, 2, 3, 1))
    rows, columns = tiles.shape[3:5]
    tiles = (_INPUT @ tiles.view(36, -1)).view(36, -1, inputs)
    kernel = (_KERNEL @ kernel.permute(2, 3, 0, 1).reshape(9, -1)).view(36, outputs, inputs)
    blocks = _OUTPUT @ _Product.apply(tiles, kernel).view(36, -1)
    features = blocks.view(4, 4, count, rows, columns, outputs).permute(2, 3, 0, 4, 1, 5)
    features = features.reshape(count, 4 * rows, 4 * columns, outputs)
    if features.shape[1:3] != (height, width):
        features = features[:, :height, :width]
    features = features.permute(0, 3, 1, 2)
    # Not a view, because an in-place ReLU on a view makes autograd copy the whole of its base.
    return features.clone(memory_format=torch.channels_last) if bias is None else features + bias[:, None, None]  # type: ignore[no-any-return]


class _Tiles(torch.autograd.Function):
    """(image, y, x, channel) to tiles of 6x6 that overlap by 2, as (y in tile, x in tile, image, row, column, channel).

    `unfold` has a backward pass of its own, but a slow one.
    """

    @staticmethod
    def forward(context: Any, pixels: torch.Tensor) -> torch.Tensor:
        context.size = height, width = pixels.shape[1:3]
        padded = functional.pad(pixels, (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
        return padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3).contiguous()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        (height, width), (count, rows, columns, channels) = context.size, gradient.shape[2:]
        tiles = gradient.permute(2, 3, 0, 4, 1, 5)
        summed = gradient.new_zeros(count, rows + 1, 4, columns + 1, 4, channels)
        summed[:, :-1, :, :-1] = tiles[:, :, :4, :, :4]
        summed[:, 1:, :2, :-1] += tiles[:, :, 4:, :, :4]
        summed[:, :-1, :, 1:, :2] += tiles[:, :, :4, :, 4:]
        summed[:, 1:, :2, 1:, :2] += tiles[:, :, 4:, :, 4:]
        return summed.view(count, 4 * rows + 4, 4 * columns + 4, channels)[:, 1 : height + 1, 1 : width + 1]


class _Product(torch.autograd.Function):
    """`tiles @ kernel.mT`. Autograd would return the kernel's gradient transposed, to be copied."""

    @staticmethod
    def forward(context: Any, tiles: torch.Tensor, kernel: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(tiles, kernel)
        return tiles @ kernel.mT

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        (tiles, kernel), (for_tiles, for_kernel) = context.saved_tensors, context.needs_input_grad
        return gradient @ kernel if for_tiles else None, gradient.mT @ tiles if for_kernel else None
