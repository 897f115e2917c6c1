"""One connection's episodes."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from thinkworld_episodes import InputError, Observation
from thinkworld_policy.serving.config import ServerConfig
from thinkworld_policy.serving.layout import Layout

if TYPE_CHECKING:
    from thinkworld_policy.inference.runtime import Policy

_HOME = 0.2
"""A robot that one call brings this much closer to its first state is taken to have been reset."""
_log = logging.getLogger(__name__)


class Session:
    """openpi's protocol has no reset, so until a client sends one, any sign of a new episode forgets the old."""

    def __init__(self, policy: "Policy", layout: Layout, config: ServerConfig, name: str) -> None:
        self._policy, self._layout, self._config, self._name = policy.fork(), layout, config, name
        self._sends_resets = self._introduced = False
        self._reset()

    def _reset(self) -> None:
        self._policy.reset()
        self._first: Observation | None = None
        self._last: Observation | None = None
        self._calls = 0

    def answer(self, request: Mapping[Any, Any], idle: float) -> dict[str, Any]:
        """`idle` is the seconds between our last reply and this request."""
        if "reset" in request:
            if not isinstance(request["reset"], int) or request["reset"] not in (0, 1):
                raise InputError("`reset` must be true or false.")
            self._sends_resets = True
            if request["reset"]:
                self._reset()
            if len(request) == 1:
                return {"reset": bool(request["reset"])}
        # A refused request must not hide the pause before it.
        elif not self._sends_resets and idle >= self._config.idle_reset:
            self._forget("the client paused")

        observation = self._layout.observation(request)
        remaining, committed = request.get("remaining"), request.get("committed", 0)
        if remaining is not None:
            remaining = self._layout.actions_in(remaining)
        if not isinstance(committed, int) or not 0 <= committed < 2**31:
            raise InputError("`committed` must be a whole number of steps, 0 or more.")
        self._introduce(request)
        if not self._sends_resets and (sign := self._sign_of_new_episode(observation)):
            self._forget(sign)
        if observation.time is None and self._config.steps_per_call:
            steps = self._calls * self._config.steps_per_call
            timed = replace(observation, time=steps / self._policy.embodiment.fps)
        else:
            timed = observation

        actions = self._policy.infer(timed, remaining=remaining, committed=committed)
        self._last = replace(observation, images={}, history=())
        self._first = self._first or self._last
        self._calls += 1
        return {"actions": self._layout.actions_out(actions)}

    def _forget(self, reason: str) -> None:
        if self._calls and self._config.idle_reset:
            _log.info("%s: new episode after %d calls, because %s.", self._name, self._calls, reason)
        self._reset()

    def _sign_of_new_episode(self, now: Observation) -> str | None:
        first, last = self._first, self._last
        if first is None or last is None:
            return None
        if now.instruction != last.instruction:
            return "the instruction changed"
        if now.time is not None and last.time is not None and now.time < last.time:
            return "the time went back"
        if now.state is not None:
            scale = self._policy.model.processor.scale(self._policy.embodiment, "state")
            start, before, here = scale.normalize(np.array([first.state, last.state, now.state]))
            if np.linalg.norm(here - start) < _HOME * np.linalg.norm(before - start):
                return "the robot jumped back to its start"
        return None

    def _introduce(self, request: Mapping[Any, Any]) -> None:
        if self._introduced:
            return
        self._introduced = True
        if unread := self._layout.unread(request):
            _log.warning("%s: the keys %.300r are not used.", self._name, unread)
        if not self._sends_resets:
            _log.warning('%s sends no reset: add "reset": True to the first call of an episode.', self._name)
