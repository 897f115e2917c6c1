"""The deployed policy: an observation in, a chunk of actions in the robot's own units out."""

import copy
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from action_expert import continuation
from future_imagination import FutureHead
from thinkworld_episodes import ActionChannel, InputError, Observation
from thinkworld_policy.backbones import Backbone
from thinkworld_policy.checkpoint.folders import first_line, locate, locate_whole
from thinkworld_policy.checkpoint.storage import load_manifest, load_model
from thinkworld_policy.inference.actor import Actor
from thinkworld_policy.inference.checks import checked, checked_actions
from thinkworld_policy.inference.episode import Episode
from thinkworld_policy.inference.planning import Plan, plan
from thinkworld_policy.inference.weights import Precision, float_type, for_inference
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.prompt import Prompt

_LARGE_BYTES = 200_000_000
"""A smaller backbone gains nothing from BF16, nor enough from compiling to make up for the wait."""
_PREFETCH_WIDTH = 512
"""A narrower decoder spends its time dispatching, so a second pass for the history would cost what it saves."""


class Policy:
    """Acts for one embodiment. `infer` writes no CoD, imagines nothing and computes no logits.

    Args:
        model: A model on its device. `from_pretrained` loads one and prepares it for speed.
        embodiment: The robot's name, needed if the model acts for several and has no default.
        seed: Of the flow noise, which restarts with each episode.
        graphs: On a GPU, replay calls as CUDA graphs.
        compiled: With graphs, also compile the layers.
        prefetch: After each call, prefill the next call's history in the background. By default it is on unless
            the model is too small to gain. It needs a causal prefix, and is not used for batches.
    """

    def __init__(
        self,
        model: ThinkWorld,
        embodiment: str | None = None,
        *,
        seed: int = 0,
        graphs: bool = True,
        compiled: bool = False,
        prefetch: bool | None = None,
    ) -> None:
        self.model, self.seed = model, seed
        self.embodiment = model.manifest.robot(embodiment)
        if prefetch is None:
            prefetch = model.backbone.width >= _PREFETCH_WIDTH
        self._actor = Actor(model, graphs=graphs, compiled=compiled, prefetch=prefetch)
        self._episodes: list[Episode] = []
        self._keeps_history = True
        self._source: str | Path | None = None
        """Where the future head can be loaded from."""

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        embodiment: str | None = None,
        *,
        device: str | None = None,
        precision: Precision = "auto",
        seed: int = 0,
        eager: bool = False,
        backbone: type[Backbone] | str | None = None,
    ) -> "Policy":
        """Loads a policy.

        Args:
            source: A checkpoint folder, a run folder or a hub id.
            embodiment: The robot's name, needed if the checkpoint acts for several and has no default.
            device: By default `cuda` if there is a GPU, and otherwise `cpu`.
            precision: `auto` is BF16 for a large model on hardware that has it, and otherwise FP32. `int8` and
                `fp8` hold the decoder's matrices in 8 bits, and need the `8bit` extra.
            seed: Of the flow noise, which restarts with each episode.
            eager: On a GPU, do not compile the call or replay it as CUDA graphs.
            backbone: The class, or its `module:Name`, for a checkpoint with a backbone from outside ThinkWorld.
        """
        where = _device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        folder = locate(source, future_head=False)
        load_manifest(folder).robot(embodiment)  # A wrong name is refused before the weights are read.
        large = sum(path.stat().st_size for path in folder.glob("backbone/*.safetensors")) > _LARGE_BYTES
        dtype = float_type(precision, where, large=large)
        model = load_model(folder, backbone=backbone, future_head=False, dtype=dtype)
        model = for_inference(model, where, dtype, precision)
        policy = cls(model, embodiment, seed=seed, graphs=not eager, compiled=large)
        policy._source = (
            Path(source).expanduser().absolute() if Path(source).expanduser().exists() else source
        )
        return policy

    @property
    def path(self) -> str:
        """How calls are executed, such as `cuda:0, bfloat16, compiled, CUDA graphs`."""
        return self._actor.path

    @property
    def action_channels(self) -> tuple[ActionChannel, ...]:
        """Whether each action channel is a position, a delta or neither. Empty for a version 1 checkpoint."""
        return self.model.manifest.statistics[self.embodiment.name].channels

    def fork(self, *, history: bool = True) -> "Policy":
        """Makes a policy with the same weights and its own episode. Forks may be called from different threads.

        Args:
            history: False makes one that remembers no frames, for callers that do not mark their episodes. It
                acts on the current views, and on any history that an observation brings.
        """
        other = copy.copy(self)
        other._keeps_history, other._episodes = history, []
        return other

    def reset(self, index: int | None = None) -> None:
        """Begins a new episode, or only the `index`-th of a batch: forgets its history and restarts its noise."""
        if index is None:
            for episode in self._episodes:
                episode.cancel_prefetch()
            self._episodes = []
        elif self._episodes:
            self._episodes[index] = self._new_episode()

    def warm_up(self, observation: Observation) -> None:
        """Compiles and captures what calls with images of this size need. Otherwise the first call does."""
        observation, actor = self._checked(observation), self._actor
        sizes = frozenset((name, image.shape) for name, image in observation.images.items())
        if not actor.graphs or sizes in actor.warm:
            return
        main = observation.images[self.embodiment.cameras[0]]
        full = replace(observation, history=(main,) * self.model.manifest.prompt.history_frames)
        prompt = self.model.processor.prompt(full, self.embodiment)
        with actor.working():
            actor.capture(prompt, len(full.images), self._sampler_inputs([self._new_episode()], None, 0))
            actor.warm.add(sizes)

    def infer(
        self, observation: Observation, *, remaining: ArrayLike | None = None, committed: int = 0
    ) -> NDArray[np.float32]:
        """Predicts the next chunk of actions, and adds the observation to the episode's history.

        Args:
            observation: The current images, instruction and state, in the training data's units.
            remaining: For real-time chunking, the `[steps left, channels]` of the last chunk that had not been
                executed when the observation was taken.
            committed: How many steps of `remaining` will be executed before the reply. The new chunk keeps them.

        Returns:
            `[steps, channels]` in native units, in the order of `embodiment.action_names`.

        Raises:
            InputError: If the observation could be misread. The episode is then as it was before the call.
        """
        earlier = None if remaining is None else checked_actions(remaining, self.embodiment)
        if not isinstance(committed, int | np.integer) or committed < 0:
            raise InputError(f"committed is {committed!r}: give a number of steps, 0 or more.")
        return self._infer([observation], earlier, committed)[0]

    def infer_batch(self, observations: Sequence[Observation]) -> NDArray[np.float32]:
        """Predicts `[n, steps, channels]`. The `i`-th observation of each call belongs to the `i`-th episode."""
        return self._infer(observations, None, 0)

    def imagine(self, observation: Observation, *, seed: int | None = None) -> Plan:
        """Writes a CoD for a live observation, and imagines the future that it leads to.

        It sees the episode's history (the first episode's, in a batch) but does not add to it, so the actions are
        the same with and without this call. The first call loads the future head.

        Args:
            observation: As for `infer`.
            seed: Of the CoD's sampling. By default the policy's.

        Raises:
            InputError: If the model was never taught to write CoDs.
        """
        model = self.model
        if not model.manifest.thinks:
            raise InputError("This model writes no CoD: use one whose VLM SFT had wrist poses.")
        observation = self._checked(observation)
        with self._actor.working(), self._actor.uncompiled():
            if self._episodes:
                observation = self._episodes[0].history.recall_again(observation)
            prompt = model.processor.prompt(observation, self.embodiment)
            self._load_future_head()
            return plan(model, prompt, self.embodiment, self.seed if seed is None else seed)

    def _checked(self, observation: Observation) -> Observation:
        manifest = self.model.manifest
        statistics = manifest.statistics.get(self.embodiment.name)
        return checked(observation, self.embodiment, manifest.max_side, statistics)

    def _load_future_head(self) -> None:
        if self._source is None or self.model.has_future_head:
            return
        folder = locate_whole(self._source)
        if load_manifest(folder) != self.model.manifest:
            raise InputError(f"{self._source} has changed since this policy was loaded: load it again.")
        with torch.inference_mode(False):  # The weights outlive this call.
            head = FutureHead.from_pretrained(folder / "future_head").requires_grad_(False).eval()
            self.model.attach_future_head(head.to(self.model.device, self.model.backbone.vlm.dtype))

    def _infer(
        self, observations: Sequence[Observation], remaining: NDArray[np.float32] | None, committed: int
    ) -> NDArray[np.float32]:
        model, embodiment, count = self.model, self.embodiment, len(observations)
        began = time.monotonic()
        episodes = self._episodes or [self._new_episode() for _ in observations]
        if not 0 < count == len(episodes):
            raise InputError(
                f"Got {count} observations for {len(episodes)} episodes: reset() to change their number."
            )
        given = [self._checked(observation) for observation in observations]
        recalled = [episode.history.recall(o) for episode, o in zip(episodes, given, strict=True)]
        prompts = [model.processor.prompt(observation, embodiment) for observation in recalled]
        if not self._episodes:
            self.warm_up(given[0])

        space = model.processor.action_space(embodiment)
        earlier = None if remaining is None else space.encode(remaining, given[0].state)
        episodes[0].cancel_prefetch()
        with self._actor.working():
            chunks = self._sample(episodes, prompts, given, recalled, earlier, committed)
            if self._keeps_history:
                for episode, observation in zip(episodes, recalled, strict=True):
                    episode.history.remember(observation)  # While a GPU is still at work.
            self._episodes = episodes
            normal = chunks[..., : len(embodiment.action_names)].cpu().numpy()
        if not np.isfinite(normal).all():
            raise InputError(
                "The model gave an action that is not finite: its checkpoint is damaged or diverged."
            )
        actions = np.stack([space.decode(chunk, o.state) for chunk, o in zip(normal, given, strict=True)])
        if remaining is not None:
            # Seen from the new state, a committed step may be a larger offset than the expert can express.
            kept = remaining[: min(committed, embodiment.steps)]
            actions[0, : len(kept)] = space.bounded(kept, given[0].state)
        if self._actor.prefetches and self._keeps_history and count == 1 and not given[0].history:
            episodes[0].prefetch(recalled[0], began)
        return actions

    def _sample(
        self,
        episodes: Sequence[Episode],
        prompts: Sequence[Prompt],
        given: Sequence[Observation],
        recalled: Sequence[Observation],
        remaining: NDArray[np.float32] | None,
        committed: int,
    ) -> Tensor:
        """Gives normalised chunks, on the device. `recalled` is `given` with each episode's history added."""
        actor, features = self._actor, []
        for episode, prompt, own, full in zip(episodes, prompts, given, recalled, strict=True):
            views, remembered = len(own.images), () if own.history else full.history
            # The current views go first, to keep a GPU busy while the host does the rest.
            current = actor.encode_images(prompt.images[-views:])
            # A lone prompt takes two passes whether or not the first was prefetched. One pass would round
            # differently, and the actions would depend on the caller's timing.
            if len(episodes) == 1 and (past := episode.past(prompt, views, remembered)) is not None:
                sampling = self._sampler_inputs(episodes, remaining, committed)
                return actor.sample_after(past, prompt, current, sampling)
            features += [*episode.features(prompt.images[:-views], remembered), *current]
        return actor.sample(prompts, features, self._sampler_inputs(episodes, remaining, committed))

    def _sampler_inputs(
        self, episodes: Sequence[Episode], remaining: NDArray[np.float32] | None, committed: int
    ) -> tuple[Tensor, ...]:
        """The noise, the mask and the continuation. `remaining` is normalised."""
        steps, count, channels = self.embodiment.steps, len(episodes), len(self.embodiment.action_names)
        shape = (steps, self.model.expert.config.action_width)
        earlier = torch.zeros(count, 0 if remaining is None else len(remaining), shape[1])
        if remaining is not None:
            earlier[..., :channels] = torch.from_numpy(remaining)
        previous = continuation(earlier, committed, steps)
        noise = np.stack([episode.rng.standard_normal(shape, dtype=np.float32) for episode in episodes])
        mask = (torch.arange(shape[1]) < channels).expand(count, *shape)
        return torch.from_numpy(noise), mask, *previous

    def _new_episode(self) -> Episode:
        return Episode(self._actor, self.embodiment, self.seed)


def _device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # Each kind of device has its own way of being absent.
        raise InputError(
            f"torch cannot use the device {name} ({first_line(error):.100}):"
            " use cpu, or cuda with a working driver."
        ) from error
    return torch.device(name)
