"""Successful episodes of Meta-World's scripted experts."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from thinkworld_episodes import InputError
from thinkworld_simulation.environment import Stream, generator
from thinkworld_simulation.metaworld.config import STEP_LIMIT, Cameras, View
from thinkworld_simulation.metaworld.shifts import why_not
from thinkworld_simulation.metaworld.tasks import DEMO_TASKS
from thinkworld_simulation.metaworld.world import MetaWorldConfig
from thinkworld_simulation.shifts import Shift
from thinkworld_simulation.workers import CurrentEnvironment

if TYPE_CHECKING:
    from thinkworld_simulation.metaworld.environment import MetaWorldEnvironment

_ATTEMPTS = 20
_EPISODES = 20
_MORE_EPISODES = {"reach": 120, "push": 100}
"""These draw a goal as well as an object, so an imitator needs more scenes to cover them."""
_OWN_VIEW = View(look_at=(0, 0.72, 0.13), distance=0.7, azimuth=130, elevation=-40, field_of_view=46)


class RecordConfig(BaseModel):
    """Which demonstrations to record."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    tasks: tuple[str, ...] = DEMO_TASKS
    episodes: PositiveInt | None = None
    """Per task. None gives 120 of reach, 100 of push and 20 of any other."""
    episodes_by_task: dict[str, PositiveInt] = {}
    """Replaces `episodes` for some of `tasks`."""
    action_noise: float = Field(default=0.2, ge=0, le=1)
    """Disturbs the hand's motion, but not the recorded action, so that the data shows how to recover.

    Each episode draws its standard deviation between zero and this, in the actions' range of -1 to 1.
    """
    frames_after_success: int = Field(default=2, ge=0, le=20)
    """Success begins at the edge of a tolerance, and a policy that stops there often falls short."""
    max_steps: int = Field(default=100, ge=1, le=STEP_LIMIT)
    """Actions after which an attempt that has not succeeded is discarded."""
    play: bool = False
    """Records random motion in each task's scene, in place of the task."""
    cameras: Cameras | None = None
    """The robot's cameras in this recording, in place of the world's."""
    body: Literal["robot", "hand"] = "robot"
    """`hand` draws a simulated hand that makes the same motion, filmed by one camera."""
    hand_view: View | Literal["own", "robot"] = _OWN_VIEW
    """The camera that films the hand: any view, its `own`, which is the default, or the `robot`'s main camera."""
    hand_frame: Literal["robot", "camera"] = "robot"
    """The frame of the hand's wrist poses. `camera` is that of `hand_view`, as a hand tracker reports them."""
    shifts: tuple[Shift, ...] = Field(default=("none",), min_length=1)
    """Each task's episodes are divided evenly among those of these shifts that apply to it."""

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        MetaWorldConfig().check_tasks(self.tasks)
        if strays := [task for task in self.episodes_by_task if task not in self.tasks]:
            raise InputError(f"episodes_by_task names {strays}, which tasks does not; add or remove them")
        if self.play and self.shifts != ("none",):
            raise InputError("play has no shifts; leave out one of the two")
        if self.body == "robot" and (self.hand_view == "robot" or self.hand_frame != "robot"):
            raise InputError(
                'hand_view and hand_frame apply to the hand; add body = "hand", or leave them out'
            )
        if self.body == "hand" and self.cameras:
            raise InputError("cameras are the robot's; choose the hand's one camera with hand_view")
        for task in self.tasks:
            if all(why_not(task, shift) for shift in self.shifts):
                raise InputError(f"none of the shifts applies to {task}; add the shift 'none'")
        return self

    @model_serializer(mode="wrap")
    def _omit_later_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Keeps the dump equal to that in runs which were stored before these settings existed."""
        defaults = ("hand_frame", "robot"), ("cameras", None)
        return {name: value for name, value in dump(self).items() if (name, value) not in defaults}

    def recorded_cameras(self, world: MetaWorldConfig) -> tuple[str, ...]:
        """Returns the names of the dataset's cameras, the main view first."""
        return ("main",) if self.body == "hand" else self.cameras or world.cameras

    def hand_camera(self, world: MetaWorldConfig) -> View:
        """Returns the camera that films the hand in `world`."""
        if isinstance(self.hand_view, View):
            return self.hand_view
        return world.main if self.hand_view == "robot" else _OWN_VIEW

    def to_robot_frame(self, world: MetaWorldConfig) -> NDArray[np.float64]:
        """States the transform from the frame of the recorded wrist poses to the robot's.

        Args:
            world: The one that is recorded.

        Returns:
            A homogeneous matrix, `[4, 4]`, in metres. It is the identity unless `hand_frame` is `camera`.
        """
        return self.hand_camera(world).camera_to_world() if self.hand_frame == "camera" else np.eye(4)

    @property
    def counts(self) -> dict[str, int]:
        """Episodes of each task."""
        usual = {task: self.episodes or _MORE_EPISODES.get(task, _EPISODES) for task in self.tasks}
        return usual | self.episodes_by_task


