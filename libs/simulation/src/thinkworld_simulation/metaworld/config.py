"""How Meta-World is seen and for how long an episode runs."""

from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

ACTION_REPEAT = 4
"""Meta-World's 80 Hz steps in one of our frames."""
STEP_LIMIT = 500 // ACTION_REPEAT
"""Meta-World's own limit on an episode, in our frames."""

_Main = Literal["main"]
_Wrist = Literal["wrist"]
Cameras = tuple[_Main] | tuple[_Wrist] | tuple[_Main, _Wrist] | tuple[_Wrist, _Main]


class View(BaseModel):
    """A camera on a sphere around the point that it looks at. Metres and degrees, in the table's frame."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    look_at: tuple[FiniteFloat, FiniteFloat, FiniteFloat]
    distance: FiniteFloat = Field(gt=0)
    azimuth: FiniteFloat
    """The direction of sight: 90 is away from the robot's base, 180 is towards its left."""
    elevation: float = Field(ge=-90, le=90)
    """Negative looks down."""
    field_of_view: float = Field(gt=0, lt=180)

    def camera_to_world(self) -> NDArray[np.float64]:
        """Returns the camera's pose as a homogeneous matrix, `[4, 4]`, with x right, y down and z forward."""
        azimuth, elevation = np.radians([self.azimuth, self.elevation])
        level = np.cos(elevation)
        forward = np.array([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)])
        right = np.array([np.sin(azimuth), -np.cos(azimuth), 0])
        position = np.array(self.look_at) - self.distance * forward
        return np.vstack(
            [np.column_stack([right, np.cross(forward, right), forward, position]), (0, 0, 0, 1)]
        )


class MetaWorldSettings(BaseModel):
    """The fields of `MetaWorldConfig`, which are all that an environment needs of it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    fps: ClassVar[int] = 80 // ACTION_REPEAT
    video_fps: ClassVar[int] = fps
    robot_type: ClassVar[str] = "metaworld"
    state_names: ClassVar[tuple[str, ...]] = ("x", "y", "z", "gripper")
    action_names: ClassVar[tuple[str, ...]] = ("dx", "dy", "dz", "gripper")

    version: Literal[1] = 1
    image_size: int = Field(default=64, ge=16, le=1024, multiple_of=2)
    cameras: Cameras = ("main", "wrist")
    """A model imagines the first one's future."""
    main: View = View(look_at=(0, 0.73, 0.14), distance=0.7, azimuth=165, elevation=-28, field_of_view=42)
    wrist: View = View(look_at=(0, 0.032, -0.027), distance=0.1, azimuth=90, elevation=-35, field_of_view=110)
    """Travels with the hand, from which its `look_at` is measured, and sees through the fingers."""
    show_arm: bool = False
    """Whether `main` shows the arm above the gripper, which blocks the view and is slow to draw."""
    antialias: bool = True
    video_size: int = Field(default=256, ge=16, le=1024, multiple_of=2)
    """Of rollout videos, which the policy never sees."""
    max_steps: int = Field(default=STEP_LIMIT, ge=1, le=STEP_LIMIT)
    """Actions per episode. The default is Meta-World's own limit of 500 simulator steps."""
