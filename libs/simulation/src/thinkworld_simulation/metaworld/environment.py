"""One Meta-World task at 20 Hz, with its own physics, position ranges and test of success."""

from typing import Any

import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from numpy.typing import NDArray

from thinkworld_episodes.types import Image
from thinkworld_simulation.metaworld.cameras import Cameras, Robot, group_robot
from thinkworld_simulation.metaworld.config import ACTION_REPEAT, MetaWorldSettings, View
from thinkworld_simulation.metaworld.experts import expert_action
from thinkworld_simulation.metaworld.tasks import ALL_TASKS

_SPECTATOR = View(look_at=(0, 0.68, 0.15), distance=1.1, azimuth=165, elevation=-25, field_of_view=42)
JUDGED_AT_FINGERTIPS = ("reach", "reach-wall")
"""Their experts bring the hand to the goal, which leaves the fingertips 45 mm below it, of 50 allowed.

An imitator would have no room for error, so these experts are told to bring the fingertips there.
"""


class MetaWorldEnvironment:
    """An `Environment` with a scripted expert. Build it with `MetaWorldConfig.make`, and close it when done."""

    def __init__(self, task: str, config: MetaWorldSettings, simulator: Any = None) -> None:
        """`simulator` is a scene of our own, in place of the one that Meta-World has for `task`."""
        self.instruction = ALL_TASKS[task]
        self._task, self._config = task, config
        self._expert_task = task
        self._cameras: dict[int, Cameras] = {}
        simulator = simulator or ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
        self._simulator: Any = simulator
        # `set_task` would pin one of 50 stored scenes; these switches draw a new one at every reset.
        simulator._set_task_called = simulator.seeded_rand_vec = True
        simulator._freeze_rand_vec = False
        # The expert reads the goal, which the cached observation space would clip to zero.
        simulator._partially_observable = False
        del simulator.sawyer_observation_space
        group_robot(simulator.model)
        self._body_positions = simulator.model.body_pos.copy()
        self._site_positions = simulator.model.site_pos.copy()

    def reset(self, scene: np.random.Generator, episode: int = 0) -> None:
        simulator = self._simulator
        # Resets write into the model, so without this a scene would depend on the one before it.
        simulator.model.body_pos[:] = self._body_positions
        simulator.model.site_pos[:] = self._site_positions
        mujoco.mj_resetData(simulator.model, simulator.data)
        simulator.np_random = scene
        self._observation, _ = simulator.reset()
        # Without this, the first image would show fixtures and markers where they stood before the draw.
        mujoco.mj_forward(simulator.model, simulator.data)

    def step(self, action: NDArray[np.floating]) -> bool:
        command = np.clip(action, -1, 1).astype(np.float32)
        success = False
        for _ in range(ACTION_REPEAT):
            self._observation, _, _, _, info = self._simulator.step(command)
            success |= self._succeeded(bool(info["success"]))
        return success

    def _succeeded(self, usual: bool) -> bool:
        """Judges the latest simulator step, on which `usual` is Meta-World's own verdict."""
        return usual

    def expert_action(self) -> NDArray[np.float32]:
        """Returns what the scripted expert would do now, `[4]` from -1 to 1."""
        observation = self._observation.copy()
        if self._task in JUDGED_AT_FINGERTIPS:
            observation[-3:] += observation[:3] - self._simulator.tcp_center
        return expert_action(self._expert_task, observation)

    def should_rest(self) -> bool:
        """Whether all that remains of the task is to hold still."""
        return False

    def state(self) -> NDArray[np.float32]:
        return self._observation[:4].astype(np.float32)

    def pose(self) -> NDArray[np.float64]:
        """Returns the wrist pose in the robot's frame: x y z in metres, then qx qy qz qw."""
        hand = self._simulator.data.body("hand")
        return np.concatenate([hand.xpos, np.roll(hand.xquat, -1)])

    def images(self) -> dict[str, Image]:
        config = self._config
        cameras = self._sized(config.image_size)
        robot: Robot = "whole" if config.show_arm else "gripper"
        images = {}
        if "main" in config.cameras:
            images["main"] = cameras.draw(config.main, config.image_size, robot)
        if "wrist" in config.cameras:
            hand = self._simulator.data.body("hand").xpos
            images["wrist"] = cameras.draw(config.wrist, config.image_size, "none", origin=hand)
        return images

    pictures = images  # Its name in 0.2.0.

    def hand_image(self, view: View) -> Image:
        """Draws the scene with the simulated hand in the robot's place."""
        return self._sized(self._config.image_size).draw(view, self._config.image_size, "hand")

    def video_frame(self) -> Image:
        return self._sized(self._config.video_size).draw(_SPECTATOR, self._config.video_size, "whole")

    def _sized(self, size: int) -> Cameras:
        if size not in self._cameras:
            simulator = self._simulator
            self._cameras[size] = Cameras(simulator.model, simulator.data, size, self._config.antialias)
        return self._cameras[size]

    def close(self) -> None:
        while self._cameras:
            self._cameras.popitem()[1].close()
        self._simulator.close()
