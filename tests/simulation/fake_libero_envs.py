"""`libero.libero.envs` of the fake. An episode succeeds once the hand has risen by its start state's number."""

import os
from types import SimpleNamespace

import numpy as np

BUILT = []


class OffScreenRenderEnv:
    def __init__(self, bddl_file_name, **options):
        self.file, self.options, self.sim = bddl_file_name, options, self
        self.robots = [SimpleNamespace(gripper=SimpleNamespace(dof=1, current_action=np.ones(2)))]
        self.commands, self.furniture, self.drawn = [], [], 0
        self.gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        BUILT.append(self)

    def reset(self):
        self.furniture.append(np.random.random())

    def get_sim_state(self):
        return np.zeros(2)

    def set_init_state(self, state):
        self.start, self.height = state[0], 0
        return self.observe()

    def observe(self):
        return {
            "robot0_eef_pos": np.array([self.start, 0, self.height]),
            "robot0_eef_quat": np.array([np.sin(3.2 / 2), 0, 0, np.cos(3.2 / 2)]),
            "robot0_gripper_qpos": np.array([0.04, -0.03]),
        }

    def step(self, action):
        self.commands.append(list(action))
        self.height += action[2]
        return self.observe(), 0, self.height > self.start, {}

    def render(self, width, height, camera_name):
        self.drawn += 1
        picture = np.zeros((height, width, 3), np.uint8)
        picture[0, 1] = {"agentview": 100, "robot0_eye_in_hand": 200}[camera_name]
        return picture

    def close(self):
        pass
