"""ThinkWorld's `Policy` behind LeRobot's policy interface."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from lerobot.configs import parser
from lerobot.policies import PreTrainedPolicy
from lerobot.policies.chunk import ChunkPolicySpec, ExecutionMode
from lerobot.robots import Robot, make_robot_from_config
from lerobot.utils.constants import OBS_IMAGES, OBS_STATE
from lerobot.utils.feature_spec import FeatureSpec
from numpy.typing import NDArray
from torch import Tensor

from lerobot_policy_thinkworld.command import RolloutOptions, read_rollout_options
from lerobot_policy_thinkworld.configuration_thinkworld import NO_TRAINING, ThinkWorldConfig
from thinkworld_episodes import InputError, Observation
from thinkworld_policy import Policy
from thinkworld_policy.inference.checks import NO_INSTRUCTION
from thinkworld_policy.serving.config import refuse_stale_expert
from thinkworld_policy.serving.libero import has_other_gripper
from thinkworld_policy.serving.robot.lerobot import check_joint_unit, match_cameras, match_channels

_ROLLOUT_FPS = 30
"""The rate of `lerobot-rollout` without `--fps`."""
_ROLLOUT_SUFFIXES = (".pos", ".vel")
"""`lerobot-rollout` reads and commands only a robot's keys that end in these."""


