"""Where a victim runs."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

from robustgate.core.errors import GateError

_faults: dict[int, str | None] = {}
"""For each GPU that was tried, why it cannot be used."""


def _try(index: int) -> None:
    """`device_count` asks only the driver, which may be too old for torch, or torch for the GPU."""
    # cuBLAS repeats its sums only if this is set before its first call.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    ones = torch.ones(2, 2, device=torch.device("cuda", index))
    (ones @ ones).sum().item()


def _fault_of(index: int) -> str | None:
    if index not in _faults:
        try:
            _try(index)
            _faults[index] = None
        except Exception as error:  # torch raises several kinds, AssertionError among them
            _faults[index] = (str(error).strip() or type(error).__name__).splitlines()[0]
    return _faults[index]


def gpus_in_use() -> list[int]:
    return [index for index, fault in _faults.items() if fault is None]


def choose_device(request: str | torch.device = "auto", worker: int = 0) -> torch.device:
    """`auto` and `cuda` spread workers over the GPUs. Only `auto` falls back on the CPU."""
    request = re.sub(r"^cpu:\d+$", "cpu", str(request))
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", request)
    if match is None:
        raise GateError(f"unknown device '{request}': use auto, cpu, cuda or cuda:N")
    gpus = 0 if request == "cpu" else torch.cuda.device_count()
    if request in ("auto", "cpu") and not gpus:
        return torch.device("cpu")
    index = int(match[1]) if match[1] else worker % max(gpus, 1)
    if index >= gpus:
        fault: str | None = f"torch {torch.__version__} sees {gpus} CUDA devices"
    elif fault := _fault_of(index):
        fault = f"it does not work ({fault})"
    if fault and request != "auto":
        raise GateError(
            f"the device {request} was asked for, but {fault}. The device `auto` would fall "
            "back on the CPU."
        )
    return torch.device("cpu") if fault else torch.device("cuda", index)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    broken = [f"cuda:{index} does not work: {fault}" for index, fault in _faults.items() if fault]
    return f"{device} ({broken[0]})" if broken else str(device)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def precision() -> list[object]:
    """Whether float32 may be rounded, as to TF32.

    Once a program has used the settings that came with torch 2.9, reading the older ones raises.
    """
    backends = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return [torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32]
    cudnn, onednn = backends.cudnn, backends.mkldnn
    parts = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn)  # type: ignore[attr-defined]
    return [part.fp32_precision for part in parts]


def float32_flags() -> dict[str, bool]:
    """The cuDNN flags that keep a float32 victim in float32, as it is on the CPU and in ONNX.

    By default torch rounds convolutions and RNNs to TF32. They stay so only for a program that has
    asked for TF32 in matrix products, or that has used the newer settings.
    """
    with suppress(RuntimeError):  # it has used the newer settings
        backends = torch.backends
        if gpus_in_use() and backends.cudnn.allow_tf32 and not backends.cuda.matmul.allow_tf32:
            return {"allow_tf32": False}
    return {}


@contextmanager
def cudnn_set(**flags: bool) -> Iterator[None]:
    """`cudnn.flags` would reset the flags that it is not given, and read the older TF32 one."""
    cudnn = torch.backends.cudnn
    before = {name: getattr(cudnn, name) for name in flags}
    try:
        for name, value in flags.items():
            setattr(cudnn, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(cudnn, name, value)
