"""Which of a checkpoint's cameras each picture of a request shows."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from thinkworld_episodes import Embodiment, InputError

_PREFIX = re.compile(r"(observation[/.])?(images[/.])?")
_FIXED, _WRIST = {"image", "primary", "agentview"}, {"wrist_image", "wrist"}
"""Keys that name only a kind of camera. They suffice where the checkpoint has one of that kind."""
_SAME_VIEW = (
    {"exterior_image_1_left", "exterior_1_left"},
    {"exterior_image_2_left", "exterior_2_left"},
    {"wrist_image_left", "wrist_left"},
    {"cam_high", "top"},
    {"cam_left_wrist", "left_wrist", "wrist_left"},
    {"cam_right_wrist", "right_wrist", "wrist_right"},
)
"""openpi's DROID and ALOHA keys, with the names that datasets give to the same cameras."""


def short(key: str) -> str:
    """`observation/images/top` and `observation.images.top` are both `top`."""
    return _PREFIX.sub("", key, count=1)


def assign(pictures: Mapping[str, Any], embodiment: Embodiment, chosen: Mapping[str, str]) -> dict[str, Any]:
    """The pictures by camera. `chosen` maps short keys to cameras, and overrules every other rule."""
    taken = {chosen[short(key)] for key in pictures if short(key) in chosen}
    keys: dict[str, str] = {}
    unknown = []
    for key in pictures:
        name = short(key)
        camera = chosen[name] if name in chosen else _recognise(name, embodiment)
        if camera is None or (camera in taken and name not in chosen):
            unknown.append(key)
        elif camera in keys:
            raise InputError(
                f"Both {keys[camera]!r} and {key!r} could be the camera {camera!r}:"
                f" choose one by serving with --camera KEY={camera}."
            )
        elif camera:
            keys[camera] = key
    # A wrist view may be absent, but a picture left over may be that view under another name.
    if unknown and (missing := [camera for camera in embodiment.cameras if camera not in keys]):
        raise InputError(
            f"Cannot tell whether {unknown} show the cameras {missing} of {embodiment.name}: send them by"
            " those names, or serve with --camera KEY=CAMERA (or --camera KEY= to drop one)."
        )
    return {camera: _channels_last(pictures[keys[camera]]) for camera in embodiment.cameras if camera in keys}


def _recognise(name: str, embodiment: Embodiment) -> str | None:
    if name in embodiment.cameras:
        return name
    if name in _FIXED | _WRIST:
        fits = [c for c in embodiment.cameras if (c in embodiment.wrist_cameras) == (name in _WRIST)]
    else:
        fits = [c for c in embodiment.cameras if any({name, c} <= names for names in _SAME_VIEW)]
    return fits[0] if len(fits) == 1 else None


def _channels_last(picture: Any) -> Any:
    # openpi's ALOHA client sends [3, height, width]. No picture that the policy takes is 3 pixels high.
    if isinstance(picture, np.ndarray) and picture.ndim == 3 and picture.shape[0] == 3:
        return np.ascontiguousarray(picture.transpose(1, 2, 0))
    return picture
