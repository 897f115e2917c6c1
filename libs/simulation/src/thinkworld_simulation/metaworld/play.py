"""Aimless motion in a task's scene.

In a demonstration the scene gives the motion away, so a model can imagine the future without reading its CoD.
In play only the CoD tells where the hand goes.
"""

import numpy as np
from numpy.typing import NDArray

from thinkworld_simulation.metaworld.environment import MetaWorldEnvironment
from thinkworld_simulation.metaworld.tasks import INSTRUCTIONS

FRAMES = 40
_LOW, _HIGH = np.array([-0.3, 0.4, 0.06]), np.array([0.3, 0.9, 0.48])
"""The corners of the space that the hand roams, in metres."""
_NEAR = 0.08
"""The spread of the half of the waypoints that lie around the object, so that the hand also bumps into it."""


class Playing(MetaWorldEnvironment):
    """Heads for a new random waypoint, at a new speed, every 3 to 7 frames. It succeeds by lasting.

    Each episode carries an instruction drawn at random, which it ignores. With one fixed phrase a small model
    imagines well under that phrase alone.
    """

    def reset(self, scene: np.random.Generator, episode: int = 0) -> None:
        self._random, words = scene.spawn(2)
        self.instruction = str(words.choice(list(INSTRUCTIONS.values())))
        self._frame = self._turn_at = 0
        super().reset(scene)

    def step(self, action: NDArray[np.floating]) -> bool:
        super().step(action)
        self._frame += 1
        return self._frame >= FRAMES

    def expert_action(self) -> NDArray[np.float32]:
        random = self._random
        if self._frame >= self._turn_at:
            near = random.normal(np.add(self._observation[4:7], (0, 0, _NEAR)), _NEAR)
            self._waypoint = np.clip(
                near if random.random() < 0.5 else random.uniform(_LOW, _HIGH), _LOW, _HIGH
            )
            self._speed, self._grip = random.uniform(0.1, 1.8), random.uniform(-1, 1)
            self._turn_at = self._frame + int(random.integers(3, 8))
        way = 15 * (self._waypoint - self._observation[:3])
        velocity = way * min(1, self._speed / max(np.abs(way).max(), 1e-6))
        return np.append(velocity.clip(-1, 1), self._grip).astype(np.float32)
