"""One episode of a deployed policy: its history, its noise, and the work on its history that can be done ahead."""

import operator
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from thinkworld_episodes import Embodiment, Image, Observation
from thinkworld_policy.inference.actor import Actor
from thinkworld_policy.inference.history import History
from thinkworld_policy.processing.prompt import Prompt, VisionInput


class _Prefilled(NamedTuple):
    """The keys and values of a history, and the frames and tokens that they were made from."""

    frames: Sequence[Image]
    ids: NDArray[np.int64]
    past: Tensor


class _Forecast(NamedTuple):
    """The history that the next call is expected to have."""

    frames: Sequence[Image]
    harmless_after: float
    """When a prefetch of it is surely over, by `time.monotonic`."""


class Episode:
    """Caches what a history's frames give. A cached result is the one that computing it again would give.

    Frames are known by their identity, so only the history's own copies are cached: a caller's frames may be
    overwritten in place. The caches are used inside `actor.working()`.
    """

    def __init__(self, actor: Actor, embodiment: Embodiment, seed: int) -> None:
        self._actor, self._embodiment = actor, embodiment
        self.history = History(embodiment, actor.model.manifest.prompt.history_frames)
        self.rng = np.random.default_rng(seed)
        self.pending: Future[None] | None = None
        """The last prefetch. If it fails, the next call does the same work and meets the error itself."""
        self._features: dict[tuple[int, ...], tuple[VisionInput, Tensor]] = {}
        """By the identity of each image's frames, which the entry keeps alive."""
        self._prefilled: _Prefilled | None = None
        self._forecast: _Forecast | None = None

    def features(self, images: Sequence[VisionInput], remembered: Sequence[Image]) -> list[Tensor]:
        """Gives the features of history images, and keeps those that are made of `remembered` frames."""
        # A window that slides by one frame pairs its frames the other way round. Both pairings stay cached
        # while their frames are in the history, so each slide costs one new pair.
        cached, features = dict(self._features), []
        for image in images:
            key = tuple(map(id, image.frames))
            if key not in cached:
                cached[key] = image, self._actor.encode_images([image])[0]
            features.append(cached[key][1])
        alive = set(map(id, remembered))
        self._features = {key: entry for key, entry in cached.items() if alive.issuperset(key)}
        return features

    def past(self, prompt: Prompt, views: int, remembered: Sequence[Image]) -> Tensor | None:
        """Gives the keys and values of a prompt's history, or None if the prompt is run in one pass.

        Args:
            prompt: The whole prompt.
            views: How many of its images are current.
            remembered: Its history's frames if they are this episode's own, and otherwise nothing.
        """
        ids, kept = prompt.ids[: self._actor.split(prompt, views)], self._prefilled
        if len(ids) == 0:
            return None
        if kept and _same(kept.frames, remembered) and np.array_equal(kept.ids, ids):
            return kept.past
        past = self._actor.prefill_history(prompt, self.features(prompt.images[:-views], remembered))
        self._prefilled = _Prefilled(remembered, ids, past) if remembered else None
        return past

    def prefetch(self, observation: Observation, began: float) -> None:
        """Starts on the next call's history in the background, unless that is likely to hold the call up.

        Args:
            observation: Of the call that is ending, with its history. It has been remembered.
            began: When that call began, by `time.monotonic`.
        """
        last, frames, now = self._forecast, self.history.upcoming(), time.monotonic()
        self._forecast = _Forecast(frames, harmless_after=now + (now - began))
        # A wrong forecast costs time only if the call arrives during the prefetch. So a caller that is both
        # irregular and never idle gets none until a forecast has come true again.
        if frames and (
            last is None or _same(last.frames, observation.history) or began > last.harmless_after
        ):
            self.pending = self._actor.background.submit(self._prefill, replace(observation, history=frames))

    def cancel_prefetch(self) -> None:
        """Drops a prefetch that has not begun."""
        if self.pending is not None:
            self.pending.cancel()

    def _prefill(self, expected: Observation) -> None:
        # The views and the text are the last call's. They follow the history, so they cannot change it.
        prompt = self._actor.model.processor.prompt(expected, self._embodiment)
        with self._actor.working():
            if (
                self._forecast and self._forecast.frames is expected.history
            ):  # No later call has overtaken it.
                self.past(prompt, len(expected.images), expected.history)


def _same(these: Sequence[Image], those: Sequence[Image]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
