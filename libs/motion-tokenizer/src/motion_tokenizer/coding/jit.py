"""Compiles the inner loops.

numba renews a cached function only when its own file changes, so functions that call each other share a file.
"""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Single-threaded, so safe after a fork; cached beside the source or else in the user's cache folder."""
    # The loops allocate nothing, so they skip reference counting (`_nrt`): quicker to compile and run.
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither folder is writable: compile in each process.
        return numba.njit(**options)(function)
