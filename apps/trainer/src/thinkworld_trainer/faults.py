"""What the machine does to a run, signals and shortages, turned into a clean stop with one line."""

import errno
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from thinkworld_episodes import InputError
from thinkworld_trainer.machine import MachineConfig

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(Exception):
    """A signal asked the run to stop, and it has saved."""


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
        remedy = f"--set machine.micro_batch={config.micro_batch // 2}"
        if config.micro_batch == 1:
            remedy = "more GPUs or LoRA, since machine.micro_batch is already 1"
        if not config.activation_checkpointing:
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
