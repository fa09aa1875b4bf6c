"""ONNX's usual operators, in torch. onnx2torch and onnx2pytorch both need torchvision.

Each takes a node's inputs in order, and its attributes by name, so that one which moved from an
attribute to an input is the same argument. An attribute that it lacks raises, and is never ignored.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from robustgate.formats.exported import onnx_layers, onnx_quantised

Whole = Tensor | Sequence[int]


def _ints(given: Whole) -> list[int]:
    return given.flatten().tolist() if isinstance(given, Tensor) else list(given)


def _divide(one: Tensor, other: Tensor) -> Tensor:
    return one.div(other, rounding_mode=None if one.is_floating_point() else "trunc")


def _cast(x: Tensor, to: int, saturate: int = 1) -> Tensor:
    """`saturate` applies only to 8-bit floats, which raise here."""
    return x.to(torch.from_numpy(np.zeros(0, onnx.helper.tensor_dtype_to_np_dtype(to))).dtype)


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


def _constant(**one: object) -> Tensor:
    (value,) = one.values()
    return torch.as_tensor(value)


def _filled(shape: Tensor, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(_ints(shape))


def _reshape(x: Tensor, shape: Whole, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[at] for at, n in enumerate(_ints(shape))])


def _unsqueeze(x: Tensor, axes: Whole) -> Tensor:
    places = _ints(axes)
    return reduce(torch.unsqueeze, sorted(each % (x.ndim + len(places)) for each in places), x)


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    taken = x.index_select(axis, indices.flatten().to(x.device) % x.shape[axis])
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _slice(
    x: Tensor, starts: Whole, ends: Whole, axes: Whole | None = None, steps: Whole | None = None
) -> Tensor:
    first = _ints(starts)
    along = range(len(first)) if axes is None else _ints(axes)
    strides = [1] * len(first) if steps is None else _ints(steps)
    for axis, *limits in zip(along, first, _ints(ends), strides, strict=True):
        kept = range(x.shape[axis])[slice(*limits)]
        if kept.step == 1:
            x = x.narrow(axis, kept.start, len(kept))
        else:
            x = x.index_select(axis, torch.tensor(kept, dtype=torch.long, device=x.device))
    return x


def _split(
    x: Tensor, split: Whole | None = None, *, num_outputs: int, axis: int = 0
) -> Sequence[Tensor]:
    return x.chunk(num_outputs, axis) if split is None else x.split(_ints(split), axis)


def _pad(
    x: Tensor, pads: Whole, value: Any = None, axes: Whole | None = None, mode: str = "constant"
) -> Tensor:
    along = None if axes is None else _ints(axes)
    return onnx_layers.pad(x, _ints(pads), 0 if value is None else float(value), along, mode)


def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(indices.shape[:batch_dims])
    ]
    return x[(*batches, *indices.unbind(-1))]


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add"):
        raise ValueError(f"it reduces by {reduction}")
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    places = indices.long() % x.shape[axis]
    if reduction == "none":
        return x.scatter(axis, places, updates)
    by = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[reduction]
    return x.scatter_reduce(axis, places, updates, by)


def _is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


def _running_sum(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (along,) = _ints(axis)
    sums = x.flip(along).cumsum(along).flip(along) if reverse else x.cumsum(along)
    return (sums - x if exclusive else sums).to(x.dtype)


def _place_of(
    by: Callable[..., Tensor],
    x: Tensor,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - by(x.flip(axis), axis, bool(keepdims))
    return by(x, axis, bool(keepdims))


def _top(
    x: Tensor, k: Tensor | int, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    """Ties go to the lower index. Where no order is asked for, any will do."""
    return [
        part.narrow(axis, 0, int(k))
        for part in x.sort(dim=axis, descending=bool(largest), stable=True)
    ]


def _over_all_later_axes(by: Callable[..., Tensor], x: Tensor, axis: int = 1) -> Tensor:
    return by(x.flatten(axis), -1).reshape(x.shape)


def _reduced(
    by: Callable[..., Tensor],
    x: Tensor,
    axes: Whole | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    along = [] if axes is None else _ints(axes)
    if noop_with_empty_axes and not along:
        return by(x[None], dim=[0], keepdim=False)  # a norm still drops the sign
    return by(x, dim=along or list(range(x.ndim)), keepdim=bool(keepdims))


def _product(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    product = reduce(lambda part, axis: part.prod(axis, keepdim=True), dim, x)
    return product if keepdim else product.squeeze(dim)


def _folded(by: Callable[[Tensor, Tensor], Tensor], *inputs: Tensor) -> Tensor:
    return reduce(by, inputs)


_AS_TORCH_NAMES_THEM = (
    *("Abs", "Add", "Atan", "Ceil", "Cos", "Erf", "Exp", "Floor", "Greater", "Less", "Log"),
    *("MatMul", "Mul", "Neg", "Reciprocal", "Relu", "Sigmoid", "Sign", "Sin", "Sqrt", "Sub"),
    *("Tanh", "Where", "Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "IsNaN", "Round"),
    *("Sinh", "Tan"),
)
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "L1": partial(torch.linalg.vector_norm, ord=1),
    "L2": torch.linalg.vector_norm,
    "SumSquare": lambda x, **along: x.square().sum(**along),
    **dict(LogSumExp=torch.logsumexp, Max=torch.amax, Mean=torch.mean),
    **dict(Min=torch.amin, Prod=_product, Sum=torch.sum),
}

ON_FIRST_INPUT: dict[str, Callable[..., Any]] = {
    **{f"Reduce{name}": partial(_reduced, by) for name, by in _REDUCTIONS.items()},
    "ConstantOfShape": _filled,
    "CumSum": _running_sum,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, _ints(shape))),
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_ints(axes)),
    "Tile": lambda x, repeats: x.repeat(_ints(repeats)),
    "TopK": _top,
    "Trilu": lambda x, k=0, upper=1: (x.triu if upper else x.tril)(int(k)),
    "Unsqueeze": _unsqueeze,
}
"""Their other inputs are shapes and axes, which stay on the host."""

OPERATORS: dict[str, Callable[..., Any]] = {
    **ON_FIRST_INPUT,
    **onnx_layers.LAYERS,
    **onnx_quantised.QUANTISED,
    **{name: getattr(torch, name.lower()) for name in _AS_TORCH_NAMES_THEM},
    **dict(And=operator.and_, Or=operator.or_, Xor=operator.xor, Not=operator.invert),
    **dict(Equal=torch.eq, GreaterOrEqual=torch.ge, LessOrEqual=torch.le, Div=_divide),
    **dict(Cast=_cast, Clip=_clip, Constant=_constant, Gather=_gather),
    **dict(HardSwish=functional.hardswish, Mish=functional.mish),
    **dict(Softplus=functional.softplus, Softsign=functional.softsign),
    **dict(GatherND=_gather_nd, ScatterND=_scatter_nd, ScatterElements=_scatter_elements),
    **dict(ArgMax=partial(_place_of, torch.argmax), ArgMin=partial(_place_of, torch.argmin)),
    "CastLike": lambda x, like, saturate=1: x.to(like.dtype),
    "Celu": lambda x, alpha=1.0: functional.celu(x, alpha),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "Identity": lambda x: x,
    "IsInf": _is_infinite,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "Max": partial(_folded, torch.maximum),
    "Min": partial(_folded, torch.minimum),
    "Mod": lambda x, by, fmod=0: x.fmod(by) if fmod else x.remainder(by),
    "Pow": lambda x, power: x.pow(power).to(x.dtype),
    "PRelu": lambda x, slope: x.where(x > 0, slope * x),
    "Range": lambda *limits: torch.arange(*(x.item() for x in limits), dtype=limits[0].dtype),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * functional.elu(x, alpha),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.long),
    "Size": lambda x: torch.tensor(x.numel()),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Sum": partial(_folded, torch.add),
    "Swish": lambda x, alpha=1.0: x * (alpha * x).sigmoid(),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
}

_BEFORE_OPSET_13: dict[str, Callable[..., Any]] = {
    "LogSoftmax": partial(_over_all_later_axes, torch.log_softmax),
    "Softmax": partial(_over_all_later_axes, torch.softmax),
}


def operators_of(model: onnx.ModelProto) -> dict[str, Callable[..., Any]]:
    """Returns the operators as the model's opset defines them."""
    opset = min(x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))
    return OPERATORS | _BEFORE_OPSET_13 if opset < 13 else OPERATORS
