"""ONNX's dense, convolutional, normalising and recurrent layers, in torch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Sizes = Sequence[int]
Activations = Sequence[Callable[[Tensor], Tensor]]
Cell = Callable[[Activations, Tensor, Tensor, Tensor, list[Tensor]], list[Tensor]]
"""Takes what the input adds to the gates, the recurrent weights, their bias and the state."""

_ACTIVATIONS = {"sigmoid": torch.sigmoid, "tanh": torch.tanh, "relu": torch.relu}


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    a, b = a.T if trans_a else a, b.T if trans_b else b
    return alpha * (a @ b) if c is None else torch.addmm(c, a, b, beta=beta, alpha=alpha)


def _padded(
    x: Tensor, reach: Sizes, strides: Sizes, pads: Sizes, auto_pad: str, value: float = 0.0
) -> Tensor:
    if auto_pad.startswith("SAME"):
        windows = zip(x.shape[2:], reach, strides, strict=True)
        total = [max(0, (math.ceil(n / by) - 1) * by + wide - n) for n, wide, by in windows]
        fewer, more = [each // 2 for each in total], [each - each // 2 for each in total]
        pads = fewer + more if auto_pad == "SAME_UPPER" else more + fewer
    return pad(x, pads, value, range(2, x.ndim)) if any(pads) else x


def _reach(kernel: Sizes, dilations: Sizes) -> list[int]:
    return [(size - 1) * by + 1 for size, by in zip(kernel, dilations, strict=True)]


def _without_idle_windows(pooled: Tensor, x: Tensor, strides: Sizes, pads: Sizes) -> Tensor:
    """`ceil_mode` may add a last window that starts in the padding, and ONNX drops that one."""
    for axis, (stride, before) in enumerate(zip(strides, pads, strict=False), 2):
        starts = math.ceil((x.shape[axis] + before) / stride)
        pooled = pooled.narrow(axis, 0, min(starts, pooled.shape[axis]))
    return pooled


def pad(
    x: Tensor, pads: Sizes, value: float = 0.0, axes: Sizes | None = None, mode: str = "constant"
) -> Tensor:
    """torch's own pads only the last axes in any mode but the constant one."""
    along = range(x.ndim) if axes is None else axes
    for axis, before, after in zip(along, pads[: len(along)], pads[len(along) :], strict=True):
        if not (before or after):
            continue
        if mode == "constant":
            x = functional.pad(x.movedim(axis, -1), (before, after), value=value).movedim(-1, axis)
        else:
            kept = np.arange(x.shape[axis])[max(-before, 0) : x.shape[axis] + min(after, 0)]
            places = np.pad(kept, (max(before, 0), max(after, 0)), mode)  # type: ignore[call-overload]
            x = x.index_select(axis, torch.tensor(places, device=x.device))
    return x


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    auto_pad: str = "NOTSET",
    group: int = 1,
) -> Tensor:
    ones = [1] * (x.ndim - 2)
    strides, dilations = strides or ones, dilations or ones
    x = _padded(x, _reach(weight.shape[2:], dilations), strides, pads, auto_pad)
    return getattr(functional, f"conv{len(ones)}d")(x, weight, bias, strides, 0, dilations, group)


def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,  # of the indices, an output that is not converted
) -> Tensor:
    ones = [1] * len(kernel_shape)
    strides, dilations = strides or ones, dilations or ones
    padded = _padded(x, _reach(kernel_shape, dilations), strides, pads, auto_pad, -math.inf)
    pool = getattr(functional, f"max_pool{len(ones)}d")
    pooled = pool(padded, kernel_shape, strides, 0, dilations, bool(ceil_mode))
    return _without_idle_windows(pooled, x, strides, pads)


def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    if set(dilations) - {1}:
        raise ValueError("it is dilated")
    strides = strides or [1] * len(kernel_shape)

    def pooled(values: Tensor) -> Tensor:
        values = _padded(values, kernel_shape, strides, pads, auto_pad)
        pool = getattr(functional, f"avg_pool{len(kernel_shape)}d")
        means = pool(values, kernel_shape, strides, 0, bool(ceil_mode))
        return _without_idle_windows(means, x, strides, pads)

    return pooled(x) if count_include_pad else pooled(x) / pooled(torch.ones_like(x))


