"""The embodiment file: how a dataset's cameras and columns map onto an embodiment. Presets are such files."""

import tomllib
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from thinkworld_episodes.config import AngleUnit, Axis, Settings, Transform
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import read_text
from thinkworld_episodes.types import JointUnit

PRESETS = Path(__file__).parent / "presets"
VERSION = 1

Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
"""One name or a list. Where they name columns, each may end in a slice, as `observation.state[0:7]` does."""

Rotation = Literal["euler_xyz", "rotation_vector", "quaternion_xyzw", "quaternion_wxyz", "matrix", "none"]


class Pose(Settings):
    """A recorded pose: x y z and then the rotation, or a whole 4 x 4 matrix. No convention has a default."""

    pose: Names
    rotation: Rotation
    length_unit: Literal["m", "cm", "mm"]
    angle_unit: AngleUnit | None = None
    confidence: str | None = None
    """A column that tells where tracking was lost."""
    min_confidence: float = 0.5

    @model_validator(mode="after")
    def _angles_have_a_unit(self) -> Self:
        if self.rotation in ("euler_xyz", "rotation_vector") and self.angle_unit is None:
            raise InputError(f'{self.rotation} needs angle_unit = "rad" or "deg"')
        return self


class Arm(Settings):
    """A wrist whose pose comes from joint positions and the URDF."""

    positions: Names
    joints: Names
    """The URDF's name for each channel of `positions`. Its other joints stay at zero."""
    link: str | None = None
    """The wrist's link; by default, the one that the last joint moves."""
    by_name: bool = False
    """Where the column's channels bear the joints' names, takes them by name and not by `positions`."""
    scale: tuple[float, ...] | None = None
    offset: tuple[float, ...] | None = None
    """Each joint's angle is `scale * value + offset`: radians if `joint_unit` is "rad", otherwise degrees."""

    @model_validator(mode="after")
    def _converts_every_joint(self) -> Self:
        for key, numbers in {"scale": self.scale, "offset": self.offset}.items():
            if numbers is not None and len(numbers) != len(self.joints):
                raise InputError(f"`{key}` needs {len(self.joints)} numbers, one for each of `joints`")
        return self


class Opening(Settings):
    """How far one hand or gripper is open: a recorded `value`, or the distance `between` two fingertips."""

    value: str | None = None
    """One channel of a column, or the name of a state channel."""
    between: tuple[Names, Names] | None = None
    """The x y z of each fingertip."""
    closed: float
    open: float
    """These two are in the unit of the recorded numbers."""
    commands: tuple[float, float] | None = None
    """What closes a robot's gripper and what opens it, for one whose demonstrations do not show both."""
    optional: bool = False
    """Whether a dataset may lack the columns."""

    @model_validator(mode="after")
    def _is_one_measure(self) -> Self:
        if (self.value is None) == (self.between is None):
            raise InputError("give either `value` or `between`")
        if self.closed == self.open:
            raise InputError("`closed` and `open` must differ")
        return self


class Gripper(Settings):
    """The conventions that the last action channel may have. The recorded values say which it has."""

    conventions: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """The commands for open and for closed, by the channel's name under that convention."""
    finger: str | None = None
    """The state channel that grows from 0 to `travel` as the gripper opens."""
    travel: float = Field(default=1, gt=0)

    @model_validator(mode="after")
    def _open_is_not_closed(self) -> Self:
        if any(opened == closed for opened, closed in self.conventions.values()):
            raise InputError("each of `conventions` needs two different commands, open and then closed")
        return self


class Match(Settings):
    """What a dataset must declare for a preset to be chosen without being named."""

    format: str = "lerobot-*"
    robot_type: Names = ("*",)
    """Patterns, compared in lower case."""
    maker: str = ""
    """What the robot type must also begin with."""
    columns: dict[str, int] = Field(default_factory=dict)
    """Widths. A named preset chooses among its layouts by these and by its cameras."""
    names: dict[str, str] = Field(default_factory=dict)
    """A pattern over a column's channel names, joined by spaces and in lower case."""
    camera_size: tuple[int, int] | None = None
    ranges: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """The lowest and highest value of some channels. Episodes outside them have another convention."""


