"""Meta-World under each shift. With the same seed, a shifted scene is the usual one but for that shift."""

import colorsys
import copy
import itertools

import numpy as np
from numpy.typing import NDArray

from thinkworld_simulation.metaworld.cameras import DRAWN_GROUPS
from thinkworld_simulation.metaworld.config import STEP_LIMIT, MetaWorldSettings
from thinkworld_simulation.metaworld.environment import JUDGED_AT_FINGERTIPS, MetaWorldEnvironment
from thinkworld_simulation.metaworld.shifts import NEW_GOALS, PARAPHRASES
from thinkworld_simulation.shifts import Shift

_SCENERY = ("world", "tablelink", "RetainingWall")
_UNSET_COLOUR = (0.5, 0.5, 0.5, 1)
"""MuJoCo draws a shape of this colour in its material's."""
_BEYOND = (0.02, 0.06)
"""Metres outside the range of recorded positions."""
_REACHED, _TURNED, _DISTURBED = 0.05, 0.07, 0.02
"""Metres. The first two are Meta-World's tolerances for reaching and for the faucet."""


def _own_stream(scene: np.random.Generator) -> np.random.Generator:
    """Leaves the scene's own draws as they would be without the shift."""
    return scene.spawn(1)[0]


class Recoloured(MetaWorldEnvironment):
    """Every part of the task's objects gets a colour at least a quarter of the hue circle from its own."""

    def __init__(self, task: str, config: MetaWorldSettings) -> None:
        super().__init__(task, config)
        model = self._simulator.model
        self._parts = []
        for geom in map(model.geom, np.flatnonzero(model.geom_group < DRAWN_GROUPS)):
            if model.body(geom.bodyid[0]).name not in _SCENERY and model.body_mocapid[geom.bodyid[0]] < 0:
                inherits = geom.matid[0] >= 0 and tuple(geom.rgba) == _UNSET_COLOUR
                self._parts.append((geom, (model.mat_rgba[geom.matid[0]] if inherits else geom.rgba).copy()))
        if task in JUDGED_AT_FINGERTIPS:  # The marker is all that these tasks handle.
            self._parts.append((model.site("goal"), model.site("goal").rgba.copy()))

    def reset(self, scene: np.random.Generator, episode: int = 0) -> None:
        turn = _own_stream(scene).uniform(0.25, 0.75)
        for part, colour in self._parts:
            hue, saturation, value = colorsys.rgb_to_hsv(*colour[:3])
            part.rgba = (
                *colorsys.hsv_to_rgb((hue + turn) % 1, max(saturation, 0.6), max(value, 0.5)),
                colour[3],
            )
        super().reset(scene)


class Redecorated(MetaWorldEnvironment):
    """The wooden table turns to painted metal, its rim to wood, and the floor changes colour."""

    def reset(self, scene: np.random.Generator, episode: int = 0) -> None:
        model, hues = self._simulator.model, _own_stream(scene).random(len(_SCENERY))
        for body, material, hue in zip(
            _SCENERY, ("basic_floor", "wall_metal", "table_wood"), hues, strict=True
        ):
            shapes = (model.geom_bodyid == model.body(body).id) & (model.geom_group < DRAWN_GROUPS)
            model.geom_matid[shapes] = model.material(material).id
            model.geom_rgba[shapes] = (*colorsys.hsv_to_rgb(hue, 0.35, 0.9), 1)
        super().reset(scene)


class Moved(MetaWorldEnvironment):
    """Object and goal slide sideways together, until the object is outside the range that recording draws from."""

    def __init__(self, task: str, config: MetaWorldSettings) -> None:
        super().__init__(task, config)
        self._draw = self._simulator._get_state_rand_vec
        self._simulator._get_state_rand_vec = self._draw_moved

    def reset(self, scene: np.random.Generator, episode: int = 0) -> None:
        """Some positions are out of the arm's reach, so the expert tries each until it has solved one."""
        stream = _own_stream(scene)
        beyond, self._either_side = stream.uniform(*_BEYOND), stream.choice((-1, 1))
        for position in itertools.product((1, -1), (beyond, _BEYOND[0])):
            self._edge, self._beyond = position  # 1 is the nearer edge.
            super().reset(copy.deepcopy(scene))
            if any(self.step(self.expert_action()) for _ in range(STEP_LIMIT)):
                break
        else:
            # Some experts fail unmoved scenes too. Those scenes get the smallest move.
            self._edge, self._beyond = 1, _BEYOND[0]
        super().reset(scene)

    def _draw_moved(self) -> NDArray[np.float64]:
        points = self._draw()  # The object's x y z, then the goal's.
        space = self._simulator._random_reset_space
        x = 3 if self._task in JUDGED_AT_FINGERTIPS else 0
        nearer = np.sign(points[x] - (space.low[x] + space.high[x]) / 2) or self._either_side
        side = self._edge * nearer
        edge = space.high[x] if side > 0 else space.low[x]
        # Moving both keeps their distance, so Meta-World rejects the same draws as it would have.
        points[::3] += edge + side * self._beyond - points[x]
        return points


class Paraphrased(MetaWorldEnvironment):
    def __init__(self, task: str, config: MetaWorldSettings) -> None:
        super().__init__(task, config)
        self.instruction = PARAPHRASES[task]


class Redirected(MetaWorldEnvironment):
    """Only the instruction tells of the new goal: the scene, marker included, is the usual one to the pixel."""

    def __init__(self, task: str, config: MetaWorldSettings) -> None:
        super().__init__(task, config)
        self._kind, self.instruction = NEW_GOALS[task]
        if self._kind == "reverse":
            self._expert_task = "faucet-open" if task == "faucet-close" else "faucet-close"

    def reset(self, scene: np.random.Generator, episode: int = 0) -> None:
        super().reset(scene)
        self._start, self._disturbed = self._simulator._get_pos_objects()[:3].copy(), False
        self._goal = self._start if self._kind == "puck" else self._simulator._target_pos.copy()
        if self._kind == "reverse":
            self._goal[0] = 2 * self._simulator.obj_init_pos[0] - self._goal[0]

    def _succeeded(self, usual: bool) -> bool:
        thing = self._observation[4:7]
        if self._kind == "reverse":
            return bool(np.linalg.norm(thing - self._goal) <= _TURNED)
        # The usual task often ends with the hand at the marker too, but with the object in it.
        self._disturbed |= self._kind == "marker" and bool(np.linalg.norm(thing - self._start) > _DISTURBED)
        return not self._disturbed and bool(
            np.linalg.norm(self._simulator.tcp_center - self._goal) <= _REACHED
        )

    def expert_action(self) -> NDArray[np.float32]:
        if self._kind == "reverse":
            return super().expert_action()
        way = self._goal - self._simulator.tcp_center
        if np.linalg.norm(way[:2]) > _DISTURBED:  # Stay above the object and the wall until over the goal.
            way[2] = max(way[2], 0.2 - self._simulator.tcp_center[2])
        return np.append(np.clip(10 * way, -1, 1), 0).astype(np.float32)


ENVIRONMENTS: dict[Shift, type[MetaWorldEnvironment]] = {
    "none": MetaWorldEnvironment,
    "object": Recoloured,
    "position": Moved,
    "semantic": Paraphrased,
    "task": Redirected,
    "environment": Redecorated,
}
