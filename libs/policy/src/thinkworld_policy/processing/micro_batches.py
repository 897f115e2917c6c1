"""Splits a step's examples into micro-batches that fit the memory."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from thinkworld_policy.processing.batch import Example


@dataclass(frozen=True)
class Footprint:
    """The bytes that a micro-batch keeps for the backward pass, for each unit of what an example holds."""

    token: float
    pixel: float
    future: float
    action_step: float
    action_token: float
    """For each token that the expert reads, beyond `token`."""
    sampled_tokens: int = 0
    """How many tokens RL adds to each prompt."""

    def bytes(self, tokens: int, pixels: int, future: bool, action_steps: int) -> float:
        expert = action_steps * self.action_step + tokens * self.action_token if action_steps else 0
        return (
            (tokens + self.sampled_tokens) * self.token + pixels * self.pixel + future * self.future + expert
        )

    def of(self, example: Example, prompt_tokens: int) -> float:
        """For an example whose prompt is padded to `prompt_tokens`."""
        pixels = sum(image.shape[2] * image.shape[3] for image in example.pixels) if self.pixel else 0
        steps = 0 if example.actions is None else len(example.actions)
        return self.bytes(prompt_tokens + len(example.turn.ids), pixels, example.future is not None, steps)


@dataclass(frozen=True)
class MemoryLimit:
    """Lets a micro-batch hold as many examples as fit in `room` bytes: few long ones, or many short ones."""

    footprint: Footprint
    room: float


def group_examples(examples: Sequence[Example], limit: int | MemoryLimit) -> list[list[Example]]:
    """Groups the examples, longest first: with like lengths together, little is padded.

    Args:
        examples: Those of one rank's step.
        limit: The most examples in a micro-batch, or the memory for one. It always holds at least one.
    """
    ordered = sorted(examples, key=lambda example: -len(example.prompt.ids))
    if isinstance(limit, int):
        return [ordered[first : first + limit] for first in range(0, len(ordered), limit)]

    def fill(percent: int) -> list[list[Example]]:
        groups: list[list[Example]] = []
        room = 0.0
        for example in ordered:
            if not groups or limit.footprint.of(example, len(groups[-1][0].prompt.ids)) > room:
                groups.append([])
                room = limit.room * percent / 100
            groups[-1].append(example)
            room -= limit.footprint.of(example, len(groups[-1][0].prompt.ids))
        return groups

    fullest = fill(100)
    if len(fullest) < 2:
        return fullest
    # As many micro-batches, but as even as they can be: a small last one would leave the device idle.
    return fill(bisect_left(range(100), True, key=lambda percent: len(fill(percent)) <= len(fullest)))
