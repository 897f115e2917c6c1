"""Between windows in the user's units and rows of coefficients in quantiser steps."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from motion_tokenizer.basis import transforms
from motion_tokenizer.budget import ErrorBudget


class Layout(NamedTuple):
    """For one shape: each coefficient's step, each channel's group, each group's budget share per step²."""

    step_sizes: np.ndarray
    groups: np.ndarray
    shares: np.ndarray


@dataclass(frozen=True, eq=False)
class Quantiser:
    """`step` is in `ErrorBudget.units`; `centres` maps a channel count to the values that count as zero."""

    budget: ErrorBudget
    step: float
    centres: dict[int, tuple[float, ...]]

    def layout(self, steps: int, channels: int) -> Layout:
        return _layout(self.budget, self.step, steps, channels)

    def analyse(self, windows: np.ndarray) -> np.ndarray:
        """[n, steps, channels] to [n, steps * channels]: all channels of the lowest frequency come first."""
        count, steps, channels = windows.shape
        windows = np.ascontiguousarray(windows, np.float64)
        if channels in self.centres:
            windows = windows - self.centres[channels]
        rows = (transforms(self.budget.kind, steps)[0] @ windows).reshape(count, steps * channels)
        rows /= self.layout(steps, channels).step_sizes
        return rows

    def synthesise(self, rows: np.ndarray, out: np.ndarray) -> None:
        """The inverse of `analyse` for rows already multiplied by their step sizes, written into `out`."""
        _, steps, channels = out.shape
        np.matmul(transforms(self.budget.kind, steps)[1], rows.reshape(out.shape), out=out)
        if channels in self.centres:
            out += self.centres[channels]


@lru_cache(maxsize=128)
def _layout(budget: ErrorBudget, step: float, steps: int, channels: int) -> Layout:
    budget.check_channels(channels)
    groups = budget.groups(channels)
    # Aim just under the budget, so that it still holds when a caller measures in float32.
    shares = step**2 / (0.999 * np.bincount(groups))
    return Layout(np.tile(budget.units(channels) * step, steps), groups, shares)
