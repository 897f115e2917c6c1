"""Turns signals and shortages into a clean stop with a one-line message."""

import errno
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from thinkworld_trainer.engine.config import MachineConfig

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class InputError(ValueError):
    """A setting or a file is wrong. The message names the cause and the remedy."""

    is_input_error = True


class Stopped(Exception):
    """A signal asked the run to stop, and it has saved. Its argument says where."""

    def __str__(self) -> str:
        return f"Stopped and saved {self.args[0]}. Run the same command to go on."


def is_refusal(error: Exception) -> bool:
    """Whether an error is the user's or the machine's to mend, and not a bug."""
    return isinstance(error, OSError) or getattr(error, "is_input_error", False)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turns Ctrl-C and SIGTERM into a flag, so that the step ends and is saved."""
    stop = threading.Event()
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def explained_shortages(out: Path, config: MachineConfig) -> Iterator[None]:
    """Rewords a lack of memory or disk space as an error that names the remedy."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if str(error).startswith("DataLoader worker"):
            raise OSError(
                "A loader process died, most likely for want of memory or of room in /dev/shm. What was saved before"
                " is intact: run again with a smaller machine.workers."
            ) from error
        # Only a GPU's allocator has an exception of its own.
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate" in str(error)):
            raise
        remedy = f"--set machine.micro_batch={2 if config.micro_batch == 'auto' else config.micro_batch // 2}"
        if config.micro_batch == 1:
            remedy = "more GPUs or LoRA, since machine.micro_batch is already 1"
        if config.activation_checkpointing is not True:
            remedy = f"--set machine.activation_checkpointing=true, or with {remedy}"
        raise InputError(
            f"Out of memory; what was saved before is intact. Run again with {remedy}."
        ) from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(
                f"Cannot write {error.filename or out} ({error.strerror}). What was saved before is intact:"
                " free some disk space and run the same command again."
            ) from error
        raise
