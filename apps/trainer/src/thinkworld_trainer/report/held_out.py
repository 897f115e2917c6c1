"""The windows to analyse: different ones, spread evenly over the sources, and decoded on demand."""

from collections.abc import Collection, Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from thinkworld_episodes import Sample, Source
from thinkworld_episodes.sampling.windows import Windows
from thinkworld_policy import Processor, TooLongError
from thinkworld_trainer.data import Data, with_wrists

_KEPT_BYTES = 256 * 2**20


class Place(NamedTuple):
    source: Source
    episode: int
    frame: int


class HeldOut(Sequence[Sample]):
    """The sources take turns, each in a fixed random order, so any first few are a fair choice of examples."""

    def __init__(self, data: Data, count: int, processor: Processor, whole: Collection[str] = ()) -> None:
        """`whole` names the sources of which any episode may be used."""
        self._config = data.config
        self._kept: dict[int, Sample] = {}
        self.places: list[Place] = []
        self.notes: list[str] = []
        self.largest = 1
        """The bytes of the largest sample's pictures."""
        drawn = [self._draw(with_wrists(source), count, source.name in whole) for source in data.sources]
        faults, room = [], _KEPT_BYTES
        for place in islice((place for turn in zip_longest(*drawn) for place in turn if place), count):
            try:
                sample = self._read(place)
                processor.example(sample, 0, {"future"})
            except (OSError, TooLongError) as error:
                faults.append(f"{place.source.name}: {error}")
                continue
            seen = sample.observation
            size = sum(
                p.nbytes for p in (*seen.images.values(), *seen.history, sample.future) if p is not None
            )
            self.largest, room = max(self.largest, size), room - size
            if room >= 0:
                self._kept[len(self.places)] = sample
            self.places.append(place)
        if faults:
            self.notes.append(f"{len(faults)} windows could not be used. The first is of {faults[0]}")

    @property
    def episodes(self) -> list[str]:
        return [f"{place.episode} of {place.source.name}" for place in self.places]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        return self._kept.get(index) or self._read(self.places[index])

    def _read(self, place: Place) -> Sample:
        return place.source.sample(place.episode, place.frame, self._config)

    def _draw(self, source: Source, count: int, whole: bool) -> list[Place]:
        if whole:
            windows = Windows(source, {"future"}, 0, "train")
        else:
            windows = Windows(source, {"future"}, self._config.validation_fraction, "validation")
        if not len(windows) and source.format != "questions":
            self.notes.append(
                f"{source.name} has no {'' if whole else 'held-out '}window with a future frame."
            )
        rng = np.random.default_rng(crc32(source.name.encode()))
        picks = rng.choice(len(windows), min(count, len(windows)), replace=False)
        return [Place(source, *windows[pick]) for pick in picks.tolist()]
