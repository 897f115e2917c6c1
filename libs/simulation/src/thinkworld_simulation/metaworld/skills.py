"""Opening and closing one drawer, singly or in sequence. Only the instruction tells which is wanted."""

import mujoco
import numpy as np
from numpy.typing import NDArray

from thinkworld_simulation.metaworld.config import MetaWorldSettings
from thinkworld_simulation.metaworld.environment import MetaWorldEnvironment
from thinkworld_simulation.metaworld.tasks import SKILLS

_TRAVEL, _TOLERANCE = 0.16, 0.02
"""Metres. The first is all that the drawer's slide allows."""


class Drawer(MetaWorldEnvironment):
    """Succeeds once the drawer has been brought to each of the task's positions, in order."""

    def __init__(self, task: str, config: MetaWorldSettings) -> None:
        super().__init__("drawer-open", config)
        self.instruction = SKILLS[task]
        self._goals = [_TRAVEL if skill == "open" else 0.0 for skill in task.split("-")[1:]]
        self._simulator.hand_init_pos = np.array([0, 0.6, 0.26])  # Clear of the open drawer.
        self._slide = self._simulator.data.joint("goal_slidey")
        self._simulator.model.site("goal").rgba[3] = 0  # The marker would stand for opening alone.

    def reset(self, scene: np.random.Generator, episode: int = 0) -> None:
        super().reset(scene)
        simulator = self._simulator
        self._slide.qpos[0] = self._goals[0] - _TRAVEL
        mujoco.mj_forward(simulator.model, simulator.data)
        self._observation, self._done = simulator._get_obs(), 0

    def _succeeded(self, usual: bool) -> bool:
        if (
            self._done < len(self._goals)
            and abs(-self._slide.qpos[0] - self._goals[self._done]) <= _TOLERANCE
        ):
            self._done += 1
        return self._done == len(self._goals)

    def expert_action(self) -> NDArray[np.float32]:
        """Hooks the handle as Meta-World's expert does, pulls or pushes, and then stays where it is."""
        if self._done == len(self._goals):
            return np.array([0, 0, 0, -1], np.float32)
        way = self._observation[4:7] - (0, 0, 0.02) - self._observation[:3]
        if np.linalg.norm(way[:2]) > 0.06:
            velocity = 4 * np.add(way, (0, 0, 0.3 if way[2] > -0.1 else 0.15))
        elif abs(way[2]) > 0.04:
            velocity = 4 * way
        else:
            velocity = 10 * way * (1, 0, 1) + (0, -0.7 if self._goals[self._done] else 0.7, 0)
        return np.append(velocity.clip(-1, 1), -1).astype(np.float32)
