"""Each embodiment's scales, from its training split, in memory that does not grow with the data."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.config import MixtureConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.indexing.cache import digest, remembered
from thinkworld_episodes.sampling.kinds import Frames, action_channels
from thinkworld_episodes.sampling.quantiles import quantiles
from thinkworld_episodes.sampling.ranges import (
    Field,
    Range,
    Values,
    channel_names,
    demonstrated_range,
    source_key,
    training_blocks,
)
from thinkworld_episodes.sampling.scale import LINEAR, ActionChannel, Scale, Statistics, scale_of
from thinkworld_episodes.sampling.units import check_same_units
from thinkworld_episodes.source import Source

PERCENTILES = 0.01, 0.99
# A spread this small beside a channel's size is rounding, not motion.
CONSTANT = 1e-6
# A channel of pure noise, below this share of its neighbours' range, gets a scale this many times its own range.
NOISE_SHARE, NOISE_DAMPING = 0.01, 10
# Each source's units are compared with those of the first few, which keeps large collections quick.
UNIT_WITNESSES = 4
# A delta shows in the state within this many frames.
RESPONSE_FRAMES = 3


def training_statistics(sources: Sequence[Source], config: MixtureConfig) -> dict[str, Statistics]:
    """Measures the scales of states and actions, and what each action channel commands.

    Args:
        sources: From `open_sources`. Those of one embodiment are pooled.
        config: Its `validation_fraction` decides which episodes are left out.

    Returns:
        The statistics by embodiment name. Every demonstrated value lies within their limits, but no glitch.

    Raises:
        InputError: If two sources of one embodiment cannot be in the same units.
    """
    return {name: pooled_statistics(group, config) for name, group in by_embodiment(sources).items()}


def percentile_statistics(sources: Sequence[Source], config: MixtureConfig) -> dict[str, Statistics]:
    """Version 1's statistics, the 1st and 99th percentiles, with which an interrupted version 1 run resumes."""

    def scale(group: Sequence[Source], field: Field) -> Scale | None:
        if not group or not channel_names(group[0], field):
            return None

        def values() -> Iterator[NDArray[np.float32]]:
            for source in group:
                for block in training_blocks(source, config.validation_fraction):
                    yield block.rows[field]

        least, low, high, most = quantiles(values, (0, *PERCENTILES, 1))
        return scale_of(*_unless_flat(low, high, least, most))

    return {
        name: Statistics(
            state=scale(group, "state"),
            actions=scale(_giving(group, "actions", config.validation_fraction), "actions"),
        )
        for name, group in by_embodiment(sources).items()
    }


def glitches(sources: Sequence[Source], config: MixtureConfig) -> list[str]:
    """Describes the values that `training_statistics` takes for glitches, in one line for each channel."""
    lines = []
    fields: tuple[Field, ...] = ("state", "actions")
    for field in fields:
        for source in _giving(sources, field, config.validation_fraction):
            found = demonstrated_range(source, field, config.validation_fraction)
            lines += [
                f"{source.name}: {channel_names(source, field)[i]} in the {field} has a glitch in"
                f" {found.glitches[i]:,} of its frames, far outside {found.low[i]:.4g} to {found.high[i]:.4g}."
                " It is clipped, and left out of the scale."
                for i in np.flatnonzero(found.glitches)
            ]
    return lines


def by_embodiment(sources: Sequence[Source]) -> dict[str, list[Source]]:
    """Groups sources by their embodiment's name."""
    groups: dict[str, list[Source]] = {}
    for source in sources:
        group = groups.setdefault(source.embodiment.name, [])
        if group and group[0].embodiment != source.embodiment:
            raise InputError(
                f"{group[0].name} and {source.name} have different embodiments named "
                f"{source.embodiment.name!r}: open them together with `open_sources`."
            )
        group.append(source)
    return groups


def pooled_statistics(
    sources: Sequence[Source], config: MixtureConfig, channels: tuple[ActionChannel, ...] = ()
) -> Statistics:
    """The statistics of one embodiment's sources. `channels` are worked out, unless a checkpoint gives them."""
    fraction, embodiment = config.validation_fraction, sources[0].embodiment
    sensing, acting = _giving(sources, "state", fraction), _giving(sources, "actions", fraction)

    def compute() -> dict[str, Any]:
        state = _state_scale(_pooled_range(sensing, "state", fraction)) if sensing else None
        if not acting:
            return Statistics(state=state).model_dump()
        limits = _pooled_range(acting, "actions", fraction)
        own = [source for source in acting if source.demonstrates] or acting
        kinds = channels or action_channels(embodiment, _frames(own, fraction), limits.low, limits.high)
        if not sensing and not channels:
            # A policy that was trained without a state must not need one.
            kinds = tuple(kind.model_copy(update={"relative": False}) for kind in kinds)
        noise = _is_noise(limits) & [kind.kind != "delta" for kind in kinds]
        percentiles = quantiles(partial(_actions, acting, fraction), PERCENTILES)
        actions = _action_scale(percentiles, limits.low, limits.high, noise)
        offsets = _offset_scale(acting, fraction, kinds, noise)
        return Statistics(state=state, actions=actions, channels=kinds, offsets=offsets).model_dump()

    keys = [sorted(source_key(source, fraction) for source in group) for group in (sensing, acting)]
    key = digest(keys, embodiment.control, embodiment.steps, channels)
    return Statistics.model_validate(remembered("statistics", key, compute))


def _giving(sources: Sequence[Source], field: Field, fraction: float) -> list[Source]:
    """The sources whose state, or whose actions, the model is trained with."""
    sources = [s for s in sources if not s.is_retargeted or next(training_blocks(s, fraction), None)]
    if field == "actions":
        return [source for source in sources if "actions" in source.targets]
    return [s for s in sources if s.embodiment.state_names and "state" not in s.config.withhold]


