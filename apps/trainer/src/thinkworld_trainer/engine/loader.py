"""Prepares the coming steps' batches in loader processes."""

import signal
from collections.abc import Generator, Sized
from dataclasses import dataclass

from torch.utils.data import DataLoader, Dataset

from thinkworld_trainer.engine.faults import STOP_SIGNALS, is_refusal
from thinkworld_trainer.engine.objective import Batches, Split


def load_steps(
    batches: Batches, split: Split, steps: range, workers: int = 0, pin_memory: bool = False
) -> Generator[Sized, None, None]:
    """Yields `batches(split, step)` for each step, in order."""
    loader = DataLoader(
        _Steps(batches, split),
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin_memory,
        worker_init_fn=_ignore_stop,
    )
    for loaded in loader:
        if isinstance(loaded, Exception):
            raise loaded
        yield loaded


@dataclass(frozen=True)
class _Steps(Dataset[Sized | Exception]):
    batches: Batches
    split: Split

    def __getitem__(self, step: int) -> Sized | Exception:
        try:
            return self.batches(self.split, step)
        except Exception as error:
            if not is_refusal(error):
                raise
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.


def _unchanged(loaded: object) -> object:
    return loaded


def _ignore_stop(worker: int) -> None:
    """Ctrl-C and schedulers signal the workers too, and the main process needs them until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
