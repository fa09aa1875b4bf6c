"""Convolutions that take a CPU less time than torch's own, in the same precision.

oneDNN's kernel for an input gradient works on sixteen input channels at once, and an image has
three. Both gradients here are forward convolutions with more channels, which are then rearranged.
`speed_up_convolutions` leaves the forward pass untouched, and so suits any victim.
`SameConvolution` rounds differently in that pass too, and is for networks that a format rebuilds.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_COLOURS, _FEW_CHANNELS, _MANY_CHANNELS = 3, 12, 32
_KERNEL, _CELL = 5, (2, 4)
_NARROWEST, _WIDEST = 8, 64
"""The pictures whose rows are worth transforming."""


def _applies(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and "forward" not in vars(layer)
        and layer.in_channels <= _FEW_CHANNELS
        and layer.stride[0] == layer.stride[1] > 1
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    )


def _input_gradient(gradient: Tensor, weight: Tensor, layer: nn.Conv2d, size: torch.Size) -> Tensor:
    stride, (outputs, channels, height, width) = layer.stride[0], weight.shape
    whole = functional.pad(weight, (0, -width % stride, 0, -height % stride))
    cells = whole.unflatten(3, (-1, stride)).unflatten(2, (-1, stride)).flip(2, 4)
    kernel = cells.permute(3, 5, 1, 0, 2, 4).reshape(-1, outputs, cells.shape[2], cells.shape[4])
    padding = (kernel.shape[2] - 1, kernel.shape[3] - 1)
    packed = functional.conv2d(gradient, kernel, padding=padding).permute(0, 2, 3, 1)
    rows = packed.unflatten(3, (stride, -1)).transpose(2, 3)
    image = rows.reshape(len(rows), rows.shape[1] * stride, -1, channels).permute(0, 3, 1, 2)
    top, left = (0, 0) if layer.padding == "valid" else map(int, layer.padding)
    edges = (-left, size[3] + left - image.shape[3], -top, size[2] + top - image.shape[2])
    return functional.pad(image, edges) if any(edges) else image


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, layer: nn.Conv2d) -> Tensor:
        context.given = layer.weight, layer, images.shape
        return nn.Conv2d.forward(layer, images)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _input_gradient(gradient, *context.given), None


def _is_plain(images: Tensor) -> bool:
    is_altered = torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active()
    return images.ndim == 4 and images.is_cpu and not is_altered


def _forward(layer: nn.Conv2d, images: Tensor) -> Tensor:
    is_attacked = images.requires_grad and not layer.weight.requires_grad
    if is_attacked and _is_plain(images):
        return _Convolution.apply(images, layer)
    return nn.Conv2d.forward(layer, images)


def speed_up_convolutions(module: nn.Module) -> None:
    for layer in filter(_applies, module.modules()):
        layer.forward = partial(_forward, layer)  # type: ignore[arg-type]


class _FirstConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        return _same(images, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """A strided convolution, with channels for each pixel of a cell."""
        flipped, (down, across) = context.weight.flip(2, 3).transpose(0, 1), _CELL
        kernels = [
            functional.pad(flipped, (column, across - 1 - column, row, down - 1 - row))
            for row in range(down)
            for column in range(across)
        ]
        maps = gradient.permute(0, 3, 1, 2)
        cells = functional.conv2d(maps, torch.cat(kernels), None, _CELL, _KERNEL // 2)
        rows = cells.permute(0, 2, 3, 1).unflatten(3, (down, -1)).transpose(2, 3)
        return rows.reshape(*gradient.shape[:3], -1), None


def _same(images: Tensor, weight: Tensor) -> Tensor:
    return functional.conv2d(images.permute(0, 3, 1, 2), weight, padding="same").permute(0, 2, 3, 1)


class SameConvolution(nn.Module):
    """A stride of 1, `same` padding and no bias, on (batch, height, width, channel).

    With many channels, the rows of a picture are Fourier transformed, which leaves a convolution
    down its columns for each frequency. For a 5x5 kernel that takes a third of the multiplications.
    """

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last), False)
        self._transforms: tuple[object, tuple[Tensor, ...]] = (None, ())

    def forward(self, images: Tensor) -> Tensor:
        weight, (batch, height, width, channels) = self.weight, images.shape
        if not _is_plain(images) or weight.requires_grad or weight.shape[2:] != (_KERNEL,) * 2:
            return _same(images, weight)
        has_whole_cells = not (height % _CELL[0] or width % _CELL[1])
        if channels <= _COLOURS and has_whole_cells and images.requires_grad:
            return _FirstConvolution.apply(images, weight)
        if min(weight.shape[:2]) < _MANY_CHANNELS or not _NARROWEST <= width <= _WIDEST:
            return _same(images, weight)
        key, rows = (width, weight.data_ptr(), weight._version), batch * height
        if self._transforms[0] != key:
            self._transforms = key, _fourier_form(weight, width)
        analysis, kernels, synthesis = self._transforms[1]
        spectra = analysis.expand(rows, -1, -1).bmm(images.reshape(rows, width, channels))
        spectra = spectra.view(batch, 1, height, -1).permute(0, 3, 1, 2)
        spectra = functional.conv2d(spectra, kernels, padding="same", groups=len(analysis))
        spectra = spectra.permute(0, 2, 3, 1).reshape(rows, len(analysis), -1)
        return synthesis.expand(rows, -1, -1).bmm(spectra).view(batch, height, width, -1)


@torch.inference_mode(False)
def _fourier_form(weight: Tensor, width: int) -> tuple[Tensor, ...]:
    """Return the transform of a row, the kernels of the frequencies, and the inverse transform.

    Over three phases p that are evenly spread, cos(a + p) cos(b + p) cos(c + p) sums to
    3/4 cos(a + b + c). So three real channels stand for one complex frequency. The two frequencies
    that are real need one channel each.
    """
    reach = weight.shape[3] // 2
    period = width + reach  # what wraps around lands on the padding
    waves = [
        (2 * math.pi * cycles / period, 2 * math.pi * third / 3, share / period)
        for cycles in range(period // 2 + 1)
        for count, share in [(3, 8 / 3) if 2 * cycles % period else (1, 1)]
        for third in range(count)
    ]
    speeds, phases, shares = torch.tensor(waves, dtype=torch.float64).T[:, :, None]
    columns, taps = torch.arange(width), torch.arange(-reach, reach + 1)
    analysis, spectrum, synthesis = (
        (speeds * at + phases).cos() for at in (-columns, taps, columns)
    )
    kernels = torch.einsum("ft,oirt->foir", shares * spectrum, weight.double()).flatten(0, 1)
    kernels = kernels[:, :, None].contiguous(memory_format=torch.channels_last)
    return analysis.T.contiguous().T.to(weight), kernels.to(weight), synthesis.T.to(weight)