class ThinkWorldPolicy(PreTrainedPolicy):
    """Runs a ThinkWorld checkpoint. States and actions are in the robot's own units.

    A batch holds `observation.images.CAMERA` as `[batch, 3, height, width]` floats in 0 to 1,
    `observation.state` as `[batch, channels]`, and `task` as one string or one for each row.
    """

    config_class = ThinkWorldConfig
    name = "thinkworld"
    config: ThinkWorldConfig

    def __init__(self, config: ThinkWorldConfig, **_: Any) -> None:
        super().__init__(config)
        manifest = config.read_manifest()
        if not config.allow_stale_expert:
            refuse_stale_expert(manifest, "--policy.allow_stale_expert=true")
        self.embodiment = manifest.robot(config.embodiment)
        config.declare_features(self.embodiment)
        if config.n_action_steps is None:
            config.n_action_steps = self.embodiment.execute_steps
        if not 1 <= config.n_action_steps <= self.embodiment.steps:
            raise InputError(
                f"n_action_steps is {config.n_action_steps}: give 1 to {self.embodiment.steps}, the chunk's length."
            )
        self._execute_steps = config.n_action_steps
        self._lay_out(
            self._usual_keys(self.embodiment.state_names), self._usual_keys(self.embodiment.action_names)
        )
        # Loading can take minutes, so a robot that does not fit is refused first.
        options = read_rollout_options()
        image_shapes = self._fit_command(options)
        self.policy = Policy.from_pretrained(
            config.pretrained_path,
            config.embodiment,
            device=config.device,
            precision=config.precision,  # type: ignore[arg-type]
            seed=config.seed,
            eager=config.eager,
            backbone=config.backbone,
        )
        if image_shapes:
            self._warm_up(image_shapes, options.task)
        self.reset()

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: ThinkWorldConfig | None = None, **_: Any
    ) -> Self:
        """Loads a checkpoint's folder, a run folder or a hub id, with the options in `config`."""
        config = config or ThinkWorldConfig()
        config.pretrained_path = Path(pretrained_name_or_path)
        return cls(config).eval()

    def match_robot(self, robot: Robot) -> None:
        """Checks a robot's joint unit, and matches its channels with the checkpoint's by name.

        Under `lerobot-rollout` this is done on loading. Afterwards, a batch's state is read as LeRobot's rollout
        lays it out for this robot, and `config.action_feature_names` holds the robot's key for each action.
        """
        check_joint_unit(self.embodiment, getattr(robot, "config", None))
        features = robot.observation_features
        sensors = [key for key in features if features[key] is float and key.endswith(_ROLLOUT_SUFFIXES)]
        motors = [key for key in robot.action_features if key.endswith(_ROLLOUT_SUFFIXES)]
        self._lay_out(sensors, motors)

    def reset(self) -> None:
        """Begins an episode: forgets the history and the queued actions, and restarts the noise."""
        self.policy.reset()
        self._action_queue: deque[Tensor] = deque()
        self._step = 0
        """Actions executed in this episode before the newest observation."""
        self._last_chunk: NDArray[np.float32] | None = None

    def select_action(self, batch: dict[str, Any], **_: Any) -> Tensor:
        """Gives the next `[batch, channels]` action, and computes a chunk whenever the queue is empty."""
        if not self._action_queue:
            chunks = torch.from_numpy(self._infer(batch))
            self._action_queue.extend(chunks.unbind(1)[: self._execute_steps])
        self._step += 1
        return self._action_queue.popleft()

    # `Policy` compiles itself, and --use_torch_compile would only trace its bookkeeping.
    @torch.compiler.disable
    def predict_action_chunk(
        self,
        batch: dict[str, Any],
        inference_delay: int | None = None,
        prev_chunk_left_over: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """Computes a whole chunk.

        Args:
            batch: The current observation.
            inference_delay: For real-time chunking, how many actions will be executed before the chunk arrives.
                Without it, `n_action_steps` actions are taken to have been executed since the last call.
            prev_chunk_left_over: For real-time chunking, the `[steps, channels]` actions that are next in
                LeRobot's queue, or None if it is empty.

        Returns:
            `[batch, steps, channels]` actions.
        """
        delay, remaining = inference_delay or 0, None
        if prev_chunk_left_over is not None:
            executed, remaining = self._find_progress(prev_chunk_left_over.numpy(force=True), delay)
        elif inference_delay is not None:
            executed = self.embodiment.steps
        else:
            executed = self._execute_steps
        if self._last_chunk is not None:
            self._step += executed
        chunks = self._infer(batch, remaining, delay)
        self._last_chunk = chunks[0].copy()
        return torch.from_numpy(chunks)

    def supports_rtc(self) -> bool:
        return True

    def chunk_inference_spec(self) -> ChunkPolicySpec:
        modes = (ExecutionMode.CHUNK, ExecutionMode.RTC_GUIDED)
        return ChunkPolicySpec(self.embodiment.steps, self._execute_steps, modes)

    def validate_chunk_input_features(self, features: tuple[FeatureSpec, ...]) -> None:
        """Checks what `lerobot-policy-server` will be sent. Unlike LeRobot's default, it accepts any image size."""
        prefix = f"{OBS_IMAGES}."
        cameras = [feature.name.removeprefix(prefix) for feature in features if feature.kind == "rgb"]
        match_cameras(self.embodiment, cameras, self.config.robot_keys)
        for feature in features:
            if feature.name == OBS_STATE and feature.names:
                self._lay_out(feature.names, self.config.action_feature_names or ())

    def forward(self, batch: dict[str, Any]) -> NoReturn:
        raise InputError(NO_TRAINING)

    def get_optim_params(self) -> NoReturn:
        raise InputError(NO_TRAINING)

    def save_pretrained(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(NO_TRAINING)

    def _usual_keys(self, names: Sequence[str]) -> list[str]:
        """Gives the keys that a LeRobot robot has for these channels, for use until the robot is known."""
        keys = [self.config.robot_keys.get(name, name) for name in names]
        return [key if key.endswith(_ROLLOUT_SUFFIXES) else f"{key}.pos" for key in keys]

    def _lay_out(self, sensors: Sequence[str], motors: Sequence[str]) -> None:
        state_keys, action_keys = match_channels(self.embodiment, sensors, motors, self.config.robot_keys)
        self.config.action_feature_names = action_keys
        # LeRobot puts the state in the order of the actions if they have the same keys.
        layout = action_keys if set(sensors) == set(action_keys) else sensors
        self._state_columns = [layout.index(key) for key in state_keys]
        self._state_width = len(layout)

    def _fit_command(self, options: RolloutOptions) -> dict[str, tuple[int, ...]]:
        """Refuses a command whose robot, rate or simulator does not fit. Returns the robot's image shapes."""
        embodiment = self.embodiment
        simulator = parser.get_type_arg("env") or parser.get_type_arg("robot.env") or ""
        if "libero" in simulator and has_other_gripper(embodiment):
            raise InputError(
                f"This checkpoint commands {embodiment.action_names[-1]}, but LIBERO closes at 1 and opens at -1,"
                " and LeRobot converts nothing: run it with `thinkworld eval --env libero`."
            )
        if options.robot is None or options.robot.type == "sim":
            return {}
        if options.fps is None and not math.isclose(embodiment.fps, _ROLLOUT_FPS, rel_tol=0.01):
            raise InputError(
                f"{embodiment.name} was trained at {embodiment.fps:g} actions per second, but LeRobot would send"
                f" {_ROLLOUT_FPS}: pass --fps={embodiment.fps:g}."
            )
        # This one is never connected. LeRobot makes its own after the policy has loaded.
        robot = make_robot_from_config(options.robot)
        self.match_robot(robot)
        shapes = {}
        for key, shape in robot.observation_features.items():
            if isinstance(shape, tuple) and shape[2:] == (3,):
                renamed = options.rename_map.get(f"{OBS_IMAGES}.{key}", key)
                shapes[renamed.removeprefix(f"{OBS_IMAGES}.")] = shape
        keys = match_cameras(embodiment, shapes, self.config.robot_keys)
        return {camera: shapes[key] for camera, key in keys.items()}

    def _warm_up(self, image_shapes: Mapping[str, tuple[int, ...]], task: str) -> None:
        """Compiles before the robot is connected. Real-time chunking gives up on a call of several seconds."""
        state = None
        if self.embodiment.state_names:
            scale = self.policy.model.processor.scale(self.embodiment, "state")
            state = np.mean([scale.low, scale.high], axis=0)
        images = {camera: np.zeros(shape, np.uint8) for camera, shape in image_shapes.items()}
        self.policy.warm_up(Observation(images, task.strip() or NO_INSTRUCTION, state))

    def _find_progress(self, queued: NDArray[np.float32], delay: int) -> tuple[int, NDArray[np.float32]]:
        """Finds how many actions of the last chunk have been executed, and which the next one must continue.

        LeRobot does not say. It passes a fixed number of queued actions, and pads them by repeating the last.
        """
        last = self._last_chunk
        if last is not None:
            for executed in range(len(last)):
                ahead = last[executed : executed + len(queued)]
                if np.array_equal(ahead, queued[: len(ahead)]):
                    return executed, last[executed : executed + max(len(queued), delay)]
        # LeRobot dropped the last chunk, and went on with an older one during that call.
        return delay, queued

    def _infer(
        self, batch: Mapping[str, Any], remaining: NDArray[np.float32] | None = None, committed: int = 0
    ) -> NDArray[np.float32]:
        observations = self._observations(batch)
        with _default_autograd_modes(self.policy.model.device):
            if remaining is None:
                return self.policy.infer_batch(observations)
            if len(observations) > 1:
                raise InputError("Real-time chunking drives one robot: give a batch of one observation.")
            committed = min(committed, len(remaining))
            return self.policy.infer(observations[0], remaining=remaining, committed=committed)[None]

    def _observations(self, batch: Mapping[str, Any]) -> list[Observation]:
        prefix = f"{OBS_IMAGES}."
        given = {
            key.removeprefix(prefix): value
            for key, value in batch.items()
            if key.startswith(prefix) and value.shape[1:-2] == (3,)
        }
        keys = match_cameras(self.embodiment, given, self.config.robot_keys)
        images = {camera: _to_uint8(given[key]) for camera, key in keys.items()}
        count = len(next(iter(images.values())))
        task = batch.get("task") or ""
        tasks = [task] * count if isinstance(task, str) else list(task)
        if len(tasks) != count or not all(tasks):
            raise InputError('ThinkWorld needs an instruction for each observation: pass --task="...".')
        states: Any = [None] * count
        if self.embodiment.state_names and OBS_STATE in batch:
            states = batch[OBS_STATE].float().numpy(force=True)
            if states.shape != (count, self._state_width):
                raise InputError(f"The state is {list(states.shape)}: give [{count}, {self._state_width}].")
            states = states[:, self._state_columns]
        # History is timed by actions executed, so waiting for a chunk does not thin it.
        time = self._step / self.embodiment.fps
        return [
            Observation(
                {camera: images[camera][row] for camera in images}, tasks[row], states[row], time=time
            )
            for row in range(count)
        ]


def _to_uint8(images: Tensor) -> NDArray[np.uint8]:
    """Converts LeRobot's `[batch, 3, height, width]` images back to the camera's `[batch, height, width, 3]`."""
    if images.is_floating_point():
        if not (images.min() >= 0 and images.max() <= 1):
            raise InputError("A float image has values outside 0 to 1: pass it without normalisation.")
        images = (images.float() * 255).round().to(torch.uint8)
    return images.permute(0, 2, 3, 1).contiguous().numpy(force=True)


@contextmanager
def _default_autograd_modes(device: torch.device) -> Iterator[None]:
    """Leaves LeRobot's inference mode and autocast. `Policy` sets its own precision, and reuses its buffers."""
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        yield
