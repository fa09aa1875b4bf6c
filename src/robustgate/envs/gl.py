"""Chooses an OpenGL back end for MuJoCo. Import this before MuJoCo, which decides on import."""

import atexit
import os
import sys
import weakref
from ctypes import CFUNCTYPE, POINTER, byref, c_int, c_ssize_t, c_uint, c_void_p
from ctypes.util import find_library
from importlib import import_module
from typing import Any

from robustgate.core.errors import GateError

INSTALL_MESA = "sudo apt-get install -y libegl1 libgl1 libopengl0 libgl1-mesa-dri"
_EGL_CUDA_DEVICE_NV = 0x323A
_RELEASES: list[weakref.finalize] = []


def _best_back_end() -> str:
    if sys.platform != "linux":
        return "cgl" if sys.platform == "darwin" else "glfw"
    if find_library("EGL"):
        return "egl"
    if find_library("OSMesa"):
        return "osmesa"
    return "glfw" if os.environ.get("DISPLAY") else "disable"


def _no_renderer(cause: str) -> GateError:
    return GateError(
        f"cannot render: {cause}. On Debian or Ubuntu, run `{INSTALL_MESA}`, "
        "and leave MUJOCO_GL unset."
    )


def choose_back_end() -> str:
    if not os.environ.get("MUJOCO_GL"):
        os.environ["MUJOCO_GL"] = _best_back_end()
    # Mesa's software rasteriser loses more to its threads than it gains on small frames.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    return os.environ["MUJOCO_GL"].lower()


def import_simulator(module: str) -> Any:
    """Import a module that loads MuJoCo's GL bindings."""
    back_end = choose_back_end()
    try:
        import_module("mujoco")
        imported = import_module(module)
    except ModuleNotFoundError:
        raise
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        raise _no_renderer(f"MUJOCO_GL={back_end} does not load ({error})") from error
    release_at_exit()
    return imported


def release_at_exit(*releases: weakref.finalize) -> None:
    """MuJoCo and dm_control each close the display at exit, and the newest hook runs first."""
    _RELEASES[:] = [release for release in (*_RELEASES, *releases) if release.alive]
    for release in _RELEASES:
        atexit.unregister(release)
        atexit.register(release)


def _cuda_index(egl: Any, device: object) -> int | None:
    address = egl.eglGetProcAddress("eglQueryDeviceAttribEXT")
    signature = CFUNCTYPE(c_uint, c_void_p, c_int, POINTER(c_ssize_t))
    index = c_ssize_t()
    is_cuda = address and signature(address)(device, _EGL_CUDA_DEVICE_NV, byref(index))
    egl.eglGetError()  # or MuJoCo would take what a device without CUDA raised as its own
    return index.value if is_cuda else None


def _render_beside_the_victim() -> None:
    """MuJoCo takes EGL's first device, which may be a GPU that this job was not given."""
    from robustgate.core.devices import gpus_in_use

    if not (gpus := gpus_in_use()) or "MUJOCO_EGL_DEVICE_ID" in os.environ:
        return
    egl = import_module("mujoco.egl.egl_ext")
    indices = [_cuda_index(egl, device) for device in egl.eglQueryDevicesEXT()]
    if gpus[0] in indices:
        os.environ["MUJOCO_EGL_DEVICE_ID"] = str(indices.index(gpus[0]))


def open_context(width: int, height: int) -> Any:
    back_end = choose_back_end()
    if back_end not in ("egl", "osmesa", "glfw", "cgl"):
        raise _no_renderer(f"no OpenGL library is in use (MUJOCO_GL={back_end})")
    try:
        if back_end == "egl":
            _render_beside_the_victim()
        context = import_module(f"mujoco.{back_end}").GLContext(width, height)
        context.make_current()
    except Exception as error:  # each back end raises its own kinds
        raise _no_renderer(f"the {back_end} back end failed ({error})") from error
    return context
