"""Compiles the inner loops. Only the kernel modules import this, and only when first used."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Single-threaded, so safe after a fork; cached beside the source or else in the user's cache folder."""
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither folder is writable: compile in each process.
        return numba.njit(**options)(function)
