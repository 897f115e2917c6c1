"""Decides which of a checkpoint's cameras each image of a request shows."""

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


def short_key(key: str) -> str:
    """Drops a key's prefix: `observation/images/top` and `observation.images.top` are both `top`."""
    return _PREFIX.sub("", key, count=1)


def assign_cameras(
    images: Mapping[str, Any], embodiment: Embodiment, chosen: Mapping[str, str]
) -> dict[str, Any]:
    """Names each image by its camera, and refuses to guess.

    Args:
        images: A request's images, by the client's keys.
        embodiment: The robot whose cameras they show.
        chosen: Cameras by short key, which overrule every other rule. An empty camera drops the image.

    Returns:
        `[height, width, 3]` images by camera name, in the embodiment's order.
    """
    taken = {chosen[short_key(key)] for key in images if short_key(key) in chosen}
    keys: dict[str, str] = {}
    unknown = []
    for key in images:
        name = short_key(key)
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
    # A wrist view may be absent, but an image left over may be that view under another name.
    if unknown and (missing := [camera for camera in embodiment.cameras if camera not in keys]):
        raise InputError(
            f"Cannot tell whether {unknown} show the cameras {missing} of {embodiment.name}: send them by"
            " those names, or serve with --camera KEY=CAMERA (or --camera KEY= to drop one)."
        )
    return {camera: _channels_last(images[keys[camera]]) for camera in embodiment.cameras if camera in keys}


def _recognise(name: str, embodiment: Embodiment) -> str | None:
    if name in embodiment.cameras:
        return name
    if name in _FIXED | _WRIST:
        fits = [c for c in embodiment.cameras if (c in embodiment.wrist_cameras) == (name in _WRIST)]
    else:
        fits = [c for c in embodiment.cameras if any({name, c} <= names for names in _SAME_VIEW)]
    return fits[0] if len(fits) == 1 else None


def _channels_last(image: Any) -> Any:
    # openpi's ALOHA client sends [3, height, width]. No image that the policy takes is 3 pixels high.
    if isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[0] == 3:
        return np.ascontiguousarray(image.transpose(1, 2, 0))
    return image
