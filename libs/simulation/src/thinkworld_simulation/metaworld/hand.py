"""A simulated hand, drawn in the gripper's place. Its physics and its motion stay the robot's."""

from collections.abc import Iterator

import mujoco
import numpy as np
from numpy.typing import NDArray

_SKIN = np.array([0.87, 0.64, 0.52, 1], np.float32)
_SLEEVE = np.array([0.25, 0.45, 0.35, 1], np.float32)
_ELBOW = np.array([0.12, -0.26, 0.12])
"""From the wrist, in the table's frame."""

Point = NDArray[np.float64]


def add_hand(scene: mujoco.MjvScene, data: mujoco.MjData) -> None:
    for start, end, radius, colour in _capsules(data):
        geom, kind = scene.geoms[scene.ngeom], mujoco.mjtGeom.mjGEOM_CAPSULE
        mujoco.mjv_initGeom(geom, kind, np.zeros(3), np.zeros(3), np.eye(3).ravel(), colour)
        mujoco.mjv_connector(geom, kind, radius, start, end)
        scene.ngeom += 1


def _capsules(data: mujoco.MjData) -> Iterator[tuple[Point, Point, float, NDArray[np.float32]]]:
    """The thumb ends at one of the gripper's fingertips, and four fingers lie around the other."""
    thumb, finger = sorted(
        (data.site(f"{side}EndEffector").xpos for side in ("left", "right")), key=lambda tip: tip[1]
    )
    palm = (thumb + finger) / 2 + (0, -0.01, 0.085)
    wrist = palm + 0.15 * _ELBOW
    yield wrist, wrist + _ELBOW, 0.03, _SLEEVE
    yield wrist, palm, 0.032, _SKIN
    spread = [np.array([across, 0, 0]) for across in (-0.027, -0.009, 0.009, 0.027)]
    for tip, aside in [(thumb, np.zeros(3)), *((finger, aside) for aside in spread)]:
        knuckle = np.array([*tip[:2], palm[2] - 0.025]) + aside
        yield palm + aside / 2, knuckle, 0.011, _SKIN
        yield knuckle, tip + aside, 0.008, _SKIN
