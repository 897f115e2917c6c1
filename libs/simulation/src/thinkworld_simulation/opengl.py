"""Chooses how MuJoCo draws without a screen."""

import atexit
import ctypes
import importlib
import importlib.util
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from thinkworld_episodes import InputError

_PACKAGES = {
    "egl": "`apt install libegl1 libegl-mesa0 libgl1-mesa-dri` (Fedora: `dnf install mesa-libEGL`)",
    "osmesa": "`apt install libosmesa6`",
}
_MODULES = {"egl": "mujoco.egl", "osmesa": "mujoco.osmesa", "cgl": "mujoco.cgl"}
_thread = threading.local()


def _library(*names: str) -> ctypes.CDLL | None:
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return None


def _has_egl() -> bool:
    # PyOpenGL binds to one platform per process, so trying EGL through it would rule out OSMesa.
    # The library alone proves nothing: it is a dispatcher, often installed without a driver.
    egl = _library("libEGL.so.1")
    if egl is None:
        return False
    egl.eglGetProcAddress.restype = ctypes.c_void_p
    address = egl.eglGetProcAddress(b"eglQueryDevicesEXT")
    if not address:
        return False
    query = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(address)
    devices = ctypes.c_int()
    return bool(query(0, None, ctypes.byref(devices))) and devices.value > 0


def _has_osmesa() -> bool:
    return _library("libOSMesa.so.8", "libOSMesa.so.6", "libOSMesa.so") is not None


def choose_backend() -> str:
    """Returns the user's `MUJOCO_GL`, or else the back end that works on this machine."""
    chosen = os.environ.get("MUJOCO_GL", "").strip().lower()
    if sys.platform != "linux":
        return chosen or ("cgl" if sys.platform == "darwin" else "glfw")
    # Mesa exports its LLVM to the whole process, and a Triton loaded after that crashes on import.
    # torch loads Triton late and unasked, for example when it builds its first optimiser.
    if importlib.util.find_spec("triton"):
        with suppress(ImportError):
            importlib.import_module("triton")
    probes = {"egl": _has_egl, "osmesa": _has_osmesa}
    if chosen:
        if chosen in probes and not probes[chosen]():
            raise OSError(f"MUJOCO_GL={chosen} has no driver here; unset it or run {_PACKAGES[chosen]}")
        return chosen
    for backend, available in probes.items():
        if available():
            return backend
    raise OSError(f"MuJoCo needs EGL or OSMesa to draw; run {_PACKAGES['egl']} or {_PACKAGES['osmesa']}")


def load_mujoco() -> None:
    """Imports MuJoCo with a back end that works."""
    # Mesa's threads cost more than they save on small images, and workers already fill the cores.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    backend = os.environ["MUJOCO_GL"] = choose_backend()
    try:
        importlib.import_module("mujoco")
    except RuntimeError as error:
        raise InputError(f"MuJoCo cannot use MUJOCO_GL={backend} ({error}); unset it") from error


def current_context() -> Any:
    """Makes this thread's OpenGL context current, opening it on first use, and returns it.

    All environments share it, because Mesa compiles its shaders again for each new context.
    """
    if not hasattr(_thread, "context"):
        _thread.context = _open_context()
        atexit.register(_thread.context.free)  # Runs before the back end shuts down.
    _thread.context.make_current()
    return _thread.context


def _open_context() -> Any:
    backend = choose_backend()
    try:
        # `mujoco.GLContext` is fixed by the first import of mujoco, which may have come before our choice.
        # The size does not matter, since MuJoCo draws into buffers of its own.
        context = importlib.import_module(_MODULES.get(backend, "mujoco.glfw")).GLContext(16, 16)
        context.make_current()
    except (ImportError, RuntimeError) as error:
        raise OSError(f"MuJoCo cannot draw with {backend} ({error}); set MUJOCO_GL to another") from error
    return context
