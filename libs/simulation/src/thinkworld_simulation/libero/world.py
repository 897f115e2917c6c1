"""LIBERO as a `World`."""

import importlib.metadata
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from thinkworld_episodes import Embodiment, InputError
from thinkworld_simulation.environment import check_task_names
from thinkworld_simulation.libero.config import POSE, LiberoSettings
from thinkworld_simulation.libero.environment import LiberoEnvironment
from thinkworld_simulation.libero.start_states import read_start_states
from thinkworld_simulation.libero.tasks import STEP_CAPS, TaskFiles, libero_tasks
from thinkworld_simulation.opengl import load_mujoco
from thinkworld_simulation.shifts import Shift


class LiberoConfig(LiberoSettings):
    """LIBERO with the conventions of one dataset. `World` documents the methods.

    The defaults are those of `lerobot/libero`. `for_embodiment` gives a checkpoint's.
    """

    embodiment: ClassVar[None] = None
    episodes: ClassVar[int] = 50

    @property
    def tasks(self) -> list[str]:
        return libero_tasks()

    @classmethod
    def for_embodiment(cls, embodiment: Embodiment, **settings: Any) -> Self:
        """Takes the cameras, the rate and the gripper's convention from the data that a policy learned from.

        Args:
            embodiment: A checkpoint's. One that lacks LIBERO's channels is refused.
            **settings: Fields that replace those taken from it.

        Returns:
            The world in which that policy's score is meaningful.
        """
        if misfit := cls.misfit(embodiment):
            raise InputError(
                f"{embodiment.name} does not fit LIBERO, as {misfit}; train on LIBERO's data with the libero preset"
            )
        main, *wrist = embodiment.cameras
        # Only LIBERO's original files have this camera, and they are half the size of the conversions.
        size = {"image_size": 128} if main == "agentview_rgb" else {}
        names = {
            "main_camera": main,
            "wrist_camera": next(iter(wrist), None),
            "gripper": embodiment.action_names[-1],
        }
        return cls.model_validate(names | {"fps": embodiment.fps} | size | settings)

    @classmethod
    def misfit(cls, embodiment: Embodiment) -> str | None:
        """The reason that `embodiment` cannot act in LIBERO, or None if it can."""
        if embodiment.action_names not in ((*POSE, "gripper"), (*POSE, "gripper_open")):
            return f"its actions are {list(embodiment.action_names)}, not {[*POSE, 'gripper']}"
        if embodiment.state_names not in (cls.state_names, ()):
            return f"its state is {list(embodiment.state_names)}, not {list(cls.state_names)}"
        if embodiment.control != "delta end-effector":
            return f"its control is {embodiment.control}, not delta end-effector"
        if len(embodiment.cameras) > 2 or embodiment.cameras[1:] != embodiment.wrist_cameras:
            return f"its cameras {list(embodiment.cameras)} are not one fixed view and at most one wrist view"
        return None

    @property
    def action_names(self) -> tuple[str, ...]:
        return (*POSE, self.gripper)

    def step_cap(self, task: str) -> int:
        return self.max_steps or STEP_CAPS[task.partition("/")[0]]

    def shifted(self, shift: Shift) -> Self:
        return self.model_validate(self.model_dump() | {"shift": shift})

    def settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def check_tasks(self, tasks: Sequence[str]) -> None:
        if isinstance(tasks, str) or not tasks or libero_tasks(tasks) != list(tasks):
            raise InputError(f"tasks is {tasks!r}; give full names, such as those of libero_tasks(['goal'])")
        check_task_names(tasks, self.tasks, "LIBERO")

    def why_not(self, task: str) -> str | None:
        return TaskFiles(task, self.shift).why_not()

    def check_episodes(self, task: str, episodes: int) -> None:
        states = len(read_start_states(TaskFiles(task, self.shift).start_states))
        if episodes > states:
            raise InputError(
                f"{task} has {states} start states, and more would repeat; use up to {states} episodes"
            )

    def make(self, task: str) -> LiberoEnvironment:
        self.check_tasks([task])
        if why := self.why_not(task):
            raise InputError(f"{task} cannot run: {why}")
        self.mujoco_version()
        load_mujoco()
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
