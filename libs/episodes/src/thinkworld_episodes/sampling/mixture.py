"""An endless, deterministic stream of samples from weighted sources."""

import logging
import math
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence

from thinkworld_episodes.config import TARGETS, MixtureConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.sampling.order import Interleaving, scramble, shuffled, shuffled_in_groups
from thinkworld_episodes.sampling.windows import Split, Windows
from thinkworld_episodes.source import Source
from thinkworld_episodes.types import Sample, WristPath

log = logging.getLogger(__name__)

# After this many undecodable windows in a row, the fault is not a few frames but the disk or the files.
MAX_REPLACEMENTS = 32
NEIGHBOURS = 4
MAX_GAP = 0.15
"""Seconds. Thinning never leaves more between two windows, so it drops only near copies of those that it keeps."""


class Mixture:
    """`mixture[i]` is a pure function of the seed and any `i >= 0`.

    Ranks and workers therefore need only agree on who takes which `i`, and resuming needs only the next one.
    Each source is drawn in shuffled passes without replacement, over its windows that feed one of `needs`.

    Args:
        sources: As `open_sources` gives them.
        config: How windows are drawn and decoded.
        seed: Fixes the order.
        needs: Targets, such as `{"actions"}`. A window is drawn if it feeds any of them.
        split: "train" or "validation".
        load_future: Whether to decode future frames.
        share: Thins each source to this share of its windows, evenly spread, and at most `MAX_GAP` apart.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        config: MixtureConfig,
        *,
        seed: int,
        needs: Collection[str],
        split: Split = "train",
        load_future: bool = True,
        share: float = 1,
    ) -> None:
        if unknown := set(needs) - set(TARGETS):
            raise InputError(f"{min(unknown)!r} is not a target; choose from {', '.join(TARGETS)}.")
        if split not in ("train", "validation"):
            raise InputError(f"The split must be 'train' or 'validation', not {split!r}.")
        self.config, self._seed, self._load_future = config, seed, load_future
        windows = {source: Windows(source, needs, config.validation_fraction, split) for source in sources}
        weights = _weights(windows, config)
        self.sources = list(weights)
        """The sources that are drawn from."""
        self.weights = [weight / sum(weights.values()) for weight in weights.values()]
        """Each one's share of the samples."""
        self._windows = [windows[source] for source in self.sources]
        self.windows = sum(map(len, self._windows))
        """How many different samples there are, before any thinning."""
        self._counts = [_thinned(source, len(windows[source]), share) for source in self.sources]
        self.drawn_windows = sum(self._counts)
        self._turns = Interleaving(self.weights, seed)
        worthwhile = config.history_frames and not config.frame_cache_mb
        self._group = 1 if split == "validation" else config.neighbours or (NEIGHBOURS if worthwhile else 1)
        self._reported: set[tuple[int, int]] = set()
        self._ahead: dict[int, Sample] = {}
        self._recent = (-1, -1)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_ahead": {}}

    def __bool__(self) -> bool:
        return bool(self.sources)

    def locate(self, position: int) -> tuple[Source, int, int]:
        """The source, episode and frame of a sample, without reading it."""
        index, window = self._draw(position)
        return self.sources[index], *self._windows[index][window]

    def __getitem__(self, position: int) -> Sample:
        position = operator.index(position)
        (before, last), self._recent = self._recent, (self._recent[1], position)
        # Decoding a group's other samples too pays only for a caller who takes runs of positions.
        if self._group > 1 and position not in self._ahead and last in (position - 1, before + 1):
            self._ahead = self._rest_of_group(position)
        return self._ahead.pop(position, None) or self._alone(position)

    def _rest_of_group(self, first: int) -> dict[int, Sample]:
        source, episode, _ = self.locate(first)
        located = {p: self.locate(p) for p in range(first, first + self._group - first % self._group)}
        frames = {position: frame for position, (_, own, frame) in located.items() if own == episode}
        try:
            samples = source.samples(
                episode, list(frames.values()), self.config, load_future=self._load_future
            )
        except OSError:
            return {}  # Each is then tried alone, so that a sample never depends on its neighbours.
        return dict(zip(frames, samples, strict=True))

    def _alone(self, position: int) -> Sample:
        index, window = self._draw(position)
        source, windows = self.sources[index], self._windows[index]
        for attempt in range(MAX_REPLACEMENTS):
            episode, frame = windows[window]
            try:
                return source.sample(episode, frame, self.config, load_future=self._load_future)
            except OSError as error:
                # Damage inside a file shows only when it is decoded, and must not end a long run.
                fault = error
                if (index, episode) not in self._reported:
                    self._reported.add((index, episode))
                    name = source.index.record(episode).name
                    log.warning("%s: replacing undecodable windows of %s (%s)", source.name, name, error)
                window = scramble(self._seed, position, attempt) % len(windows)
        raise OSError(
            f"{source.name}: {MAX_REPLACEMENTS} windows in a row do not decode; check the files: {fault}"
        )

    def _draw(self, position: int) -> tuple[int, int]:
        if position < 0 or not self:
            raise IndexError(
                "A mixture has no end to count back from." if self else "No source has such windows."
            )
        group, member = divmod(operator.index(position), self._group)
        index, groups_before = self._turns[group]
        source, turn = self.sources[index], groups_before * self._group + member
        # Questions share no frames, so they gain nothing from being neighbours.
        size = 1 if "answer" in source.targets else self._group
        count, whole, key = self._counts[index], len(self._windows[index]), scramble(self._seed, index)
        stride = max(1, source.embodiment.steps * count // whole)
        return index, shuffled_in_groups(turn, count, key, size, stride) * whole // count


def _thinned(source: Source, windows: int, share: float) -> int:
    """How many of a source's windows are drawn from. No question is a near copy of the next."""
    if share >= 1 or "answer" in source.targets:
        return windows
    longest_step = max(1, math.floor(round(MAX_GAP * source.embodiment.fps, 3)))
    return math.ceil(max(windows * share, windows / longest_step))


def _weights(windows: Mapping[Source, Windows], config: MixtureConfig) -> dict[Source, float]:
    """The positive weights. Questions keep their share, and people and robots divide the rest."""
    fastest, human_fraction = (config.max_fps or math.inf) * 1.001, config.human_fraction
    sources = [source for source in windows if len(windows[source]) and source.embodiment.fps <= fastest]
    weights = {s: math.sqrt(s.hours) if s.config.weight is None else s.config.weight for s in sources}
    recordings = [source for source in sources if "answer" not in source.targets]
    human = sum(weights[source] for source in recordings if source.is_human)
    robot = sum(weights[source] for source in recordings if not source.is_human)
    if human_fraction is not None:
        for source in recordings:
            share, own = (human_fraction, human) if source.is_human else (1 - human_fraction, robot)
            # With only one kind at hand there is nothing to balance, but a share of zero still means none.
            weights[source] *= share * (human + robot) / own if human and robot else share > 0
    return {source: weight for source, weight in weights.items() if weight > 0}


def wrist_paths(
    sources: Sequence[Source], config: MixtureConfig, *, count: int, seed: int
) -> Iterator[WristPath]:
    """Yields the wrist paths of up to `count` different training windows, decoding no image.

    The sources contribute in the mixture's proportions while each lasts. Each path's poses are
    `[steps + 1, hands, 7]`: metres, then a quaternion in x y z w order.
    """
    windows = {source: Windows(source, {"wrists"}, config.validation_fraction, "train") for source in sources}
    weights = _weights(windows, config)
    quotas, weight_left = {}, sum(weights.values())
    # Sources that run out first come first, so that the others make up for them.
    for source in sorted(weights, key=lambda source: len(windows[source]) / weights[source]):
        quotas[source] = min(len(windows[source]), count, round(count * weights[source] / weight_left))
        count, weight_left = count - quotas[source], weight_left - weights[source]
    for index, source in enumerate(weights):
        key = scramble(seed, index)
        for turn in range(quotas[source]):
            row = windows[source].row(shuffled(turn, len(windows[source]), key))
            yield source.wrist_path(source.index.rows(row, row + source.embodiment.steps + 1))
