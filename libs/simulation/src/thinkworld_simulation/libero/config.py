"""How LIBERO is shown to a policy, which follows from the data that the policy learned from."""

from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from thinkworld_simulation.shifts import Shift

CONTROL_RATE = 20
POSE = ("x", "y", "z", "rx", "ry", "rz")


class LiberoSettings(BaseModel):
    """The fields of `LiberoConfig`, which are all that an environment needs of it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    state_names: ClassVar[tuple[str, ...]] = (*POSE, "left_finger", "right_finger")
    video_fps: ClassVar[int] = CONTROL_RATE

    version: Literal[1] = 1
    shift: Shift = "none"
    """Any other needs LIBERO-PRO."""
    main_camera: str = "image"
    wrist_camera: str | None = "image2"
    image_size: int = Field(default=256, ge=16, le=1024)
    gripper: Literal["gripper", "gripper_open"] = "gripper"
    """`gripper` is -1 open and +1 closed, as the simulator takes it. `gripper_open` is 1 open and 0 closed."""
    fps: float = Field(default=CONTROL_RATE, gt=0)
    """Of the policy's clock: the rate at which its data was read. An action is one 20 Hz step regardless."""
    settling_steps: int = Field(default=10, ge=0)
    """Objects start above the table. These steps let them land, and do not count."""
    max_steps: PositiveInt | None = None
    """In place of each suite's cap."""
