"""robomimic and MimicGen datasets with image observations."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from thinkworld_episodes.config import SourceConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.readers.contract import Contents, Episode, Problem, Unusable
from thinkworld_episodes.readers.hdf5.base import HDF5_FAULTS, as_text, describe, open_hdf5
from thinkworld_episodes.readers.hdf5.demos import DemoReader, demo_names, json_attribute

NO_IMAGES = "it has no images (robomimic's dataset_states_to_obs.py renders them, given --camera_names)"


class Setup(NamedTuple):
    """What the files of one source must have in common."""

    robot_type: str
    """The robots and their controller, as "panda osc_pose delta"."""
    fps: float | None
    cameras: tuple[str, ...]


class RobomimicReader(DemoReader):
    """Takes the rate and the controller from each file's `env_args`. `split` names a filter key."""

    def __init__(self, path: Path, config: SourceConfig) -> None:
        super().__init__(path)
        self._split = config.split
        self.setups: dict[Path, Setup] = {}
        """Of each file that has images."""
        for example in self._files:
            with suppress(*HDF5_FAULTS), open_hdf5(example) as file:
                cameras, columns = describe(file["data"][demo_names(file)[0]], skip=["next_obs"])
                if cameras:
                    self.setups[example] = Setup(*_robot_and_rate(file), tuple(cameras))
                if cameras and len(self.setups) == 1:
                    self._setup, filter_keys = self.setups[example], list(file.get("mask", ()))
                    self._camera_keys = {key.removeprefix("obs/"): key for key in cameras}
                    sizes = {camera: cameras[key] for camera, key in self._camera_keys.items()}
                    self.contents = Contents(
                        "robomimic", self._setup.fps, sizes, columns, self._setup.robot_type
                    )
        if not self.setups:
            raise InputError(f"{path} has robomimic's layout, but {NO_IMAGES}.")
        if self._split and self._split not in filter_keys:
            raise InputError(
                f"{path} has no filter key {self._split!r}: "
                + (f"set `split` to one of {', '.join(filter_keys)}." if filter_keys else "remove `split`.")
            )
        self._fills_instructions = config.instruction is None

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        self._task_names: set[str] = set()
        yield from super().scan(columns, cameras)
        if self._task_names:
            names = ", ".join(map(repr, sorted(self._task_names)))
            yield Problem(
                f"no instruction is stored, so the task's name is used: {names} (or set `instruction`)"
            )

    def _demos(self, file: Any) -> list[str]:
        demos, setup = demo_names(file), self.setups.get(Path(file.filename))
        if demos and setup is None:
            raise Unusable(NO_IMAGES)
        if demos and setup != self._setup:
            raise Unusable("it has another robot, rate or cameras (give it as a source of its own)")
        if self._split is None:
            return demos
        if f"mask/{self._split}" not in file:
            raise Unusable(f"it has no filter key {self._split!r}")
        chosen = {as_text(name) for name in file["mask"][self._split][()]}
        return [demo for demo in demos if demo in chosen]

    def _instruction(self, file: Any, demo: Any) -> str:
        # RoboCasa and later robosuite versions store an instruction with each episode.
        stored = json_attribute(demo, "ep_meta").get("lang")
        if stored or not self._fills_instructions:
            return str(stored or "").strip()
        name = _in_words(str(json_attribute(file["data"], "env_args").get("env_name", "")))
        if name:
            self._task_names.add(name)
        return name


def _in_words(environment: str) -> str:
    """Turns "StackThree_D1" into "stack three". MimicGen's suffix names a reset distribution, not a task."""
    task = re.sub(r"_[DO]\d+$", "", environment)
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", task).lower()


def _robot_and_rate(file: Any) -> tuple[str, float | None]:
    settings = json_attribute(file["data"], "env_args").get("env_kwargs") or {}
    robots = settings.get("robots") or []
    words = [robots] if isinstance(robots, str) else list(robots)
    controller = settings.get("controller_configs") or {}
    if isinstance(controller, list):
        controller = controller[0]
    # From robosuite 1.5 on, each part of the robot has a controller of its own.
    controller = controller.get("body_parts", {}).get("right", controller)
    if "type" in controller:
        absolute = controller.get("control_delta") is False or controller.get("input_type") == "absolute"
        words += [controller["type"], "absolute" if absolute else "delta"]
    rate = settings.get("control_freq")
    return " ".join(map(str, words)).lower(), rate if isinstance(rate, int | float) and rate > 0 else None
