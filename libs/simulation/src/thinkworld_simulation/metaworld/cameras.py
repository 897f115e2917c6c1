"""Draws a Meta-World scene quickly on a CPU. Nothing here changes the physics."""

import atexit
from typing import Literal

import mujoco
import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes.types import Image
from thinkworld_simulation.metaworld.config import View
from thinkworld_simulation.metaworld.hand import add_hand
from thinkworld_simulation.opengl import current_context

Robot = Literal["whole", "gripper", "none", "hand"]
"""How much of the robot an image shows. `hand` draws the simulated hand in its place."""

DRAWN_GROUPS = 3  # MuJoCo draws groups 0 to 2 unless told otherwise.
_GRIPPER_GROUP, _HIDDEN_GROUP, _ARM_GROUP = 3, 4, 5
_PALM_SIZE = np.array([0.025, 0.04, 0.02])
_PALM_COLOUR = np.array([0.2, 0.3, 0.7, 1], np.float32)


def _descends_from(model: mujoco.MjModel, body: int, ancestor: int) -> bool:
    while body not in (0, ancestor):
        body = model.body_parentid[body]
    return body == ancestor


def group_robot(model: mujoco.MjModel) -> None:
    """Sorts a new model's shapes into the display groups that `Cameras` switches."""
    base, hand = model.body("base").id, model.body("hand").id
    for groups, bodies in (model.geom_group, model.geom_bodyid), (model.site_group, model.site_bodyid):
        for index, body in enumerate(bodies):
            if groups[index] >= DRAWN_GROUPS:
                groups[index] = _HIDDEN_GROUP
            elif _descends_from(model, body, base):
                groups[index] = _GRIPPER_GROUP if _descends_from(model, body, hand) else _ARM_GROUP


class Cameras:
    """Draws square images of up to `size` pixels, without shadows or reflections."""

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData, size: int, antialias: bool) -> None:
        self._model, self._data = model, data
        model.vis.global_.offwidth = model.vis.global_.offheight = size
        model.vis.quality.offsamples = 4 if antialias else 0
        model.vis.quality.shadowsize = 0
        model.vis.quality.numslices, model.vis.quality.numstacks, model.vis.quality.numquads = 16, 8, 1
        self._gl = current_context()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        self._scene = mujoco.MjvScene(model, maxgeom=model.ngeom + model.nsite + 100)
        self._scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        self._options = mujoco.MjvOption()
        self._camera = mujoco.MjvCamera()
        atexit.register(self.close)  # Runs before the back end shuts down, unlike the garbage collector.

    def draw(self, view: View, size: int, robot: Robot, origin: NDArray[np.float64] | None = None) -> Image:
        """Draws the scene from `view`, whose `look_at` is measured from `origin` if one is given."""
        camera = self._camera
        camera.lookat[:] = view.look_at if origin is None else origin + view.look_at
        camera.distance, camera.azimuth, camera.elevation = view.distance, view.azimuth, view.elevation
        self._model.vis.global_.fovy = view.field_of_view
        for groups in self._options.geomgroup, self._options.sitegroup:
            groups[_ARM_GROUP], groups[_GRIPPER_GROUP] = robot == "whole", robot in ("whole", "gripper")
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, self._data, self._options, None, camera, everything, self._scene)
        if robot == "gripper":
            self._add_palm()
        if robot == "hand":
            add_hand(self._scene, self._data)

        self._gl.make_current()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        viewport = mujoco.MjrRect(0, 0, size, size)
        image = np.empty((size, size, 3), np.uint8)
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(image, None, viewport, self._context)
        return image[::-1].copy()

    def _add_palm(self) -> None:
        """Draws a box in place of the gripper's housing, which has 12,000 triangles."""
        hand = self._data.body("hand")
        centre = hand.xpos + hand.xmat.reshape(3, 3) @ (-_PALM_SIZE[0], 0, 0)
        geom = self._scene.geoms[self._scene.ngeom]
        mujoco.mjv_initGeom(geom, mujoco.mjtGeom.mjGEOM_BOX, _PALM_SIZE, centre, hand.xmat, _PALM_COLOUR)
        self._scene.ngeom += 1

    def close(self) -> None:
        atexit.unregister(self.close)
        # MuJoCo frees its buffers in whichever context is current, which may be another library's.
        self._gl.make_current()
        self._context.free()
