"""The operators of quantised ONNX graphs, in torch.

Whole numbers are held as floats, and rounding has the slope 1, so an attack gets the gradient of
the network that was quantised, taken at the values that the quantised one computes.
"""

from collections.abc import Callable
from typing import Any

import onnx
import torch
from torch import Tensor

from robustgate.formats.exported.onnx_layers import LAYERS
from robustgate.formats.exported.onnx_pruning import nodes_within

_BYTE = 255
_SCALED_BY_THE_CALL = ("DynamicQuantize", "QAttention")


def _kinds(model: onnx.ModelProto) -> set[str]:
    inner = (node for function in model.functions for node in function.node)
    return {node.op_type for node in nodes_within([*model.graph.node, *inner])}


def is_quantised(model: onnx.ModelProto) -> bool:
    return any("Quantize" in kind for kind in _kinds(model))


def has_scales_per_call(model: onnx.ModelProto) -> bool:
    """Dynamic quantisation takes its scales from all the rows of a call."""
    return any(kind.startswith(_SCALED_BY_THE_CALL) for kind in _kinds(model))


def _rounded(x: Tensor) -> Tensor:
    return x.detach().round() + (x - x.detach())


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """One value for the whole of `x`, or one for each place along an axis."""
    if values.numel() == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    return x.float() if zero is None else x.float() - _along(zero.float(), x, axis)


def _quantise_dynamically(x: Tensor) -> list[Tensor]:
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = torch.where(high > low, (high - low) / _BYTE, 1.0)
    zero = (-low / scale).round()
    levels = _rounded(x / scale) + zero
    # The range is that of the values, so only rounding can leave it, and that keeps its slope.
    return [levels + (levels.clamp(0, _BYTE) - levels).detach(), scale, zero]


def _quantise(x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1) -> Tensor:
    limits = torch.iinfo(torch.uint8 if zero is None else zero.dtype)
    levels = _rounded(x / _along(scale, x, axis))
    levels = levels if zero is None else levels + _along(zero.float(), x, axis)
    return levels.clamp(limits.min, limits.max)


def _dequantise(x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1) -> Tensor:
    return _centred(x, zero, axis) * _along(scale, x, axis)


def _product(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


def _convolution(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **keys: Any
) -> Tensor:
    return LAYERS["Conv"](_centred(x, x_zero, 1), _centred(w, w_zero, 0), **keys)


def _scaled_product(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    levels, scale, zero = _quantise_dynamically(a)
    product = _dequantise(levels, scale, zero) @ _dequantise(b, b_scale, b_zero, -1)
    return product if bias is None else product + bias


def _lstm(x: Tensor, w: Tensor, r: Tensor, *others: Any, **keys: Any) -> Any:
    """Its weights are stored transposed. The rounding of its inputs and its state is left out."""
    *usual, w_scale, w_zero, r_scale, r_zero = others

    def restored(weights: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        shape = (len(weights), 1, -1)
        return ((weights.float() - zero.float().reshape(shape)) * scale.reshape(shape)).mT

    while usual and usual[-1] is None:
        usual.pop()
    weights = restored(w, w_scale, w_zero), restored(r, r_scale, r_zero)
    return LAYERS["LSTM"](x, *weights, *usual, **keys)


QUANTISED: dict[str, Callable[..., Any]] = {
    "ConvInteger": _convolution,
    "DequantizeLinear": _dequantise,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "MatMulInteger": _product,
    "QuantizeLinear": _quantise,
    "com.microsoft.DynamicQuantizeLSTM": _lstm,
    "com.microsoft.DynamicQuantizeMatMul": _scaled_product,
}
