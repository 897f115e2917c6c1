"""The results of open-loop evaluation, in the form in which they are stored. All errors are in native units."""

from typing import Any, Literal

from pydantic import Field

from thinkworld_evaluation.config import Frozen
from thinkworld_evaluation.runs import StoredFile


class ChannelError(Frozen):
    """One action channel's figures."""

    error: float
    """The mean absolute difference between predicted and recorded actions, over whole chunks."""
    hold_still_error: float
    """The same for holding still."""
    jump: float
    """The furthest that a chunk's first action lay from holding still."""
    recorded_jump: float
    """The same for the recorded actions, which shows how large a jump is normal."""


class Trace(Frozen):
    """A stretch of one episode, for plotting."""

    source: str
    episode: str
    instruction: str
    fps: float
    frames: list[int]
    """The frame at which each chunk starts."""
    predicted: list[list[list[float]]]
    """`[chunks, steps, channels]`: the part of each chunk that a robot would have executed."""
    recorded: list[list[list[float]]]


class OpenLoop(Frozen):
    """How close one robot's policy comes to the recorded actions."""

    embodiment: str
    error: float
    """The mean absolute error over whole chunks and all channels."""
    hold_still_error: float
    difference_interval: tuple[float, float] | None
    """95% interval of `error - hold_still_error`, by resampling whole episodes. None with a single episode."""
    jump: float
    """The largest of the channels' jumps."""
    channels: dict[str, ChannelError] = Field(min_length=1)
    episodes: int
    chunks: int
    split: Literal["held out", "unseen", "unknown"]
    """`unseen` data was not part of training at all. Of `unknown` data, training may have seen any episode."""
    episode_names: dict[str, list[str]]
    """The episodes that were replayed, by source."""
    notes: list[str]
    traces: list[Trace] = Field(default=[])

    @property
    def ratio(self) -> float | None:
        """The error as a share of that of holding still. None if nothing moves in the recordings."""
        return self.error / self.hold_still_error if self.hold_still_error else None

    @property
    def scope(self) -> str:
        """What was replayed, such as `120 chunks of 5 held-out episodes`."""
        kind = {"held out": "held-out ", "unseen": "unseen ", "unknown": ""}[self.split]
        chunks = "chunk" if self.chunks == 1 else "chunks"
        episodes = "episode" if self.episodes == 1 else "episodes"
        return f"{self.chunks:,} {chunks} of {self.episodes:,} {kind}{episodes}"

    def summary(self) -> dict[str, Any]:
        """Gives every field but the traces, as JSON values."""
        return self.model_dump(mode="json", exclude={"traces"})


class Replays(StoredFile):
    """A run's `open_loop.json`."""

    file_name = "open_loop"

    robots: list[OpenLoop] = Field(default=[])
    best: dict[str, float] = Field(default={})
    """For each robot, the error of the run's best checkpoint, where that is not the last one."""
    left_out: dict[str, str] = Field(default={})
    """The reason that each robot without figures has none."""
