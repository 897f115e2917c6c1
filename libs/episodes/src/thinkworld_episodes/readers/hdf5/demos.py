"""The layout that robomimic defined and LIBERO took over: a file per task, with a `data/demo_N` per episode."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from thinkworld_episodes.readers.contract import Episode, Problem, Unusable, as_columns
from thinkworld_episodes.readers.hdf5.base import HDF5_FAULTS, Hdf5Reader, as_text, open_hdf5


def demo_names(file: Any) -> list[str]:
    names = (name for name in file["data"] if re.fullmatch(r"demo_\d+", name))
    return sorted(names, key=lambda name: int(name.removeprefix("demo_")))


def json_attribute(node: Any, key: str) -> dict[str, Any]:
    """Gives the object that an attribute holds as JSON text, or an empty one where there is no attribute."""
    try:
        content = json.loads(as_text(node.attrs.get(key, "{}")))
    except json.JSONDecodeError as error:
        raise OSError(f"its attribute {key} is not JSON: {error}") from None
    return content if isinstance(content, dict) else {}


class DemoReader(Hdf5Reader, ABC):
    """Scans every demonstration of every file. Subclasses say which to read, and what each is told to do."""

    _camera_keys: Mapping[str, str]

    def _demos(self, file: Any) -> list[str]:
        """Names the demonstrations to read. Raises `Unusable` to leave the whole file out."""
        return demo_names(file)

    @abstractmethod
    def _instruction(self, file: Any, demo: Any) -> str: ...

    def _action_lead(self, file: Any) -> int:
        """Gives the number of rows from an observation to the action that was taken on seeing it."""
        return 0

    def scan(self, columns: Sequence[str], cameras: Sequence[str]) -> Iterator[Episode | Problem]:
        for path in self._files:
            name = path.relative_to(self.root).as_posix()
            try:
                with open_hdf5(path) as file:
                    demos = self._demos(file)
                    if not demos:
                        yield Problem(f"{name} holds no demonstrations, so its task is not trained")
                    for demo in demos:
                        yield self._episode(file, name, demo, columns, cameras)
            except Unusable as fault:
                yield Problem(f"{name} is left out: {fault.kind}")
            except HDF5_FAULTS as error:
                yield Unusable("unreadable HDF5 file", error).skip(name, 0)

    def _episode(
        self, file: Any, path: str, demo: str, keys: Sequence[str], cameras: Sequence[str]
    ) -> Episode | Problem:
        name, listed, lead = f"{path}/{demo}", 0, self._action_lead(file)
        try:
            group = file["data"][demo]
            listed = len(group["actions"])
            length = max(listed - lead, 0)
            arrays = {
                key: group[key][lead:] if key == "actions" else group[key][: -lead or None] for key in keys
            }
            columns = as_columns(arrays, length, self.contents)
            clips = self._clips(
                group, path, {camera: self._camera_keys[camera] for camera in cameras}, listed
            )
            text = self._instruction(file, group)
        except Unusable as fault:
            return fault.skip(name, listed)
        except HDF5_FAULTS as error:
            return Unusable("broken column", error).skip(name, listed)
        family = f"{Path(path).name}/{demo}"
        return Episode(name, length, clips, [text], columns=columns, family=family, listed_frames=listed)
