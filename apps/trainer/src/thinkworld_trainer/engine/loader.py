"""Prepares the coming steps' batches in loader processes."""

import signal
from collections.abc import Generator, Sized
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from thinkworld_trainer.engine.faults import STOP_SIGNALS, is_refusal
from thinkworld_trainer.engine.objective import Batches, Split


def load_steps(
    batches: Batches, split: Split, steps: range, workers: int = 0, pin_memory: bool = False
) -> Generator[Sized, None, None]:
    """Yields `batches(split, step)` for each step, in order."""
    # The dataset is the step numbers, and a worker "collates" each one into that step's batches.
    load = partial(_load, batches, split)
    options: dict[str, Any] = {
        "num_workers": workers,
        "pin_memory": pin_memory,
        "worker_init_fn": _ignore_stop,
    }
    loader: DataLoader = DataLoader(steps, batch_size=None, collate_fn=load, **options)  # type: ignore[arg-type]
    for loaded in loader:
        if isinstance(loaded, Exception):
            raise loaded
        yield loaded


def _load(batches: Batches, split: Split, step: int) -> Sized | Exception:
    try:
        return batches(split, step)
    except Exception as error:
        if not is_refusal(error):
            raise
        return error  # Raised in a worker, it would reach the user wrapped in a traceback.


def _ignore_stop(worker: int) -> None:
    """Ctrl-C and schedulers signal the workers too, and the main process needs them until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
