"""What the `thinkworld` and `thinkworld-serve` commands share: a process's settings, and errors as one line."""

import ctypes
import errno
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_FULL = (errno.ENOSPC, errno.EDQUOT)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def as_command() -> Iterator[None]:
    """Enter it before importing torch. Bad input then ends the process with one line and no traceback."""
    # By default torch's idle threads spin for so long that one busy program beside them slows a step 40-fold.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Importing torch and transformers makes a million lasting objects, and each full collection visits them all.
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 500)
    try:
        yield
    except (ValueError, OSError) as error:
        if os.environ.get("THINKWORLD_TRACEBACK") or not _is_the_users(error):
            raise
        sys.exit(f"Error: {_one_line(error)}")
    finally:
        gc.set_threshold(*thresholds)


def tune_for_training() -> None:
    """Lifts two of the operating system's defaults that stop or slow a training process."""
    # Every tensor that a loader worker has prepared holds a file open, and the usual limit is 1,024.
    with suppress(ImportError, ValueError, OSError):
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # glibc returns a step's tensors to the system, and the next step then takes a page fault for each 4 kB.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def _is_the_users(error: Exception) -> bool:
    """Whether the input or the machine is at fault. Any other error is our bug, and keeps its traceback."""
    from pydantic import ValidationError

    return isinstance(error, OSError | ValidationError) or getattr(error, "is_input_error", False)


def _one_line(error: Exception) -> str:
    """Our own errors name their cause and their remedy. Those of the system and of pydantic get one here."""
    from pydantic import ValidationError

    text = str(error)
    if isinstance(error, OSError) and error.strerror and error.filename:
        remedy = "free some disk space" if error.errno in _FULL else "check the path, and that you may use it"
        text = f"Cannot use {error.filename} ({error.strerror}): {remedy}."
    elif isinstance(error, ValidationError):
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or error.title
        text = (
            f"{where} is {first['input']!r:.80} ({first['msg'].removeprefix('Value error, ')}): correct it."
        )
    return " ".join(text.split())