class Profile(Settings):
    name: str
    setup: str | None = None
    control: str | None = None
    human: bool = False
    hands: int | None = Field(default=None, ge=1, le=2)
    fps: float | None = Field(default=None, gt=0)
    usual_fps: float | None = Field(default=None, gt=0)
    """For a format that states no rate: the rate once the user has named this embodiment."""
    horizon: float | None = Field(default=None, gt=0)
    history_rate: float | None = Field(default=None, gt=0)
    cameras: Names = ()
    """The main view first. With none, a fixed camera is the main view, and the others follow."""
    optional_cameras: Names = ()
    """Patterns for further cameras, used where the dataset has them."""
    wrist_cameras: Names | None = None
    state: Names | None = None
    actions: Names | None = None
    state_names: Names | None = None
    action_names: Names | None = None
    gripper: Gripper = Gripper()
    wrists: tuple[Pose, ...] = Field(default=(), max_length=2)
    """Left first."""
    openings: tuple[Opening, ...] = Field(default=(), max_length=2)
    """One for each wrist or arm."""
    to_robot_frame: Transform | None = None
    head: Pose | None = None
    """For people: the head camera, whose +z axis looks forward."""
    up: Axis | None = None
    check_up: bool = False
    """Masks the wrists of episodes in which the head is not upright along `up`."""
    arms: tuple[Arm, ...] = Field(default=(), max_length=2)
    urdf: str | None = None
    joint_unit: JointUnit | None = None
    calibration: Names = Field(default=(), max_length=2)
    """LeRobot's calibration files, left arm first."""
    match: Match = Match()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.wrists and self.arms:
            raise InputError("give [[wrists]] for recorded poses or [[arms]] for a URDF, not both")
        if (posed := len(self.wrists or self.arms)) and self.hands not in (None, posed):
            raise InputError(f"hands is {self.hands}, but {posed} wrists are described")
        if self.openings and len(self.openings) != posed:
            raise InputError(f"{posed} wrists are described, so give that many [[openings]]")
        return self


@cache
def preset_names() -> tuple[str, ...]:
    """The names of the embodiment presets that ship with the package."""
    return tuple(sorted(path.stem for path in PRESETS.glob("*.toml")))


def load_profiles(embodiment: str) -> list[Profile]:
    """A preset's or a file's layouts: one profile for each way in which that embodiment's datasets are laid out."""
    path, tables = _tables(embodiment)
    try:
        return [Profile.model_validate(table) for table in tables]
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        known = [
            name for table in (Profile, Pose, Arm, Opening, Gripper, Match) for name in table.model_fields
        ]
        guess = get_close_matches(str(first["loc"][-1]), known, n=1) if key else []
        reasons = {
            "extra_forbidden": f"is not a known key; {f'the nearest is {guess[0]}' if guess else 'remove it'}"
        }
        if key in ("wrists", "arms", "openings"):
            reasons["tuple_type"] = f"write [[{key}]], with two brackets"
        reason = reasons.get(first["type"], first["msg"])
        raise InputError(
            f"{path}: {key + ': ' if key else ''}{reason.removeprefix('Value error, ')}."
        ) from None


def _tables(embodiment: str) -> tuple[Path, list[dict[str, Any]]]:
    preset = embodiment.lower().replace("-", "").replace("_", "").replace("so100", "so101")
    path = PRESETS / f"{preset}.toml" if preset in preset_names() else Path(embodiment).expanduser()
    if not path.is_file():
        raise InputError(f"{embodiment!r} is neither a TOML file nor a preset ({', '.join(preset_names())}).")
    try:
        table = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    if not table:
        raise InputError(f"{path} is empty: describe the robot in it, or name the preset `generic`.")
    if table.pop("version", VERSION) != VERSION:
        raise InputError(f"{path} is not of version {VERSION}: update thinkworld-episodes.")
    table.setdefault("name", path.stem)
    parent, layouts = table.pop("extends", None), table.pop("layouts", [{}])
    if parent is not None and parent not in preset_names():
        raise InputError(f"{path}: `extends` must be a preset ({', '.join(preset_names())}).")
    if not isinstance(layouts, list) or not all(isinstance(layout, dict) for layout in layouts):
        raise InputError(f"{path}: write each layout under [[layouts]].")
    own = [table | layout for layout in layouts]
    for layout in own:
        for key in layout.keys() & {"urdf", "calibration"}:
            layout[key] = _beside(path, layout[key])
    bases = _tables(parent)[1] if parent else [{}]
    return path, [_extended(base, layout) for base in bases for layout in own]


def _beside(file: Path, value: Any) -> Any:
    """Resolves a path, or a list of paths, from the folder of the file that names it."""
    if isinstance(value, list):
        return [_beside(file, item) for item in value]
    return str(file.absolute().parent / Path(value).expanduser()) if isinstance(value, str) else value


def _extended(base: dict[str, Any], table: dict[str, Any]) -> dict[str, Any]:
    replaced: dict[str, tuple[str, ...]] = {
        "cameras": ("optional_cameras", "wrist_cameras"),
        "state": ("state_names", "openings"),
    }
    replaced |= {
        "actions": ("action_names",),
        "wrists": ("arms", "urdf", "hands", "openings"),
        "arms": ("wrists", "hands", "openings"),
    }
    stale = {key for given, keys in replaced.items() if given in table for key in keys}
    merged = {key: value for key, value in base.items() if key not in stale} | table
    if "match" in base and isinstance(own := table.get("match"), dict):
        merged["match"] = base["match"] | own
    return merged
