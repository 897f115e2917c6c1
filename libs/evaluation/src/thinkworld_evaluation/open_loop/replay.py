"""Feeds recorded episodes to a deployed policy, one call after another as a robot would."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import InputError, MixtureConfig, Sample, Source, Statistics
from thinkworld_policy import Policy
from thinkworld_policy.inference.checks import NO_INSTRUCTION, checked

_BATCH = 8
"""Episodes that are replayed side by side."""
_DECODED_AT_ONCE = 8
_LEAST_EPISODES = 8
"""A small budget is spread over this many episodes, since they differ more than the chunks of one do."""
_USUAL_STRETCH = 64
"""The chunks of one episode, where there are enough other episodes to spend the budget on."""


class Stretch(NamedTuple):
    """The frames of one episode at which the policy is called."""

    source: Source
    episode: int
    frames: range

    @property
    def name(self) -> str:
        return self.source.episode_names[self.episode]


class Chunk(NamedTuple):
    """One call. The actions are `[steps, channels]`, in native units."""

    frame: int
    instruction: str
    predicted: NDArray[np.float32]
    recorded: NDArray[np.float32]
    hold_still: NDArray[np.floating]
    """`[channels]`."""


def plan_stretches(episodes: Sequence[tuple[Source, int]], stride: int, max_chunks: int) -> list[Stretch]:
    """Chooses at most `max_chunks` calls, `stride` frames apart, at frames that a whole chunk follows.

    If the episodes hold more, a fixed random choice of them is replayed, and of a long one a random stretch.
    """
    whole = []
    for source, episode in episodes:
        length = int(source.index.starts[episode + 1] - source.index.starts[episode])
        whole.append(Stretch(source, episode, range(0, max(1, length - source.embodiment.steps + 1), stride)))
    if sum(len(stretch.frames) for stretch in whole) <= max_chunks:
        return whole

    longest = max(1, max_chunks // len(whole), min(max_chunks // _LEAST_EPISODES, _USUAL_STRETCH))
    chosen = []
    for stretch in sorted(whole, key=lambda stretch: crc32(stretch.name.encode())):
        count = min(len(stretch.frames), longest, max_chunks)
        if not count:
            break
        first = np.random.default_rng(crc32(stretch.name.encode())).integers(len(stretch.frames) - count + 1)
        chosen.append(stretch._replace(frames=stretch.frames[first : first + count]))
        max_chunks -= count
    return chosen


def replay(
    policy: Policy,
    stretches: Sequence[Stretch],
    statistics: Statistics,
    *,
    on_fault: Callable[[str], object],
    on_chunk: Callable[[], object],
) -> list[list[Chunk]]:
    """Gives each stretch's chunks. The policy keeps its own history, which is empty at a stretch's start.

    Args:
        policy: Acts for the embodiment of the stretches' sources.
        stretches: What to replay.
        statistics: Says what holding still means for each channel.
        on_fault: Told of each frame that could not be read, or that the policy refuses. Such frames are skipped.
        on_chunk: Called after each chunk.
    """
    chunks: list[list[Chunk]] = [[] for _ in stretches]
    by_length = sorted(range(len(stretches)), key=lambda index: -len(stretches[index].frames))
    for first in range(0, len(by_length), _BATCH):
        streams = {i: _samples(policy, stretches[i], on_fault) for i in by_length[first : first + _BATCH]}
        due = _next_of_each(streams)
        latest = dict(due)
        policy.reset()
        while due:
            # The batch keeps its size, so an episode that has ended repeats its last observation.
            latest |= due
            actions = policy.infer_batch([sample.observation for _, sample in latest.values()])
            for index, predicted in zip(latest, actions, strict=True):
                if index in due:
                    chunks[index].append(_chunk(stretches[index], *due[index], predicted, statistics))
                    on_chunk()
            due = _next_of_each(streams)
    return chunks


def _next_of_each(streams: dict[int, Iterator[tuple[int, Sample]]]) -> dict[int, tuple[int, Sample]]:
    return {index: item for index, stream in streams.items() if (item := next(stream, None))}


def _samples(
    policy: Policy, stretch: Stretch, on_fault: Callable[[str], object]
) -> Iterator[tuple[int, Sample]]:
    """Yields the frames that a whole chunk of recorded actions follows, with their samples."""
    source, manifest, robot = stretch.source, policy.model.manifest, policy.embodiment
    # The policy builds its history from its calls, so none is decoded.
    config = MixtureConfig(history_frames=0, max_side=manifest.max_side)
    for first in range(0, len(stretch.frames), _DECODED_AT_ONCE):
        frames = stretch.frames[first : first + _DECODED_AT_ONCE]
        try:
            samples = source.samples(stretch.episode, frames, config, load_future=False)
        except OSError as error:
            on_fault(f"{source.name}, {stretch.name}, frames {frames[0]} to {frames[-1]}: {error}")
            continue
        for frame, sample in zip(frames, samples, strict=True):
            # An episode that is shorter than a chunk is compared over the steps that it has.
            if sample.actions is None or (len(sample.actions) < robot.steps and frame > 0):
                continue
            instruction = sample.observation.instruction.strip() or NO_INSTRUCTION
            observation = replace(sample.observation, instruction=instruction)
            try:
                # One frame that the policy would refuse, such as a glitch, must not end the whole batch.
                accepted = checked(observation, robot, manifest.max_side, manifest.statistics[robot.name])
                policy.model.processor.prompt(accepted, robot)
            except InputError as error:
                on_fault(f"{source.name}, {stretch.name}, frame {frame}: {error}")
            else:
                yield frame, replace(sample, observation=observation)


def _chunk(
    stretch: Stretch, frame: int, sample: Sample, predicted: NDArray[np.float32], statistics: Statistics
) -> Chunk:
    assert sample.actions is not None
    # An episode's first frame has no earlier command, so holding still is given the first one.
    row = int(stretch.source.index.starts[stretch.episode]) + max(0, frame - 1)
    last_command = stretch.source.index.rows(row, row + 1)["actions"][0]
    hold_still = statistics.hold_still(sample.observation.state, last_command)
    return Chunk(
        frame, sample.observation.instruction, predicted[: len(sample.actions)], sample.actions, hold_still
    )
