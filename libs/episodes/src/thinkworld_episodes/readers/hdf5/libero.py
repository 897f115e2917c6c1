"""LIBERO's HDF5 files: the originals, and those that OpenVLA's replay script and its forks write."""

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from thinkworld_episodes.config import Orientation, SourceConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.media.clips import Clip
from thinkworld_episodes.readers.contract import Contents, Episode, Problem
from thinkworld_episodes.readers.hdf5.base import HDF5_FAULTS, as_text, describe, open_hdf5, stored_image
from thinkworld_episodes.readers.hdf5.demos import DemoReader, demo_names, json_attribute
from thinkworld_episodes.types import Image

FPS = 20
MAIN_CAMERA = "agentview_rgb"
# The steps along rows and columns that give what the public conversions and evaluations show a policy.
TO_TURNED = {"upside_down": (-1, -1), "upright": (1, -1), "turned": (1, 1)}
# The orientation is measured on this many demonstrations, with this many frames of each.
MEASURED_DEMOS, MEASURED_FRAMES = 4, 12
VISIBLE_CHANGE = 16


class LiberoReader(DemoReader):
    """Gives the same samples for an original file and for its replay.

    An original has a `problem_info` attribute, and stores the observation that follows each action, so row
    `t` is paired with action `t + 1`. A replay stores the observation before each action, and names its
    task only in the file's name.
    """

    def __init__(self, path: Path, config: SourceConfig) -> None:
        super().__init__(path)
        for example in self._files:
            with suppress(*HDF5_FAULTS), open_hdf5(example) as file:
                cameras, columns = describe(file["data"][demo_names(file)[0]])
                # Cosmos Policy's replay stores `agentview_rgb_jpeg`.
                self._camera_keys = {key.removeprefix("obs/").removesuffix("_jpeg"): key for key in cameras}
                robot_type = "panda" if _is_original(file) else "panda replayed"
                break
        else:
            raise InputError(f"{path} has LIBERO's layout, but holds no demonstrations: download it again.")
        sizes = {camera: cameras[key] for camera, key in self._camera_keys.items()}
        self.contents = Contents("libero", FPS, sizes, columns, robot_type)
        self._given_orientation = config.orientation
        self._orientations: dict[str, Orientation] = {}

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        if cameras:
            yield from self._find_orientations()
        yield from super().scan(columns, cameras)

    def _find_orientations(self) -> Iterator[Problem]:
        """A replay does not say whether its images were turned, so that is measured on each file."""
        stated: dict[str, Orientation] = {}
        measured: dict[str, Orientation | None] = {}
        for path in self._files:
            name = path.relative_to(self.root).as_posix()
            with suppress(*HDF5_FAULTS), open_hdf5(path) as file:
                if self._given_orientation:
                    stated[name] = self._given_orientation
                elif _is_original(file):
                    is_upright = as_text(file["data"].attrs.get("macros_image_convention", "")) == "opencv"
                    stated[name] = "upright" if is_upright else "upside_down"
                elif demo_names(file):
                    measured[name] = None  # Stays so if a frame is damaged.
                    measured[name] = measure_orientation(file, self._camera_keys.get(MAIN_CAMERA, ""))
        # Cosmos Policy's script, the only one to write JPEG frames, sets them upright. OpenVLA's does not.
        usual: Orientation = (
            "upright" if self._camera_keys.get(MAIN_CAMERA, "").endswith("_jpeg") else "upside_down"
        )
        if evident := [orientation for orientation in measured.values() if orientation]:
            usual = statistics.mode(evident)
        elif measured:
            yield Problem(
                f"the arm's motion does not show how the images are stored, so they are taken to be {usual!r},"
                " as the replay script writes them: check with `inspect --sheet`, and set `orientation`"
            )
        self._orientations = stated | {name: orientation or usual for name, orientation in measured.items()}

    def _clips(self, group: Any, name: str, keys: Mapping[str, str], length: int) -> dict[str, Clip]:
        clips = super()._clips(group, name, keys, length)
        orientation = self._orientations.get(name, "upside_down")
        return {camera: clip._replace(key=f"{orientation} {clip.key}") for camera, clip in clips.items()}

    def read_images(self, clip: Clip, rows: Sequence[int]) -> list[Image]:
        orientation, key = clip.key.split(" ", 1)
        down, across = TO_TURNED[orientation]
        return [image[::down, ::across] for image in super().read_images(clip._replace(key=key), rows)]

    def _action_lead(self, file: Any) -> int:
        return 1 if _is_original(file) else 0

    def _instruction(self, file: Any, demo: Any) -> str:
        stored = json_attribute(file["data"], "problem_info").get("language_instruction", "")
        task = re.sub(r"^.*SCENE\d+_|_demo$", "", Path(file.filename).stem)
        return "".join(stored).strip().strip('"') or task.replace("_", " ")


def _is_original(file: Any) -> bool:
    return "problem_info" in file["data"].attrs


def measure_orientation(file: Any, camera_key: str) -> Orientation | None:
    """Tells from the arm's motion how a file's main view is stored, or gives None if that is not clear.

    In every LIBERO scene the camera faces the robot. In an upright image the arm therefore hangs in from the
    top edge, and moves to the right as the hand's y coordinate grows.
    """
    top = bottom = 0
    moving_columns: list[float] = []
    hand_ys: list[float] = []
    for name in demo_names(file)[:MEASURED_DEMOS]:
        demo = file["data"][name]
        if not camera_key or camera_key not in demo or len(demo[camera_key]) < 2:
            continue
        rows = np.unique(np.linspace(0, len(demo[camera_key]) - 1, MEASURED_FRAMES).astype(int))
        grey = np.array([stored_image(demo[camera_key][row]).mean(axis=2) for row in rows])
        hand_y = demo["obs/ee_pos"][:, 1][rows]
        moved = np.abs(np.diff(grey, axis=0)) > VISIBLE_CHANGE
        quarter = max(1, moved.shape[1] // 4)
        top, bottom = top + moved[:, :quarter].sum(), bottom + moved[:, -quarter:].sum()
        for mask, y in zip(moved, (hand_y[:-1] + hand_y[1:]) / 2, strict=True):
            if mask.mean() > 0.001:
                moving_columns.append(np.nonzero(mask)[1].mean())
                hand_ys.append(y)
    if len(hand_ys) < 4 or not np.std(hand_ys) > 0.005 or not np.std(moving_columns):
        return None
    follows_y = np.corrcoef(hand_ys, moving_columns)[0, 1]
    if bottom > 3 * top and follows_y > 0.6:
        return "upside_down"
    if top > 3 * bottom and abs(follows_y) > 0.6:
        return "upright" if follows_y > 0 else "turned"
    return None
