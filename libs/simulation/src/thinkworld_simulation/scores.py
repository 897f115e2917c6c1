"""Success rates with their uncertainty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from thinkworld_episodes import InputError
from thinkworld_simulation.shifts import Shift

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(successes: int, episodes: int) -> tuple[float, float]:
    """Wilson's 95% interval for a success rate."""
    if episodes < 1 or not 0 <= successes <= episodes:
        raise InputError(f"{successes} successes in {episodes} episodes; give 0 to n successes in n >= 1")
    centre = successes + _Z**2 / 2
    radius = _Z * math.sqrt(successes * (episodes - successes) / episodes + _Z**2 / 4)
    low, high = (centre - radius) / (episodes + _Z**2), (centre + radius) / (episodes + _Z**2)
    return (0.0 if successes == 0 else low, 1.0 if successes == episodes else high)


@dataclass(frozen=True)
class Rollout:
    """One episode of a policy."""

    task: str
    episode: int
    success: bool
    steps: int
    frames: NDArray[np.uint8] | None = None
    """`[steps + 1, size, size, 3]` for episodes that were filmed."""
    shift: Shift = "none"
    instruction: str = ""


class Score(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    success: float = Field(ge=0, le=1)
    interval: tuple[float, float]
    """Wilson's, at 95%."""
    episodes: int

    @classmethod
    def of(cls, rollouts: Sequence[Rollout], **fields: Any) -> Self:
        successes, episodes = sum(rollout.success for rollout in rollouts), len(rollouts)
        interval = wilson_interval(successes, episodes)
        return cls(success=successes / episodes, interval=interval, episodes=episodes, **fields)


class Evaluation(Score):
    """The score over all episodes, and what is needed to repeat it."""

    version: Literal[1] = 1
    tasks: dict[str, Score]
    seed: int
    max_steps: int
    mujoco_version: str
    videos: dict[str, tuple[InstanceOf[Rollout], ...]] = Field(default={}, exclude=True, repr=False)
    """Each task's first episodes with their frames, successful or not. Left out of the JSON."""
