"""`thinkworld.json`: what a checkpoint says about its model."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from future_imagination import TargetConfig
from thinkworld_episodes import Embodiment, Statistics
from thinkworld_policy.processing.processor import PromptConfig


class Manifest(BaseModel):
    """All that a model knows beside its weights and tokenizers."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    prompt: PromptConfig
    target: TargetConfig
    future_queries: int
    embodiments: dict[str, Embodiment]
    statistics: dict[str, Statistics]
    pretrained: bool
    """Whether the backbone began with pretrained weights."""
    max_side: int | None = None
    """What the readers shrank larger pictures to. A policy does the same, or it would see more than it learnt to."""
    thinks: bool = False
    """Whether the backbone has been taught to write CoDs."""
    acts_for: tuple[str, ...] = ()
    """The embodiments on whose actions the expert has been trained."""
    environments: dict[str, dict[str, Any]] = {}
    """How each simulator rendered the demonstrations, so that evaluation can do the same."""
