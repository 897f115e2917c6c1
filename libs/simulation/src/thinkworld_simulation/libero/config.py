"""How LIBERO is shown to a policy, which follows from the data that the policy learned from."""

import importlib.metadata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from thinkworld_episodes import Embodiment, InputError
from thinkworld_simulation.libero.start_states import read_start_states
from thinkworld_simulation.libero.tasks import STEP_CAPS, TaskFiles, libero_tasks
from thinkworld_simulation.opengl import load_mujoco
from thinkworld_simulation.shifts import Shift

if TYPE_CHECKING:
    from thinkworld_simulation.libero.environment import LiberoEnvironment

CONTROL_RATE = 20
_POSE = ("x", "y", "z", "rx", "ry", "rz")


class LiberoConfig(BaseModel):
    """The defaults are those of `lerobot/libero`. `for_embodiment` gives a checkpoint's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    state_names: ClassVar[tuple[str, ...]] = (*_POSE, "left_finger", "right_finger")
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

    @classmethod
    def for_embodiment(cls, body: Embodiment, **settings: Any) -> Self:
        """Refuses a body that does not declare LIBERO's conventions, since its score would mean nothing."""
        if misfit := cls.misfit(body):
            raise InputError(
                f"{body.name} does not fit LIBERO, as {misfit}; train on LIBERO's data with the libero preset"
            )
        main, *wrist = body.cameras
        # Only LIBERO's original files have this camera, and they are half the size of the conversions.
        size = {"image_size": 128} if main == "agentview_rgb" else {}
        names = {
            "main_camera": main,
            "wrist_camera": next(iter(wrist), None),
            "gripper": body.action_names[-1],
        }
        return cls.model_validate(names | {"fps": body.fps} | size | settings)

    @classmethod
    def misfit(cls, body: Embodiment) -> str | None:
        if body.action_names not in ((*_POSE, "gripper"), (*_POSE, "gripper_open")):
            return f"its actions are {list(body.action_names)}, not {[*_POSE, 'gripper']}"
        if body.state_names not in (cls.state_names, ()):
            return f"its state is {list(body.state_names)}, not {list(cls.state_names)}"
        if body.control != "delta end-effector":
            return f"its control is {body.control}, not delta end-effector"
        if len(body.cameras) > 2 or body.cameras[1:] != body.wrist_cameras:
            return f"its cameras {list(body.cameras)} are not one fixed view and at most one wrist view"
        return None

    @property
    def action_names(self) -> tuple[str, ...]:
        return (*_POSE, self.gripper)

    def step_cap(self, task: str) -> int:
        return self.max_steps or STEP_CAPS[task.partition("/")[0]]

    def shifted(self, shift: Shift) -> Self:
        return self.model_validate(self.model_dump() | {"shift": shift})

    def settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def check_tasks(self, tasks: Sequence[str]) -> None:
        if isinstance(tasks, str) or not tasks or libero_tasks(tasks) != list(tasks):
            raise InputError(f"tasks is {tasks!r}; give full names, such as those of libero_tasks(['goal'])")
        if twice := [task for task in tasks if tasks.count(task) > 1]:
            raise InputError(f"the task {twice[0]!r} is listed twice; name each task once")

    def why_not(self, task: str) -> str | None:
        return TaskFiles(task, self.shift).why_not()

    def check_episodes(self, task: str, episodes: int) -> None:
        states = len(read_start_states(TaskFiles(task, self.shift).start_states))
        if episodes > states:
            raise InputError(
                f"{task} has {states} start states, and more would repeat; use up to {states} episodes"
            )

    def make(self, task: str) -> "LiberoEnvironment":
        self.check_tasks([task])
        if why := self.why_not(task):
            raise InputError(f"{task} cannot run: {why}")
        self.mujoco_version()
        load_mujoco()
        from thinkworld_simulation.libero.environment import LiberoEnvironment

        return LiberoEnvironment(TaskFiles(task, self.shift), self)

    def mujoco_version(self) -> str:
        try:
            version = importlib.metadata.version("mujoco")
        except importlib.metadata.PackageNotFoundError:
            version = "none"
        if not version.startswith("3.3."):
            # From 3.4 on, a task has been reported to fall from 98% to 12%.
            raise InputError(
                f"LIBERO's scores depend on MuJoCo's version, and this is {version}; run `pip install 'mujoco==3.3.*'`"
            )
        return version
