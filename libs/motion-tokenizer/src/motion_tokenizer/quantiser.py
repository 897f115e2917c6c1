"""Between windows in the user's units and rows of coefficients in quantiser steps."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from motion_tokenizer.basis import transforms
from motion_tokenizer.budget import ErrorBudget


class Layout(NamedTuple):
    """For one channel count: each channel's step and budget group, and each group's squared error limit."""

    step_sizes: np.ndarray
    groups: np.ndarray
    limits: np.ndarray


@dataclass(frozen=True)
class Quantiser:
    """`step` is in units of a channel's share of the budget; `centres` maps a channel count to its means."""

    budget: ErrorBudget
    step: float
    centres: dict[int, tuple[float, ...]]
    _layouts: dict[int, Layout] = field(default_factory=dict, init=False, repr=False, compare=False)

    def layout(self, channels: int) -> Layout:
        if channels not in self._layouts:
            self.budget.check_channels(channels)
            groups = self.budget.groups(channels)
            # Just under the budget, so that it still holds when a caller measures in float32.
            limits = np.bincount(groups) * 0.999 / self.step**2
            self._layouts[channels] = Layout(self.budget.units(channels) * self.step, groups, limits)
        return self._layouts[channels]

    def analyse(self, windows: np.ndarray) -> np.ndarray:
        """[n, steps, channels] to [n, steps * channels]: all channels of the lowest frequency come first."""
        count, steps, channels = windows.shape
        if channels in self.centres:
            windows = windows - np.array(self.centres[channels])
        coefficients = transforms(self.budget.kind, steps)[0] @ windows
        coefficients /= self.layout(channels).step_sizes
        return coefficients.reshape(count, steps * channels)

    def synthesise(self, rows: np.ndarray, out: np.ndarray) -> None:
        """The inverse of `analyse`, written into `out`."""
        _, steps, channels = out.shape
        coefficients = rows.reshape(out.shape) * self.layout(channels).step_sizes
        np.matmul(transforms(self.budget.kind, steps)[1], coefficients, out=out)
        if channels in self.centres:
            out += self.centres[channels]
