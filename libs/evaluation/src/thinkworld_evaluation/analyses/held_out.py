"""The windows to analyse: all different, spread evenly over the sources, and decoded on demand."""

from collections.abc import Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from thinkworld_episodes import MixtureConfig, Sample, Source
from thinkworld_episodes.sampling.windows import Windows
from thinkworld_evaluation.sources import Selection, revealing
from thinkworld_policy import Processor, TooLongError

_CACHE_BYTES = 256 * 2**20


class WindowIndex(NamedTuple):
    source: Source
    episode: int
    frame: int


class HeldOut(Sequence[Sample]):
    """Held-out samples that have a future frame.

    The sources take turns, each in a fixed random order, so the first few samples are a fair choice of examples.

    Args:
        selections: The episodes to draw from.
        mixture: How they are read.
        count: The most windows to draw.
        processor: The model's. A window that is too long for it is left out.
    """

    def __init__(
        self, selections: Sequence[Selection], mixture: MixtureConfig, count: int, processor: Processor
    ) -> None:
        self._mixture = mixture
        self._cache: dict[int, Sample] = {}
        self.indices: list[WindowIndex] = []
        self.notes: list[str] = []
        self.largest_bytes = 1
        """The size of the largest sample's images."""
        drawn = [self._draw(selection, count) for selection in selections]
        faults, free_bytes = [], _CACHE_BYTES
        for index in islice((index for turn in zip_longest(*drawn) for index in turn if index), count):
            try:
                sample = self._read(index)
                processor.example(sample, 0, {"future"})
            except (OSError, TooLongError) as error:
                faults.append(f"{index.source.name}: {error}")
                continue
            images = (*sample.observation.images.values(), *sample.observation.history, sample.future)
            size = sum(image.nbytes for image in images if image is not None)
            self.largest_bytes, free_bytes = max(self.largest_bytes, size), free_bytes - size
            if free_bytes >= 0:
                self._cache[len(self.indices)] = sample
            self.indices.append(index)
        if faults:
            self.notes.append(f"{len(faults)} windows could not be used. The first is from {faults[0]}")

    @property
    def episodes(self) -> list[str]:
        """A name for each sample's episode."""
        return [f"{index.episode} of {index.source.name}" for index in self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        return self._cache.get(index) or self._read(self.indices[index])

    def _read(self, index: WindowIndex) -> Sample:
        return index.source.sample(index.episode, index.frame, self._mixture)

    def _draw(self, selection: Selection, count: int) -> list[WindowIndex]:
        source = revealing(selection.source, "wrists")
        windows = Windows(source, {"future"}, 0, "train", episodes=selection.episodes)
        if selection.episodes and not len(windows):
            self.notes.append(
                f"No episode that could be used of {source.name} has a window with a future frame."
            )
        rng = np.random.default_rng(crc32(source.name.encode()))
        picks = rng.choice(len(windows), min(count, len(windows)), replace=False)
        return [WindowIndex(source, *windows[pick]) for pick in picks.tolist()]
