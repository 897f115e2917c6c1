"""The settings of a source and of a mixture, as recipes hold them."""

from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from thinkworld_episodes.errors import InputError
from thinkworld_episodes.plugins import Reference
from thinkworld_episodes.types import JointUnit

Target = Literal["future", "wrists", "actions", "answer"]
TARGETS: tuple[Target, ...] = ("future", "wrists", "actions", "answer")
AngleUnit = Literal["rad", "deg"]
Axis = Literal["+x", "-x", "+y", "-y", "+z", "-z"]
Orientation = Literal["upside_down", "upright", "turned"]


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


def _checked_transform(rows: tuple[tuple[float, ...], ...]) -> tuple[tuple[float, ...], ...]:
    if len(rows) not in (3, 4) or any(len(row) != len(rows) for row in rows):
        raise InputError("give the rows of a 4 x 4 transform in metres, or of a 3 x 3 rotation")
    if len(rows) == 4 and not np.allclose(rows[3], (0, 0, 0, 1)):
        raise InputError("the last row must be [0, 0, 0, 1]: put the translation in the last column")
    rotation = np.array(rows)[:3, :3]
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=0.02) or np.linalg.det(rotation) < 0:
        raise InputError("its 3 x 3 part must be a rotation, which neither scales nor mirrors")
    return rows


def _as_table(value: Any) -> Any:
    if isinstance(value, bool):
        return {} if value else None
    return value


PathText = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
Transform = Annotated[tuple[tuple[float, ...], ...], AfterValidator(_checked_transform)]
"""The rows of a rigid 4 x 4 transform in metres, or of a 3 x 3 rotation."""


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class RetargetConfig(Settings):
    """How a source's wrist motion becomes more data of a robot."""

    robot: str | None = None
    """The name of one of that robot's sources, or of its embodiment. By default, the only robot."""
    hand: Literal["left", "right"] | None = None
    """The one side to use. It is needed where either has two hands and the other has one."""
    slowdown: float = Field(default=1, ge=0.1, le=10)
    """The robot takes this many times as long."""
    reach: float = Field(default=0.25, gt=0)
    """Frames are masked whose wrist is more metres than this outside the space that the robot demonstrated."""


Retarget = Annotated[RetargetConfig | None, BeforeValidator(_as_table)]
"""`true` stands for the defaults."""


class SourceConfig(Settings):
    """One dataset. Only `path` is needed; the settings from `cameras` on override the embodiment's."""

    path: PathText
    """A folder, a file, or a hub dataset as `owner/name` or `owner/name@revision`."""
    embodiment: PathText | None = None
    """A preset's name or a TOML file. By default, the preset that the dataset matches."""
    reader: Reference | None = None
    """A `Reader` class of your own, or its `module:Name`. By default, the format is told from the files."""
    split: str | None = Field(default=None, min_length=1)
    """For RLDS: the split to read, by default `train`. For robomimic: a filter key, by default none."""
    instruction: str | None = None
    """The instruction of every frame for which the dataset has none."""
    weight: float | None = Field(default=None, ge=0)
    """By default, the square root of the source's hours."""
    withhold: tuple[Target | Literal["state"], ...] = ()
    """What to train without: `["wrists", "actions", "state"]` turns demonstrations into plain video."""
    exclude: tuple[int | str, ...] = ()
    """Episodes to leave out: their numbers, or patterns over the names that `inspect` prints."""
    retarget: Retarget = None
    """Trains a robot's expert on this source's wrist motion or, if it has no poses, on the model's own CoDs."""
    require_instruction: bool = False
    """Skips episodes with a blank instruction, which otherwise train with an empty one."""
    media: PathText | None = None
    """For question-answer files: the folder that their image and video paths start from."""
    recorded_by: str | None = None
    """For a mixed EgoVerse folder: the episodes to read, as `human_bimanual` or `human_bimanual/LAB/60fps`."""
    orientation: Orientation | None = None
    """For LIBERO files: how the images are stored. As rendered, flipped upright, or turned by 180 degrees."""
    jpeg_channels: Literal["rgb", "bgr"] | None = None
    """For ACT files: "rgb" if the JPEG frames look right in a viewer. ALOHA's own have red and blue swapped."""
    cameras: tuple[str, ...] | None = Field(default=None, min_length=1)
    fps: float | None = Field(default=None, gt=0)
    """The true rate of the rows, where the dataset states none or a wrong one."""
    urdf: PathText | None = None
    joint_unit: JointUnit | None = None
    calibration: Annotated[tuple[PathText, ...], BeforeValidator(_as_list)] = Field(default=(), max_length=2)
    """LeRobot's calibration file of the follower arm, or one for each of two arms, left first."""
    up: Axis | None = None
    to_robot_frame: Transform | None = None
    """From the frame of the wrist poses to the robot's. A rotation alone shares directions but no position."""


class MixtureConfig(Settings):
    """How windows are drawn from the sources."""

    validation_fraction: float = Field(default=0.02, ge=0, lt=1)
    """Share of each source's episodes that is held out."""
    human_fraction: float | None = Field(default=None, ge=0, le=1)
    """Share of human video among the human and robot samples. By default the weights decide."""
    history_frames: int = Field(default=16, ge=0, le=256)
    max_fps: float | None = Field(default=None, gt=0)
    """Leaves out faster sources, as the paper does with 50 Hz RoboCOIN in action SFT."""
    max_side: int | None = Field(default=None, ge=16)
    """Shrinks larger images while decoding. The paper keeps the recorded size."""
    frame_cache_mb: float | None = Field(default=None, ge=0)
    """Decoded frames that each process keeps. By default those of any source that fits in its share of the memory."""
    neighbours: int | None = Field(default=None, ge=1, le=64)
    """Consecutive training samples that come from one stretch of an episode, a horizon apart.

    They share most of their history, which is then decoded once. By default 4, or 1 where that would save
    nothing: with `frame_cache_mb` set, or with no history.
    """
