"""Keeps a measurement's numbers independent of the process around it."""

import ctypes
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch.nn.attention import SDPBackend, sdpa_kernel

from robustgate.core.devices import cudnn_set, float32_flags, gpus_in_use

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def _reuse_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and an attack would fault them in again at each
    iteration. In a virtual machine that can take longer than the attack.
    """
    with suppress(OSError, AttributeError, TypeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


@cache
def _bind_triton_to_its_own_llvm() -> None:
    """An OpenGL context makes Mesa's LLVM global, and a triton that loads later crashes on it.

    torch's optimisers and torchvision both import triton, so its library is loaded ahead of them.
    If a team's code has opened a context already, the library is told to prefer its own symbols.
    """
    triton = find_spec("triton")
    for folder in (triton and triton.submodule_search_locations) or ():
        with suppress(OSError, AttributeError, TypeError):  # another layout or system
            is_late = hasattr(ctypes.CDLL(None), "LLVMContextCreate")
            mode = os.RTLD_DEEPBIND if is_late else os.RTLD_LOCAL
            ctypes.CDLL(str(Path(folder, "_C", "libtriton.so")), mode)


_thread_pools = cache(ThreadpoolController)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The global generators of Python, numpy, torch and our GPUs, which are then put back."""
    python_state, numpy_state, gpus = random.getstate(), np.random.get_state(), gpus_in_use()
    try:
        with torch.random.fork_rng(devices=gpus):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            for index in gpus:
                torch.cuda.default_generators[index].manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _repeatable_kernels() -> Iterator[None]:
    """Some CUDA kernels add up in the order in which threads finish. One with no other form warns.

    The fused attention kernels have a repeatable backward pass, but use it only where all other
    kernels would raise in place of warning. So attention takes the plain kernel.
    """
    was_on = torch.are_deterministic_algorithms_enabled()
    is_strict = was_on and not torch.is_deterministic_algorithms_warn_only_enabled()
    if is_strict or not gpus_in_use():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=was_on)


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """One thread, since float sums depend on the count; and seeded global generators.

    Nothing here draws from those, but a user's environment or factory may.
    """
    threads = torch.get_num_threads()
    _reuse_freed_memory()
    _bind_triton_to_its_own_llvm()
    torch.set_num_threads(1)
    try:
        with (
            seeded(seed),
            torch.inference_mode(False),
            _thread_pools().limit(limits=1, user_api="blas"),
            cudnn_set(deterministic=True, benchmark=False, **float32_flags()),
            _repeatable_kernels(),
        ):
            yield
    finally:
        torch.set_num_threads(threads)
