"""Success rates with their uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from thinkworld_episodes import InputError
from thinkworld_simulation.shifts import Shift


def wilson_interval(successes: int, episodes: int) -> tuple[float, float]:
    """Computes Wilson's 95% interval for a success rate.

    Args:
        successes: From 0 to `episodes`.
        episodes: At least 1.

    Returns:
        The lower and the upper bound, each from 0 to 1.
    """
    # Imported here because it is slow to import, and simulation workers never need it.
    from scipy.stats import binomtest

    if episodes < 1 or not 0 <= successes <= episodes:
        raise InputError(f"{successes} successes in {episodes} episodes; give 0 to n successes in n >= 1")
    interval = binomtest(successes, episodes).proportion_ci(method="wilson")
    return float(interval.low), float(interval.high)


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
    """The fraction of episodes that succeeded."""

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
    mujoco_version: str | None
    """None for a simulator that is not MuJoCo."""
    videos: dict[str, tuple[InstanceOf[Rollout], ...]] = Field(default={}, exclude=True, repr=False)
    """Each task's first episodes with their frames, successful or not. Left out of the JSON."""
