"""What a policy sees, what it learns from, and the embodiment that both belong to."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

Image = NDArray[np.uint8]
"""An RGB image, `[height, width, 3]`."""

JointUnit = Literal["rad", "deg", "normalized", "ticks", "legacy_deg"]
"""How joint positions are recorded. "normalized" is LeRobot's -100 to 100, "ticks" a servo's own count, and
"legacy_deg" the degrees of LeRobot's earlier SO-100 calibration, whose zero is the stretched arm."""


def default_execute_steps(steps: int) -> int:
    """How many of a chunk's `steps` are executed before the next chunk by default: half, as in the paper."""
    return max(1, steps // 2)


class Embodiment(BaseModel):
    """An embodiment as one dataset records it. A checkpoint stores it as the contract with the robot."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    setup: str
    """Completes the prompt's "The setup is ...", as in "a single Franka arm"."""
    control: str | None = None
    """Completes "with ... control", as in "absolute joint". None for people."""
    cameras: tuple[str, ...] = Field(min_length=1)
    """The main view first, then the others in prompt order."""
    wrist_cameras: tuple[str, ...] = ()
    """Those of `cameras` that wrist dropout may hide."""
    state_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    hands: int = Field(default=2, ge=1, le=2)
    human: bool = False
    fps: float = Field(gt=0)
    horizon: float = Field(default=1.0, gt=0)
    """Seconds covered by a CoD and an action chunk, and the distance to the future frame."""
    history_rate: float = Field(default=2.0, gt=0)
    """Hertz of the grid on which history frames lie."""
    joint_unit: JointUnit | None = None
    """The unit of the joint positions in the state and actions, or None where nobody has stated it."""

    @property
    def steps(self) -> int:
        """Rows in one window of wrist deltas or actions."""
        return max(1, round(self.fps * self.horizon))

    @property
    def execute_steps(self) -> int:
        """How many steps of a chunk are executed before the next one by default."""
        return default_execute_steps(self.steps)


@dataclass(frozen=True)
class Observation:
    """Everything that may enter a prompt. The future frame is deliberately not here."""

    images: Mapping[str, Image]
    """The current image of each camera, by the embodiment's camera names."""
    instruction: str
    state: NDArray[np.floating] | None = None
    """Native units, in the order of the embodiment's `state_names`."""
    history: tuple[Image, ...] = ()
    """Earlier main views, oldest first. A deployed policy fills this in itself."""
    time: float | None = None
    """Seconds since the episode began."""


@dataclass(frozen=True)
class WristPath:
    """Measured wrist poses over one whole window."""

    poses: NDArray[np.float64]
    """`[steps + 1, hands, 7]`: x y z in metres, then qx qy qz qw. The left hand comes first."""
    forward: NDArray[np.float64] | None = None
    """For people: where the head camera looks in the first frame. None for poses in a robot's base frame."""
    up: NDArray[np.float64] | None = None
    """For people: the direction opposite to gravity, in the frame of the poses."""


@dataclass(frozen=True)
class Sample:
    """An observation and its targets. A target that the source lacks is None, and its loss is masked."""

    observation: Observation
    embodiment: Embodiment
    future: Image | None = None
    """The main view one horizon later."""
    wrists: WristPath | None = None
    actions: NDArray[np.float32] | None = None
    """`[steps, channels]` in native units; fewer rows where the episode ends first."""
    answer: str | None = None
    """The target text of a visual question, which is then the observation's instruction."""
    current_id: Hashable = None
    """Names the current main view among all sources' frames, so that its features can be cached."""
    future_id: Hashable = None
    """Names the future frame likewise."""
    recorded_state: NDArray[np.float32] | None = None
    """The frame's state even where the observation withholds it. It never enters a prompt."""
