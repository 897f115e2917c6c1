"""A model server for the vla-eval harness."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from vla_eval import specs
from vla_eval.model_servers.base import ModelServer, SessionContext
from vla_eval.model_servers.serve import _handle_connection

from thinkworld_episodes import InputError, Observation
from thinkworld_policy.inference.history import History
from thinkworld_policy.serving import libero
from thinkworld_policy.serving.config import ServerConfig
from thinkworld_policy.serving.layout import Layout
from thinkworld_policy.serving.listener import Listener

if TYPE_CHECKING:
    from thinkworld_policy.inference.runtime import Policy


@dataclass
class _Episode:
    policy: "Policy"
    history: History
    plan: deque[NDArray[np.float32]] = field(default_factory=deque)


class ThinkWorldServer(ModelServer):
    """Executes half of each chunk. Override `observation` and `actions` for a benchmark's own conventions.

    The harness's `PredictModelServer` would show us only the frames at which it wants a chunk. This server
    sees every frame, so its history is the one that training picks.
    """

    def __init__(self, policy: "Policy", config: ServerConfig | None = None) -> None:
        self.policy, self.config = policy, config or ServerConfig()
        self.layout = Layout(policy.embodiment, self.config)
        ordered = bool(self.config.state_order or self.config.action_order)
        self._libero = libero.is_libero(policy.embodiment) and not ordered
        self._stride = self.config.steps_per_call or max(1, policy.embodiment.steps // 2)
        if self._stride > policy.embodiment.steps:
            raise InputError(f"A chunk has {policy.embodiment.steps} steps: --steps-per-call cannot be more.")
        # By the context itself, because a client chooses its own session and episode ids.
        self._episodes: WeakKeyDictionary[SessionContext, _Episode] = WeakKeyDictionary()
        self._worker = ThreadPoolExecutor(1, "thinkworld-policy")

    def listen(self) -> Listener:
        """Serves in the background. The harness's own `serve` is open to every address, with no limits."""
        # The harness answers no pings while its simulator builds a scene.
        return Listener(partial(_handle_connection, model_server=self), self.config, keepalive=False)

    def observation(self, obs: dict[str, Any]) -> Observation:
        """The harness's observation in the checkpoint's names and conventions."""
        observation = self.layout.observation(obs)
        if observation.state is None or self.config.state_order:
            return observation
        if self._libero and "agentview" in obs.get("images", ()):
            return replace(observation, state=libero.dataset_state(observation.state))
        # Eight numbers are a quaternion pose in one benchmark and Euler angles in another.
        raise InputError(
            "The harness does not say what this benchmark's state holds. If it is"
            f" {list(self.policy.embodiment.state_names)}, list them in its order with --state-order;"
            " if not, convert it in a subclass of ThinkWorldServer."
        )

    def actions(self, chunk: NDArray[np.float32]) -> NDArray[np.float32]:
        """The policy's chunk in the benchmark's order and conventions."""
        if self._libero:
            chunk = libero.simulator_actions(chunk, self.policy.embodiment)
        return self.layout.actions_out(chunk)

    async def on_episode_start(self, config: dict[str, Any], ctx: SessionContext) -> None:
        history = History(self.policy.embodiment, self.policy.model.manifest.prompt.history_frames)
        self._episodes[ctx] = _Episode(self.policy.fork(), history)

    async def on_episode_end(self, result: dict[str, Any], ctx: SessionContext) -> None:
        self._episodes.pop(ctx, None)

    async def on_observation(self, obs: dict[str, Any], ctx: SessionContext) -> None:
        episode = self._episodes.get(ctx)
        if episode is None:
            # The harness reconnects in mid-episode without a word.
            raise InputError("This connection has begun no episode, so it has no history: run it again.")
        observation = replace(self.observation(obs), time=ctx.step / self.policy.embodiment.fps)
        if not episode.plan:
            answer = self._worker.submit(episode.policy.infer, episode.history.recall(observation))
            episode.plan.extend(self.actions(await asyncio.wrap_future(answer))[: self._stride])
        episode.history.remember(observation)
        await ctx.send_action({"actions": episode.plan.popleft()})

    def get_observation_params(self) -> dict[str, Any]:
        body = self.policy.embodiment
        wanted = {
            "send_wrist_image": bool(body.wrist_cameras),
            "send_state": bool(body.state_names),
            "quat_no_antipodal": self._libero,
        }
        return {name: True for name, needed in wanted.items() if needed}

    def get_action_spec(self) -> dict[str, specs.DimSpec]:
        """Empty where the checkpoint's names do not fix the convention: a guess would pass the harness's check."""
        if not self._libero:
            return {}
        parts = specs.POSITION_DELTA, specs.ROTATION_AA, specs.GRIPPER_CLOSE_POS
        return {part.name: part for part in parts}

    def get_observation_spec(self) -> dict[str, specs.DimSpec]:
        spec = {"language": specs.LANGUAGE}
        if self._libero:
            spec |= {"agentview": specs.IMAGE_RGB, "state": specs.STATE_EEF_POS_AA_GRIP}
        return spec
