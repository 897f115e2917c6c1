"""One LIBERO task, seen as its datasets show it. Images are drawn only when asked for."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import InputError
from thinkworld_episodes.types import Image
from thinkworld_simulation.libero.config import CONTROL_RATE, LiberoSettings
from thinkworld_simulation.libero.start_states import read_start_states
from thinkworld_simulation.libero.tasks import TaskFiles

_MAIN, _WRIST = "agentview", "robot0_eye_in_hand"
_WAIT = (0, 0, 0, 0, 0, 0, -1)


class LiberoEnvironment:
    """Build it with `LiberoConfig.make`, and close it when done."""

    def __init__(self, files: TaskFiles, config: LiberoSettings) -> None:
        self.instruction = files.instruction
        self._files, self._config = files, config
        self._start_states = read_start_states(files.start_states)
        self._simulator = _build(files)

    def reset(self, scene: np.random.Generator, episode: int = 0) -> None:
        """Goes to the start state numbered `episode`. `scene` places the furniture, which the states leave out."""
        simulator, start = self._simulator, self._start_states[episode]
        with _global_seed(int(scene.integers(2**32))):
            simulator.reset()
        # robosuite clears the fingers' last command only by building the whole scene again.
        gripper = simulator.robots[0].gripper
        gripper.current_action = np.zeros(gripper.dof)
        if len(start) != (width := len(simulator.get_sim_state())):
            raise InputError(
                f"{self._files.start_states} holds states of {len(start)} numbers, but its scene has {width};"
                " fetch or generate both files again"
            )
        self._observation = simulator.set_init_state(start)
        for _ in range(self._config.settling_steps):
            self._observation = simulator.step(np.array(_WAIT, np.float64))[0]

    def step(self, action: NDArray[np.floating]) -> bool:
        command = np.array(action, np.float64)
        if self._config.gripper == "gripper_open":
            if command[-1] < -0.5:  # Only a policy whose data has -1 and +1 goes this far below 0.
                raise InputError(
                    f"the policy's gripper_open is {command[-1]:.2f}, but runs from 0 to 1. Its data has LIBERO's"
                    " -1 for open, which would be inverted here; train again with that channel named gripper"
                )
            command[-1] = 1 - 2 * command[-1]
        self._observation, _, success, _ = self._simulator.step(command)
        return bool(success)

    def state(self) -> NDArray[np.float32]:
        position, quaternion, fingers = (
            self._observation[f"robot0_{name}"] for name in ("eef_pos", "eef_quat", "gripper_qpos")
        )
        # The hand points down, near half a turn. The datasets let the angle pass pi, where scipy would flip it.
        sine = np.linalg.norm(quaternion[:3])
        rotation = quaternion[:3] * (2 * np.arctan2(sine, quaternion[3]) / sine if sine else 0)
        return np.concatenate([position, rotation, fingers]).astype(np.float32)

    def images(self) -> dict[str, Image]:
        cameras = (self._config.main_camera, _MAIN), (self._config.wrist_camera, _WRIST)
        # Every dataset turns the simulator's images by 180 degrees, which is upright but mirrored.
        return {name: self._draw(camera)[::-1, ::-1].copy() for name, camera in cameras if name}

    pictures = images  # Its name in 0.2.0.

    def video_frame(self) -> Image:
        """Upright, and not mirrored."""
        return self._draw(_MAIN)[::-1].copy()

    def _draw(self, camera: str) -> Image:
        size = self._config.image_size
        return self._simulator.sim.render(width=size, height=size, camera_name=camera)

    def close(self) -> None:
        self._simulator.close()


def _build(files: TaskFiles) -> Any:
    # LIBERO prints, which would spoil --json, and on its first import asks where to keep datasets.
    keyboard, sys.stdin = sys.stdin, io.StringIO("n\n")
    try:
        with redirect_stdout(sys.stderr), _global_seed(0), _numbered_gpus():
            from libero.libero.envs import OffScreenRenderEnv

            return OffScreenRenderEnv(
                bddl_file_name=str(files.problem),
                control_freq=CONTROL_RATE,
                use_camera_obs=False,
                hard_reset=False,
                ignore_done=True,
            )
    except ImportError as error:
        raise OSError(f"LIBERO cannot be imported ({error}); install what it names") from error
    except FileNotFoundError as error:
        raise OSError(
            f"LIBERO lacks {error.filename}; hf-libero fetches its 3D models from the Hugging Face hub on first"
            " use, so check the network"
        ) from error
    finally:
        sys.stdin = keyboard


@contextmanager
def _numbered_gpus() -> Iterator[None]:
    """robosuite draws on the first visible GPU, and crashes on a list that is empty, -1 or of UUIDs."""
    name = "CUDA_VISIBLE_DEVICES"
    usable = all(part.isdigit() for part in os.environ.get(name, "0").split(","))
    hidden = {} if usable else {name: os.environ.pop(name)}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _global_seed(seed: int) -> Iterator[None]:
    """LIBERO draws from NumPy's global generator, which the policy may use too."""
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)
