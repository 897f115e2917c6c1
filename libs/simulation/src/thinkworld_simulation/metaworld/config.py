"""How Meta-World is seen and for how long an episode runs."""

import difflib
import importlib.metadata
import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from thinkworld_episodes import InputError
from thinkworld_simulation.metaworld.shifts import why_not
from thinkworld_simulation.metaworld.tasks import INSTRUCTIONS, SKILLS
from thinkworld_simulation.opengl import load_mujoco
from thinkworld_simulation.shifts import Shift

if TYPE_CHECKING:
    from thinkworld_simulation.metaworld.environment import MetaWorldEnvironment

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


class MetaWorldConfig(BaseModel):
    """Store it beside a checkpoint: a policy works only on pictures like those it learned from."""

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

    @property
    def shift(self) -> Shift:
        return "none"

    def shifted(self, shift: Shift) -> "MetaWorldConfig":
        return _Shifted.model_validate(self.model_dump() | {"under": shift})

    def why_not(self, task: str) -> str | None:
        return why_not(task, self.shift)

    def step_cap(self, task: str) -> int:
        return self.max_steps

    def settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def check_episodes(self, task: str, episodes: int) -> None:
        """Scenes are drawn afresh, so there is no limit."""

    def check_tasks(self, tasks: Sequence[str]) -> None:
        if isinstance(tasks, str) or not tasks:
            raise InputError(f"tasks is {tasks!r}; give a list of names, such as ['reach', 'push']")
        for task in tasks:
            if task not in INSTRUCTIONS | SKILLS:
                nearest = difflib.get_close_matches(task, INSTRUCTIONS | SKILLS) or INSTRUCTIONS
                raise InputError(f"Meta-World has no task {task!r}; try {', '.join(nearest)}")
            if tasks.count(task) > 1:
                raise InputError(f"the task {task!r} is listed twice; name each task once")

    def make(self, task: str, play: bool = False) -> "MetaWorldEnvironment":
        """With `play` the expert ignores the task, and moves at random in its scene."""
        self.check_tasks([task])
        if why := self.why_not(task):
            raise InputError(f"{task} cannot run under the {self.shift} shift: {why}")
        _require_metaworld()
        load_mujoco()
        # Imported here because MuJoCo is optional, and reads its back end on import.
        from thinkworld_simulation.metaworld import shifted, skills
        from thinkworld_simulation.metaworld.play import Playing

        if play:
            return Playing("drawer-open" if task in SKILLS else task, self)
        return (skills.Drawer if task in SKILLS else shifted.ENVIRONMENTS[self.shift])(task, self)

    def mujoco_version(self) -> str:
        _require_metaworld()
        return importlib.metadata.version("mujoco")


class _Shifted(MetaWorldConfig):
    """Apart from its parent, so that no recipe or checkpoint can hold a shift."""

    under: Shift

    @property
    def shift(self) -> Shift:
        return self.under


def _require_metaworld() -> None:
    if importlib.util.find_spec("metaworld") is None:
        raise OSError("Meta-World is not installed; install thinkworld-simulation with its metaworld extra")
