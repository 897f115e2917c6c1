"""Meta-World as a `World`."""

import importlib.metadata
import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from thinkworld_episodes import InputError
from thinkworld_simulation.environment import check_task_names
from thinkworld_simulation.metaworld.config import MetaWorldSettings
from thinkworld_simulation.metaworld.shifts import why_not
from thinkworld_simulation.metaworld.tasks import ALL_TASKS, BUTTON_TASKS, DEMO_TASKS, SKILLS
from thinkworld_simulation.opengl import load_mujoco
from thinkworld_simulation.shifts import Shift

if TYPE_CHECKING:
    from thinkworld_simulation.metaworld.environment import MetaWorldEnvironment


class MetaWorldConfig(MetaWorldSettings):
    """Meta-World with the given cameras and step cap. `World` documents the methods.

    Store it beside a checkpoint: a policy works only on images like those that it learned from.
    """

    tasks: ClassVar[tuple[str, ...]] = DEMO_TASKS
    embodiment: ClassVar[str] = "metaworld"
    episodes: ClassVar[int] = 15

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
        check_task_names(tasks, ALL_TASKS, "Meta-World")

    def make(self, task: str, play: bool = False) -> "MetaWorldEnvironment":
        """Builds `task`'s environment. With `play`, its expert ignores the task and moves at random."""
        self.check_tasks([task])
        if why := self.why_not(task):
            raise InputError(f"{task} cannot run under the {self.shift} shift: {why}")
        _require_metaworld()
        load_mujoco()
        # Imported here because MuJoCo is optional, and reads its back end on import.
        from thinkworld_simulation.metaworld import buttons, shifted, skills
        from thinkworld_simulation.metaworld.play import Playing

        if task in BUTTON_TASKS:
            return (buttons.PlayingWithButtons if play else buttons.Buttons)(task, self)
        if play:
            return Playing("drawer-open" if task in SKILLS else task, self)
        return (skills.Drawer if task in SKILLS else shifted.ENVIRONMENTS[self.shift])(task, self)

    def mujoco_version(self) -> str:
        _require_metaworld()
        return importlib.metadata.version("mujoco")


class _Shifted(MetaWorldConfig):
    """A shifted world. It is a class of its own so that no recipe or checkpoint can hold a shift."""

    under: Shift

    @property
    def shift(self) -> Shift:
        return self.under


def _require_metaworld() -> None:
    if importlib.util.find_spec("metaworld") is None:
        raise OSError("Meta-World is not installed; install thinkworld-simulation with its metaworld extra")
