"""Pressing a red and a green button, singly or in either order. Only the instruction tells which is wanted."""

import html
import tempfile
from collections import deque
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from metaworld.sawyer_xyz_env import SawyerXYZEnv
from numpy.typing import NDArray

from thinkworld_simulation.metaworld.config import MetaWorldSettings
from thinkworld_simulation.metaworld.environment import MetaWorldEnvironment
from thinkworld_simulation.metaworld.play import Playing

_AREAS = {"red": ((-0.12, 0.55), (0.12, 0.64)), "green": ((-0.12, 0.80), (0.12, 0.89))}
"""The corners of the area of the table in which each button is placed, in metres."""
_PRESSED_COLOUR = (1, 1, 1, 1)
_PRESS_DEPTH, _TRAVEL = 0.012, 0.025
"""Metres by which a button must go down to latch, and at which it then stays."""
_PRESSING, _CLEAR, _HOVERING = 0.075, 0.12, 0.16
"""Heights of the hand in metres: with a button down, with the fingertips above the buttons, and between presses."""
_REST_FRAMES, _REST_RANGE = 10, 0.015
"""At rest, the hand stays within this many metres along every axis for this many frames."""


class _ButtonScene(SawyerXYZEnv):
    """The scene as a Meta-World environment. `Buttons` judges success."""

    def __init__(self) -> None:
        scene = Template(files(__package__).joinpath("buttons.xml").read_text("utf-8"))
        assets = html.escape(Path(str(files("metaworld")), "assets").as_posix())
        with tempfile.TemporaryDirectory() as folder:
            self._path = Path(folder, "buttons.xml")
            self._path.write_text(scene.substitute(assets=assets), "utf-8")
            super().__init__(hand_low=(-0.5, 0.4, 0.05), hand_high=(0.5, 1, 0.5))
        self.hand_init_pos = np.array([0, 0.72, 0.2])
        self._target_pos = np.zeros(3)
        self.goal_space = Box(np.zeros(3), np.ones(3), dtype=np.float64)

    @property
    def model_name(self) -> str:
        return str(self._path)

    def reset_model(self) -> NDArray[np.float64]:
        for colour, corners in _AREAS.items():
            self.model.body(colour).pos[:2] = self.np_random.uniform(*corners)
        self._reset_hand()
        return self._get_obs()

    def evaluate_state(
        self, obs: NDArray[np.float64], action: NDArray[np.float32]
    ) -> tuple[float, dict[str, Any]]:
        return 0.0, {"success": False}

    def _get_pos_objects(self) -> NDArray[np.float64]:
        return np.concatenate([self.data.geom(colour).xpos for colour in _AREAS])

    def _get_quat_objects(self) -> NDArray[np.float64]:
        return np.zeros(4 * len(_AREAS))


class Buttons(MetaWorldEnvironment):
    """Succeeds once exactly the task's buttons have been pressed, in order, and the hand has come to rest.

    A pressed button stays down and turns white, so one image shows how far the task has come, and a wrong
    press cannot be undone.
    """

    def __init__(self, task: str, config: MetaWorldSettings) -> None:
        super().__init__(task, config, _ButtonScene())
        self._order = task.split("-")[1:]
        self._colours = {colour: self._simulator.model.geom(colour).rgba.copy() for colour in _AREAS}

    def reset(self, scene: np.random.Generator, episode: int = 0) -> None:
        for colour, rgba in self._colours.items():
            self._simulator.model.geom(colour).rgba = rgba
            self._simulator.model.joint(colour).qpos_spring = 0
        self._pressed: list[str] = []
        self._path: deque[NDArray[np.float64]] = deque(maxlen=_REST_FRAMES + 1)
        super().reset(scene)

    def step(self, action: NDArray[np.floating]) -> bool:
        super().step(action)
        if not self.should_rest():
            self._path.clear()
            return False
        self._path.append(self._observation[:3])
        return len(self._path) > _REST_FRAMES and bool(np.ptp(self._path, axis=0).max() <= _REST_RANGE)

    def _succeeded(self, usual: bool) -> bool:
        """Latches the buttons after each simulator step. `step` gives the verdict."""
        model, data = self._simulator.model, self._simulator.data
        for colour in _AREAS:
            if colour not in self._pressed and data.joint(colour).qpos[0] >= _PRESS_DEPTH:
                self._pressed.append(colour)
                model.geom(colour).rgba = _PRESSED_COLOUR
                model.joint(colour).qpos_spring = _TRAVEL
        return False

    def should_rest(self) -> bool:
        return self._pressed == self._order and bool(self._observation[2] >= _CLEAR)

    def expert_action(self) -> NDArray[np.float32]:
        """Moves above the next button and presses it with closed fingers, and at the end hovers above the last."""
        remaining = [colour for colour in self._order if colour not in self._pressed]
        button = self._simulator.data.body(remaining[0] if remaining else self._order[-1]).xpos
        hand = self._observation[:3]
        way = np.append(button[:2], _HOVERING) - hand
        if np.linalg.norm(way[:2]) > 0.03:
            if hand[2] < _CLEAR:  # Rise before crossing the table.
                way[:2] = 0
        elif remaining:
            way[2] = _PRESSING - hand[2]
        return np.append(np.clip(8 * way, -1, 1), 1).astype(np.float32)


class PlayingWithButtons(Playing, Buttons):
    """Random motion in the buttons' scene."""