def _pooled_range(sources: Sequence[Source], field: Field, fraction: float) -> Range:
    ranges = [demonstrated_range(source, field, fraction) for source in sources]
    for index, (source, own) in enumerate(zip(sources, ranges, strict=True)):
        for witness, known in zip(sources[: min(index, UNIT_WITNESSES)], ranges, strict=False):
            limits = (known.low, known.high), (own.low, own.high)
            if not (source.is_retargeted or witness.is_retargeted):  # Those are in the robot's units.
                check_same_units(limits, (witness.name, source.name), channel_names(source, field))
    low, high, still, counts = map(np.array, zip(*ranges, strict=True))
    return Range(low.min(axis=0), high.max(axis=0), still.min(axis=0), counts.sum(axis=0))


def _is_noise(limits: Range) -> NDArray[np.bool_]:
    """Which channels record nothing but their sensor's noise."""
    width = limits.high - limits.low
    usual = 0 if limits.still.all() else np.median(width[~limits.still])
    return limits.still & (width < NOISE_SHARE * usual)


def _damped(low: Values, high: Values, noise: NDArray[np.bool_]) -> tuple[Values, Values]:
    extra = noise * (high - low) * (NOISE_DAMPING - 1) / 2
    return low - extra, high + extra


def _unless_flat(low: Values, high: Values, least: Values, most: Values) -> tuple[Values, Values]:
    """The percentiles, or the extremes for a channel that is constant between its percentiles."""
    flat = high - low <= CONSTANT * np.maximum(1, np.abs(low))
    return np.where(flat, least, low), np.where(flat, most, high)


def _state_scale(limits: Range) -> Scale:
    # The state becomes tokens for bins of [-1, 1], so that interval must hold all of it.
    return scale_of(*_damped(limits.low, limits.high, _is_noise(limits)))


def _action_scale(percentiles: Values, least: Values, most: Values, noise: NDArray[np.bool_]) -> Scale:
    """Maps the percentiles to -1 and 1, moved outwards as far as keeps the extremes within `LINEAR`."""
    low, high = _unless_flat(percentiles[0], percentiles[1], least, most)
    share = 2 / (LINEAR + 1)
    low, high = np.minimum(low, high - share * (high - least)), np.maximum(high, low + share * (most - low))
    return scale_of(*_damped(low, high, noise), least, most)


def _clean_blocks(
    sources: Sequence[Source], fraction: float
) -> Iterator[tuple[Values, Values, NDArray[np.int64]]]:
    """The state, the actions and `Block.frames_left` of each block. A glitch repeats the value before it."""
    fields: tuple[Field, ...] = ("state", "actions")
    for source in sources:
        ranges = {f: demonstrated_range(source, f, fraction) for f in fields if channel_names(source, f)}
        for block in training_blocks(source, fraction):
            values = {field: block.rows[field].astype(np.float64) for field in fields}
            for field, found in ranges.items():
                for i in np.flatnonzero(found.glitches):
                    values[field][:, i] = _mended(values[field][:, i], found.low[i], found.high[i])
            yield values["state"], values["actions"], block.frames_left


def _mended(column: Values, low: float, high: float) -> Values:
    real = (low <= column) & (column <= high)
    last_real = np.maximum.accumulate(np.where(real, np.arange(len(column)), real.argmax()))
    return column[last_real].clip(low, high)


def _later(frames_left: NDArray[np.int64], frames: int | NDArray[np.int64]) -> NDArray[np.int64]:
    """For each row, the row `frames` later, or the last of its episode."""
    return np.arange(len(frames_left)) + np.minimum(frames, frames_left)


def _actions(sources: Sequence[Source], fraction: float) -> Iterator[NDArray[np.float32]]:
    for _, actions, _ in _clean_blocks(sources, fraction):
        yield actions.astype(np.float32)


def _frames(sources: Sequence[Source], fraction: float) -> Iterator[Frames]:
    for state, actions, frames_left in _clean_blocks(sources, fraction):
        yield Frames(state, actions, state[_later(frames_left, RESPONSE_FRAMES)] - state)


def _offset_scale(
    sources: Sequence[Source], fraction: float, channels: Sequence[ActionChannel], noise: NDArray[np.bool_]
) -> Scale | None:
    """The scale of the relative channels' actions less the state at the start of their chunk."""
    relative = [index for index, channel in enumerate(channels) if channel.relative]
    if not relative:
        return None
    anchors, steps = [channels[index].state or 0 for index in relative], sources[0].embodiment.steps

    def blocks() -> Iterator[tuple[Values, Values, NDArray[np.int64]]]:
        for state, actions, frames_left in _clean_blocks(sources, fraction):
            yield state[:, anchors], actions[:, relative], frames_left

    def one_step_of_each_chunk() -> Iterator[NDArray[np.float32]]:
        # Enough for the percentiles, at the cost of one pass in place of `steps`.
        for state, actions, frames_left in blocks():
            yield (actions[_later(frames_left, np.arange(len(state)) % steps)] - state).astype(np.float32)

    least, most = np.full(len(relative), np.inf), np.full(len(relative), -np.inf)
    for state, actions, frames_left in blocks():
        for step in range(steps):
            offsets = actions[_later(frames_left, step)] - state
            least, most = np.minimum(least, offsets.min(axis=0)), np.maximum(most, offsets.max(axis=0))
    return _action_scale(quantiles(one_step_of_each_chunk, PERCENTILES), least, most, noise[relative])
