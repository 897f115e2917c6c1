"""The deployed policy: an observation in, a chunk of actions in the robot's own units out."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from action_expert import continuation
from action_expert.packing import pack_linears
from thinkworld_episodes import Embodiment, Image, InputError, Observation
from thinkworld_policy.checkpoint.folders import first_line, locate
from thinkworld_policy.checkpoint.manifest import Manifest
from thinkworld_policy.checkpoint.storage import load_manifest, load_model
from thinkworld_policy.inference.actor import Actor
from thinkworld_policy.inference.checks import checked, checked_actions
from thinkworld_policy.inference.history import History
from thinkworld_policy.model.vla import ThinkWorld, has_bf16
from thinkworld_policy.processing.prompt import Picture, Prompt

_LARGE_BYTES = 200_000_000
"""A smaller backbone gains nothing from BF16, nor enough from compiling to make up for the wait."""


@dataclass
class _Episode:
    history: History
    rng: np.random.Generator
    seen: dict[tuple[int, ...], tuple[Picture, Tensor]] = field(default_factory=dict)
    """Features of history pictures, by the identity of their frames, which the entry keeps alive."""


class Policy:
    """Acts for one embodiment. It writes no CoD, imagines nothing and computes no logits."""

    def __init__(
        self,
        model: ThinkWorld,
        embodiment: str | None = None,
        *,
        seed: int = 0,
        graphs: bool = True,
        compiled: bool = False,
    ) -> None:
        self.model, self.seed = model, seed
        self.embodiment = _choose(model.manifest, embodiment)
        self._actor = Actor(model, graphs=graphs, compiled=compiled)
        self._episodes: list[_Episode] = []

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        embodiment: str | None = None,
        *,
        device: str | None = None,
        precision: Literal["auto", "bf16", "fp32"] = "auto",
        seed: int = 0,
        eager: bool = False,
    ) -> "Policy":
        """From a checkpoint folder or hub id. Name the embodiment if it was trained on several robots.

        On a GPU the call is compiled and replayed as CUDA graphs, unless `eager`.
        """
        if precision not in ("auto", "bf16", "fp32"):
            raise InputError(f"The precision is {precision!r}: use auto, bf16 or fp32.")
        where = _device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        folder = locate(source, future_head=False)
        _choose(load_manifest(folder), embodiment)
        large = sum(path.stat().st_size for path in folder.glob("backbone/*.safetensors")) > _LARGE_BYTES
        bf16 = large and has_bf16(where) if precision == "auto" else precision == "bf16"
        dtype = torch.bfloat16 if bf16 else torch.float32
        model = for_inference(load_model(folder, future_head=False, dtype=dtype), where, dtype)
        return cls(model, embodiment, seed=seed, graphs=not eager, compiled=large)

    @property
    def path(self) -> str:
        """How calls are executed, such as `cuda:0, bfloat16, compiled, CUDA graphs`."""
        return self._actor.path

    def fork(self) -> "Policy":
        """A policy with the same weights and its own history. Forks may be called from different threads."""
        other = copy.copy(self)
        other.reset()
        return other

    def reset(self, index: int | None = None) -> None:
        """Begins a new episode, or only the `index`-th of a batch: forgets its history and restarts its noise."""
        if index is None:
            self._episodes = []
        elif self._episodes:
            self._episodes[index] = self._new_episode()

    def warm_up(self, observation: Observation) -> None:
        """Compiles and captures what calls with pictures of this size need. Otherwise the first call does."""
        observation = checked(observation, self.embodiment, self.model.manifest.max_side)
        sizes = frozenset((name, image.shape) for name, image in observation.images.items())
        with self._actor.lock:
            if self._actor.graphs and sizes not in self._actor.warm:
                self._actor.warm.add(sizes)
                main = observation.images[self.embodiment.cameras[0]]
                history = (main,) * self.model.manifest.prompt.history_frames
                self.fork().infer(replace(observation, history=history))

    def infer(
        self, observation: Observation, *, remaining: ArrayLike | None = None, committed: int = 0
    ) -> NDArray[np.float32]:
        """`[steps, channels]` in native units, in the order of `embodiment.action_names`.

        For real-time chunking, `remaining` is the part of the last chunk that had not been executed when the
        observation was taken, and `committed` is how many of its steps will be executed before the reply.
        """
        earlier = None if remaining is None else checked_actions(remaining, self.embodiment)[None]
        return self._infer([observation], earlier, committed)[0]

    def infer_batch(self, observations: Sequence[Observation]) -> NDArray[np.float32]:
        """`[n, steps, channels]`. The `i`-th observation of each call belongs to the `i`-th episode."""
        return self._infer(observations, None, 0)

    def _infer(
        self, observations: Sequence[Observation], remaining: NDArray[np.float32] | None, committed: int
    ) -> NDArray[np.float32]:
        model, body, count = self.model, self.embodiment, len(observations)
        episodes = self._episodes or [self._new_episode() for _ in observations]
        if not 0 < count == len(episodes):
            raise InputError(
                f"Got {count} observations for {len(episodes)} episodes: reset() to change their number."
            )
        given = [checked(observation, body, model.manifest.max_side) for observation in observations]
        recalled = [episode.history.recall(o) for episode, o in zip(episodes, given, strict=True)]
        prompts = [model.processor.prompt(observation, body) for observation in recalled]
        if not self._episodes:
            self.warm_up(given[0])

        # A small model on a CPU spends its time dispatching, and inference mode has less of that to do.
        no_grad = torch.inference_mode if model.device.type == "cpu" else torch.no_grad
        with self._actor.lock, self._actor.on_device(), no_grad():
            features = []
            for episode, prompt, own, full in zip(episodes, prompts, given, recalled, strict=True):
                # The caller's own history frames may be overwritten in place, so only our copies are cached.
                features += self._features(
                    episode, prompt, len(own.images), () if own.history else full.history
                )
            chunk = self._actor(prompts, features, *self._sampler_inputs(episodes, remaining, committed))
            for episode, observation in zip(episodes, recalled, strict=True):
                episode.history.remember(observation)  # While a GPU is still at work.
            self._episodes = episodes
            actions = chunk[..., : len(body.action_names)].cpu().numpy()
        if not np.isfinite(actions).all():
            raise InputError(
                "The model gave an action that is not finite: its checkpoint is damaged or diverged."
            )
        return model.processor.scale(body, "actions").denormalize(actions.clip(-1, 1))

    def _sampler_inputs(
        self, episodes: Sequence[_Episode], remaining: NDArray[np.float32] | None, committed: int
    ) -> tuple[Tensor, ...]:
        body, count, channels = self.embodiment, len(episodes), len(self.embodiment.action_names)
        shape = (body.steps, self.model.expert.config.action_width)
        earlier = torch.zeros(count, 0 if remaining is None else remaining.shape[1], shape[1])
        if remaining is not None:
            scale = self.model.processor.scale(body, "actions")
            earlier[..., :channels] = torch.from_numpy(scale.normalize(remaining))
        previous = continuation(earlier, committed, body.steps)
        noise = np.stack([episode.rng.standard_normal(shape, dtype=np.float32) for episode in episodes])
        mask = (torch.arange(shape[1]) < channels).expand(count, *shape)
        return torch.from_numpy(noise), mask, *previous

    def _features(
        self, episode: _Episode, prompt: Prompt, views: int, cacheable: Sequence[Image]
    ) -> list[Tensor]:
        # A window that slides by one frame pairs its frames the other way round. Both pairings stay cached
        # while their frames are in the history, so each slide costs one new pair.
        seen, features = dict(episode.seen), []
        current = self._actor.encode_images(
            prompt.pictures[-views:]
        )  # First, to keep a GPU busy during the rest.
        for picture in prompt.pictures[:-views]:
            key = tuple(map(id, picture.frames))
            if key not in seen:
                seen[key] = picture, self._actor.encode_images([picture])[0]
            features.append(seen[key][1])
        alive = set(map(id, cacheable))
        episode.seen = {key: entry for key, entry in seen.items() if alive.issuperset(key)}
        return features + current

    def _new_episode(self) -> _Episode:
        history = History(self.embodiment, self.model.manifest.prompt.history_frames)
        return _Episode(history, np.random.default_rng(self.seed))


def for_inference(model: ThinkWorld, device: torch.device, dtype: torch.dtype) -> ThinkWorld:
    """Frees what only training needs and lays the rest out for speed, in place."""
    model.expert.for_inference()
    model.requires_grad_(False).to(device, dtype)
    for part in (model.backbone.language, *model.backbone.vision) if device.type == "cpu" else ():
        for module in list(part.modules()):
            pack_linears(module, rows=1024)
    return model


def _device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # Each kind of device has its own way of being absent.
        raise InputError(
            f"torch cannot use the device {name} ({first_line(error):.100}):"
            " use cpu, or cuda with a working driver."
        ) from error
    return torch.device(name)


def _choose(manifest: Manifest, name: str | None) -> Embodiment:
    robots = manifest.acts_for
    if not robots:
        raise InputError(
            "This checkpoint's expert is untrained: run action_sft or post_train on robot data first."
        )
    if name is None and len(robots) == 1:
        name = robots[0]
    if name not in robots:
        raise InputError(f"This checkpoint acts for {', '.join(robots)}: name one of them as the embodiment.")
    return manifest.embodiments[name]
