"""The paper's Figure 14: what a model imagines along a closed-loop rollout, and what then happened."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from future_imagination import pca_colors
from thinkworld_episodes import Image, InputError, Observation, Sample
from thinkworld_policy.inference.checks import checked
from thinkworld_policy.inference.history import History
from thinkworld_policy.inference.runtime import Policy
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.probes.cods import write_cods
from thinkworld_policy.probes.imagining import Target, imagine
from thinkworld_policy.probes.prefilling import BATCH

_MOMENTS = 8
_LATE_SECONDS = 0.05


class RolloutImagination(NamedTuple):
    """One entry for each moment. All the feature maps share one PCA projection."""

    instruction: str
    times: NDArray[np.float64]
    current: Sequence[Image]
    reached: Sequence[Image]
    """The main view one horizon later."""
    observed: NDArray[np.uint8]
    """`[moments, side, side, 3]`: the features of `reached`."""
    imagined: NDArray[np.uint8]
    """After the generated CoD, or after the empty one for a model that writes none."""
    cosines: NDArray[np.float64]
    """`[moments, 2]`: on all patches and on the moving quarter."""
    copy_cosines: NDArray[np.float64]
    """The same for copying the current frame."""


class ImaginingPolicy:
    """Acts exactly as `policy` does, and keeps what it saw in its last `keep` episodes.

    `model` imagines afterwards from the same observations, so the control loop never waits for it. It may be an
    earlier stage's checkpoint than the policy's, and it needs its future head.
    """

    def __init__(self, policy: Policy, model: ThinkWorld, *, keep: int = 8) -> None:
        _ = model.future_head
        if keep < 1:
            raise InputError(f"keep is {keep}: give 1 or more.")
        self.policy, self.model, self.embodiment = policy, model, policy.embodiment
        self.episodes: deque[list[Observation]] = deque(maxlen=keep)
        self._history: History | None = None

    def reset(self) -> None:
        self.policy.reset()
        self._history = None

    def infer(self, observation: Observation, **options: Any) -> NDArray[np.float32]:
        actions = self.policy.infer(observation, **options)
        if self._history is None:
            self._history = History(self.embodiment, self.model.manifest.prompt.history_frames)
            self.episodes.append([])
        manifest = self.model.manifest
        seen = checked(
            observation, self.embodiment, manifest.max_side, manifest.statistics.get(self.embodiment.name)
        )
        # Camera drivers reuse their buffers.
        images = {name: image.copy() for name, image in seen.images.items()}
        seen = self._history.recall(replace(seen, images=images, history=tuple(map(np.copy, seen.history))))
        self._history.remember(seen)
        self.episodes[-1].append(seen)
        return actions

    def samples(self, episode: int = -1) -> list[Sample]:
        """Makes a sample of each call that another followed one horizon later, to within a frame or 50 ms."""
        if not -len(self.episodes) <= episode < len(self.episodes):
            raise InputError(
                f"{len(self.episodes)} episodes are kept, so no episode {episode}: run one first."
            )
        embodiment, calls, samples = self.embodiment, self.episodes[episode], []
        times = np.array([call.time for call in calls], dtype=np.float64)
        for index, call in enumerate(calls[:-1]):
            off = np.abs(times[index + 1 :] - times[index] - embodiment.horizon)
            if off.min() <= max(_LATE_SECONDS, 1 / embodiment.fps) + 1e-6:
                samples.append(
                    Sample(
                        call, embodiment, calls[index + 1 + int(off.argmin())].images[embodiment.cameras[0]]
                    )
                )
        return samples

    def imagination(
        self,
        episode: int = -1,
        *,
        moments: int = _MOMENTS,
        target: Target = None,
        seed: int = 0,
        batch: int = BATCH,
    ) -> RolloutImagination:
        """Imagines the future at some moments of a kept episode, and compares it with what happened.

        Args:
            episode: Its index among those kept.
            moments: The most of its `samples` to use, evenly spread.
            target: The model's `DinoTarget`, or a `CachedTarget`. By default it is loaded anew.
            seed: For sampling the CoDs.
            batch: How many samples run at once.
        """
        if moments < 1:
            raise InputError(f"moments is {moments}: give 1 or more.")
        if not (samples := self.samples(episode)):
            raise InputError(
                "No observation of the episode came one horizon after another: run a longer one."
            )
        samples = [samples[round(i)] for i in np.linspace(0, len(samples) - 1, min(moments, len(samples)))]
        cods = write_cods(self.model, samples, seed=seed, batch=batch)
        cods = [replace(own, shuffled=None, donor=None) for own in cods]
        seen = list(imagine(self.model, samples, cods, target, batch))
        own = "generated" if self.model.manifest.thinks else "empty"
        observed, imagined = pca_colors(
            torch.stack([each.observed for each in seen]), torch.stack([each.maps[own] for each in seen])
        )
        return RolloutImagination(
            instruction=samples[0].observation.instruction,
            times=np.array([sample.observation.time for sample in samples]),
            current=[sample.observation.images[self.embodiment.cameras[0]] for sample in samples],
            reached=[sample.future for sample in samples if sample.future is not None],
            observed=observed.numpy(),
            imagined=imagined.numpy(),
            cosines=np.array([each.cosines(own) for each in seen]),
            copy_cosines=np.array([each.cosines("copy") for each in seen]),
        )