def _batch_norm(
    x: Tensor,
    *weights: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # only training reads it
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise ValueError("it is in training mode")
    scale, bias, mean, variance = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in weights)
    return (x - mean) * (scale * (variance + epsilon).rsqrt()) + bias


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if stash_type != 1:
        raise ValueError("its sums are not in float32")
    scaled = functional.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if stash_type != 1:
        raise ValueError("its sums are not in float32")
    return functional.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return functional.group_norm(x, x.shape[1], scale, bias, epsilon)


def _rnn_cell(
    activations: Activations, given: Tensor, weight: Tensor, bias: Tensor, state: list[Tensor]
) -> list[Tensor]:
    return [activations[0](given + functional.linear(state[0], weight, bias))]


def _lstm_cell(
    is_coupled: int,
    activations: Activations,
    given: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: list[Tensor],
) -> list[Tensor]:
    gate, squash_input, squash_output = activations
    admit, emit, keep, new = (given + functional.linear(state[0], weight, bias)).chunk(4, -1)
    admitted = gate(admit)
    cell = (1 - admitted if is_coupled else gate(keep)) * state[1] + admitted * squash_input(new)
    return [gate(emit) * squash_output(cell), cell]


def _gru_cell(
    resets_last: int,
    activations: Activations,
    given: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: list[Tensor],
) -> list[Tensor]:
    (gate, squash), (hidden,), new = activations, state, slice(2 * weight.shape[1], None)
    recalled = functional.linear(hidden, weight, bias)
    keep, reset = gate((given + recalled)[:, : new.start]).chunk(2, -1)
    if resets_last:
        past = reset * recalled[:, new]
    else:
        past = functional.linear(reset * hidden, weight[new], bias[new])
    return [keep * hidden + (1 - keep) * squash(given[:, new] + past)]


def _recurrent(
    cell: Cell,
    parts: int,
    usual: list[str],
    inputs: Sequence[Any],
    *,
    hidden_size: int,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
) -> list[Tensor]:
    """Returns the outputs of every step, and then each part of the last state."""
    padded: list[Any] = [*inputs, *[None] * (5 + parts - len(inputs))]
    x, weights, recurrent, biases, lengths, *first = padded
    names = [name.lower() for name in activations or usual * len(weights)]
    if layout or len(first) > parts or set(names) - set(_ACTIVATIONS):
        raise ValueError("it has peepholes or a rare activation, or its batch comes first")
    runs = []
    for index, (weight, own) in enumerate(zip(weights, recurrent, strict=True)):
        functions = [_ACTIVATIONS[name] for name in names[index * len(usual) :][: len(usual)]]
        bias = weight.new_zeros(2, len(weight)) if biases is None else biases[index].chunk(2)
        state = [
            weight.new_zeros(x.shape[1], hidden_size) if s is None else s[index] for s in first
        ]
        order, outputs = -1 if index or direction == "reverse" else 1, []
        for step, given in list(enumerate(functional.linear(x, weight, bias[0])))[::order]:
            before, state = state, cell(functions, given, own, bias[1], state)
            outputs.append(state[0])
            if lengths is not None:
                is_running = step < lengths[:, None]
                outputs[-1] = outputs[-1] * is_running
                state = [new.where(is_running, old) for new, old in zip(state, before, strict=True)]
        runs.append([torch.stack(outputs[::order]), *state])
    steps, *last = zip(*runs, strict=True)
    return [torch.stack(steps, 1), *map(torch.stack, last)]


def _rnn(*inputs: Tensor | None, **settings: Any) -> list[Tensor]:
    return _recurrent(_rnn_cell, 1, ["tanh"], inputs, **settings)


def _lstm(*inputs: Tensor | None, input_forget: int = 0, **settings: Any) -> list[Tensor]:
    cell = partial(_lstm_cell, input_forget)
    return _recurrent(cell, 2, ["sigmoid", "tanh", "tanh"], inputs, **settings)


def _gru(*inputs: Tensor | None, linear_before_reset: int = 0, **settings: Any) -> list[Tensor]:
    cell = partial(_gru_cell, linear_before_reset)
    return _recurrent(cell, 1, ["sigmoid", "tanh"], inputs, **settings)


LAYERS: dict[str, Callable[..., Any]] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "GRU": _gru,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LSTM": _lstm,
    "MaxPool": _max_pool,
    "RMSNormalization": _rms_norm,
    "RNN": _rnn,
}
