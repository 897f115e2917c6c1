"""The stand-in robot as a simulator for `lerobot-eval --env.type=stand_in`."""

from dataclasses import dataclass
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict
from lerobot.envs import EnvConfig


@EnvConfig.register_subclass("stand_in")
@dataclass
class StandInEnvConfig(EnvConfig):
    task: str = "Arm-v0"

    def sim_settings(self):
        settings = super().sim_settings()
        settings["kwargs"]["instruction"] = "Open the drawer."
        return settings


class Arm(gymnasium.Env):
    """Six joints that reach each command at once. Every instance adds its observations and actions to `steps`."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 30}
    render_mode = "rgb_array"
    action_space = Box(-100, 100, (6,), np.float32)
    observation_space = Dict(
        pixels=Dict({camera: Box(0, 255, (48, 64, 3), np.uint8) for camera in ("front", "wrist")}),
        agent_pos=Box(-100, 100, (6,), np.float32),
    )
    steps: ClassVar = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(np.zeros(6, np.float32)), {"is_success": False}

    def step(self, action):
        self.steps.append((self._observation, np.array(action)))
        return self._observe(np.float32(action)), 0.0, False, False, {"is_success": False}

    def render(self):
        return self._observation["pixels"]["front"]

    def _observe(self, state):
        images = {
            camera: self.np_random.integers(0, 256, (48, 64, 3), np.uint8) for camera in ("front", "wrist")
        }
        self._observation = {"pixels": images, "agent_pos": state}
        return self._observation


gymnasium.register("gym_stand_in/Arm-v0", Arm, max_episode_steps=8)
