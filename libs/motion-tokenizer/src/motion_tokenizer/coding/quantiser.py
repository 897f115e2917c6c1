"""Between windows in the user's units and rows of coefficients in quantiser steps."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from motion_tokenizer.budget import ErrorBudget
from motion_tokenizer.coding.basis import transforms

# Aim just under a squared budget, so that it still holds when a caller measures in float32.
MARGIN = 0.999


class Layout(NamedTuple):
    """What coding one shape needs."""

    analysis: np.ndarray  # [steps, steps]
    synthesis: np.ndarray  # [steps, steps]
    step_sizes: np.ndarray  # per coefficient, in the user's units
    lanes: np.ndarray  # per coefficient
    groups: np.ndarray  # per channel
    shares: np.ndarray  # per group: the share of its budget that a squared step of error takes


@dataclass(frozen=True, eq=False)
class Quantiser:
    """`step` is in `ErrorBudget.units`; `centres` maps a channel count to the values that count as zero."""

    budget: ErrorBudget
    step: float
    centres: dict[int, tuple[float, ...]]

    @lru_cache(maxsize=256)  # noqa: B019 (a quantiser is a few numbers, so keeping one alive is harmless)
    def layout(self, steps: int, channels: int) -> Layout:
        self.budget.check_channels(channels)
        groups = self.budget.groups(channels)
        return Layout(
            *transforms(self.budget.kind, steps),
            step_sizes=np.tile(self.budget.units(channels) * self.step, steps),
            lanes=np.tile(groups * (self.budget.kind == "wrist"), steps).astype(np.uint8),
            groups=groups,
            shares=self.step**2 / (MARGIN * np.bincount(groups)),
        )

    def analyse(self, windows: np.ndarray) -> np.ndarray:
        """[n, steps, channels] to [n, steps * channels]: all channels of the lowest frequency come first."""
        count, steps, channels = windows.shape
        layout = self.layout(steps, channels)
        windows = np.ascontiguousarray(windows, np.float64)
        if channels in self.centres:
            windows = windows - self.centres[channels]
        rows = (layout.analysis @ windows).reshape(count, steps * channels)
        rows /= layout.step_sizes
        return rows

    def synthesise(self, rows: np.ndarray, out: np.ndarray) -> None:
        """The inverse of `analyse` for rows already multiplied by their step sizes, written into `out`."""
        _, steps, channels = out.shape
        np.matmul(self.layout(steps, channels).synthesis, rows.reshape(out.shape), out)
        if channels in self.centres:
            out += self.centres[channels]