@dataclass(frozen=True)
class Demonstration:
    """One recorded episode. Row `t` of each array is what was seen before action `t`."""

    task: str
    instruction: str
    images: dict[str, NDArray[np.uint8]]
    """`[steps, size, size, 3]` for each camera."""
    state: NDArray[np.float32]
    """`[steps, 4]`: the wrist's x y z in the robot's frame in metres, then the opening from 0 to 1."""
    pose: NDArray[np.float64]
    """`[steps, 7]`: the wrist's x y z in metres, then qx qy qz qw."""
    actions: NDArray[np.float32]
    """`[steps, 4]`: motion in x y z and the gripper's effort, each from -1 to 1."""


class Demonstrator:
    """Records episodes, each of which depends on its task and number alone."""

    def __init__(self, world: MetaWorldConfig, config: RecordConfig, seed: int) -> None:
        self._world = world.model_copy(update={"cameras": config.cameras or world.cameras})
        self._config, self._seed = config, seed
        self._environments = CurrentEnvironment(self._make)

    def _make(self, task: str, shift: Shift) -> "MetaWorldEnvironment":
        world = self._world if shift == "none" else self._world.shifted(shift)
        return world.make(task, self._config.play)

    def run(self, task: str, episode: int) -> Demonstration:
        shifts = [shift for shift in self._config.shifts if not why_not(task, shift)]
        environment = self._environments.get(task, shifts[episode * len(shifts) // self._config.counts[task]])
        noise = generator(Stream.NOISE, self._seed, task, episode)
        deviation = noise.uniform(0, self._config.action_noise)
        for attempt in range(_ATTEMPTS):
            # Giving up on a scene because of our own noise would leave the hard scenes out of the data.
            for scale in (deviation, 0.0) if deviation else (0.0,):
                environment.reset(generator(Stream.RECORDING, self._seed, task, episode, attempt))
                if demonstration := self._attempt(task, environment, noise, scale):
                    return demonstration
        raise InputError(
            f"the expert for {task} failed in {_ATTEMPTS} scenes in a row; "
            f"raise max_steps from {self._config.max_steps} or leave the task out"
        )

    def _attempt(
        self, task: str, environment: "MetaWorldEnvironment", noise: np.random.Generator, scale: float
    ) -> Demonstration | None:
        images, state, pose = defaultdict(list), [], []
        actions: list[NDArray[np.float32]] = []
        succeeded, length = False, self._config.max_steps
        while len(actions) < length:
            for camera, image in self._images(environment).items():
                images[camera].append(image)
            state.append(environment.state())
            pose.append(environment.pose())
            actions.append(environment.expert_action())
            disturbance = np.append(noise.normal(0, 0 if environment.should_rest() else scale, 3), 0)
            if environment.step(actions[-1] + disturbance) and not succeeded:
                succeeded, length = True, min(len(actions) + self._config.frames_after_success, STEP_LIMIT)
        if not succeeded:
            return None
        poses = np.stack(pose)
        if self._config.hand_frame == "camera":
            # It imports scipy, which reading a recipe should not wait for.
            from thinkworld_episodes.embodiments.poses import transformed

            poses = transformed(poses, np.linalg.inv(self._config.to_robot_frame(self._world)))
        videos = {camera: np.stack(images) for camera, images in images.items()}
        return Demonstration(task, environment.instruction, videos, np.stack(state), poses, np.stack(actions))

    def _images(self, environment: "MetaWorldEnvironment") -> dict[str, NDArray[np.uint8]]:
        if self._config.body == "hand":
            return {"main": environment.hand_image(self._config.hand_camera(self._world))}
        return environment.images()

    def close(self) -> None:
        self._environments.close()
