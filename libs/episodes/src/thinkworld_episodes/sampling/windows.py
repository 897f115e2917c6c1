"""The windows of a source that lie in one split and feed at least one needed target."""

from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.source import Source

Split = Literal["train", "validation"]


def in_split(source: Source, fraction: float, split: Split) -> NDArray[np.bool_]:
    """Marks the episodes of a split, `[episodes]`. Their names decide, not the seed or their order.

    A source with two or more episodes has at least one on each side, and a single episode trains.
    """
    draws = source.index.draws
    held_out = draws < fraction
    if fraction > 0 and len(draws):
        held_out |= draws == draws.min()
        held_out &= draws < draws.max()
    return held_out if split == "validation" else ~held_out


class Windows:
    """Numbers the windows from 0, through spans of consecutive frames: memory grows with the episodes.

    Args:
        source: The dataset.
        needs: A window counts if it feeds one of these targets.
        fraction: The share of the episodes that is held out.
        split: Which side of that split to use.
        episodes: The numbers of the episodes to use, in place of a split.
    """

    def __init__(
        self,
        source: Source,
        needs: Collection[str],
        fraction: float,
        split: Split,
        episodes: Sequence[int] | None = None,
    ) -> None:
        if episodes is None:
            chosen = in_split(source, fraction, split)
        else:
            chosen = np.isin(np.arange(source.episodes), episodes)
        starts = self._starts = source.index.starts
        wanted = [source.index.spans[target] for target in source.targets if target in needs]
        spans = np.concatenate([np.empty((0, 2), np.int64), *wanted])
        spans = spans[chosen[np.searchsorted(starts, spans[:, 0], "right") - 1]]
        spans = spans[np.argsort(spans[:, 0])]
        # Spans of different targets overlap, so each keeps only what no earlier one covers.
        firsts = np.maximum(spans[:, 0], np.r_[0, np.maximum.accumulate(spans[:, 1])][:-1])
        kept = firsts < spans[:, 1]
        self._firsts = firsts[kept]
        self._before = np.r_[0, np.cumsum(spans[kept, 1] - self._firsts)]

    def __len__(self) -> int:
        return int(self._before[-1])

    def row(self, window: int) -> int:
        """The index's row at which the window starts."""
        span = self._before.searchsorted(window, "right") - 1
        return int(self._firsts[span] + window - self._before[span])

    def __getitem__(self, window: int) -> tuple[int, int]:
        """The window's episode and frame."""
        row = self.row(window)
        episode = int(self._starts.searchsorted(row, "right")) - 1
        return episode, row - int(self._starts[episode])
