"""`thinkworld.json`: what a checkpoint says about its model."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, field_validator

from future_imagination import TargetConfig
from thinkworld_episodes import Embodiment, InputError, MixtureConfig, Source, Statistics
from thinkworld_episodes.sampling.windows import in_split
from thinkworld_policy.processing.processor import PromptConfig

Part = Literal["vlm", "future_head", "expert"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class StageRecord(_Record):
    """One finished training stage."""

    stage: str
    steps: NonNegativeInt
    losses: tuple[str, ...]
    """Such as "token", "future", "flow" and "grpo"."""
    trained: tuple[Part, ...]
    """The parts whose weights the stage changed."""


class SplitRecord(_Record):
    """How training split one source."""

    source: str
    """The source's name when it was last trained on."""
    held_out: tuple[str, ...]
    """The names of the episodes that no run has trained on."""


class Manifest(_Record):
    """All that a model knows beside its weights and tokenizers."""

    version: Literal[2] = 2
    prompt: PromptConfig
    target: TargetConfig
    future_queries: int
    embodiments: dict[str, Embodiment]
    statistics: dict[str, Statistics]
    pretrained: bool
    """Whether the backbone began with pretrained weights."""
    max_side: int | None = None
    """The size that the readers shrank larger images to. A policy shrinks them in the same way."""
    thinks: bool = False
    """Whether the backbone has been taught to write CoDs."""
    acts_for: tuple[str, ...] = ()
    """The embodiments on whose actions the expert has been trained."""
    default_embodiment: str | None = None
    """The one of `acts_for` that a policy acts for when none is named: the robot of the last fine-tuning."""
    relative_actions: bool = False
    """Whether the expert predicts position targets as offsets from the current state."""
    robot_types: dict[str, tuple[str, ...]] = {}
    """The robot types that each embodiment's datasets declared, by which fine-tuning recognises the robot."""
    environments: dict[str, dict[str, Any]] = {}
    """How each simulator rendered the demonstrations, so that evaluation can do the same."""
    history: tuple[StageRecord, ...] = ()
    """The stages that made these weights, oldest first, including those of `init`. Version 1 recorded none."""
    held_out: dict[str, SplitRecord] = {}
    """Each source that was trained on, by a digest of its content. Version 1 recorded none."""

    @field_validator("version", mode="before")
    @classmethod
    def _migrate(cls, version: Any) -> Any:
        # Version 2 only adds keys, and each one's default is what version 1 did.
        return 2 if version == 1 else version

    @property
    def expert_is_stale(self) -> bool:
        """Whether the VLM has changed since the expert was last trained on its keys and values."""
        vlm_changed = False
        for record in reversed(self.history):
            if "expert" in record.trained:
                return vlm_changed
            vlm_changed |= "vlm" in record.trained
        # The expert may have been trained by a version 1 run, which left no record.
        return vlm_changed and bool(self.acts_for)

    def robot(self, name: str | None = None) -> Embodiment:
        """Gives the embodiment that a policy acts for: the one named, else the default, else the only one."""
        if not self.acts_for:
            raise InputError(
                "This checkpoint's expert is untrained: run action_sft or post_train on robot data first."
            )
        if name is None:
            name = self.acts_for[0] if len(self.acts_for) == 1 else self.default_embodiment
        if name is None or name not in self.acts_for:
            robots = ", ".join(self.acts_for)
            raise InputError(f"This checkpoint acts for {robots}: name one of them as the embodiment.")
        return self.embodiments[name]

    def with_stage(self, record: StageRecord) -> Self:
        """Returns a copy whose history ends with `record`."""
        return self.model_copy(update={"history": (*self.history, record)})

    def with_split(self, sources: Sequence[Source], config: MixtureConfig) -> Self:
        """Returns a copy which records that `sources` are trained on, except for their validation split.

        An episode that an earlier run of this checkpoint's lineage trained on does not become held out.
        """
        records, robot_types = dict(self.held_out), dict(self.robot_types)
        for source in sources:
            robot = source.embodiment.name
            robot_types[robot] = tuple(sorted({*robot_types.get(robot, ()), source.robot_type}))
            key = _content_key(source)
            episodes = np.flatnonzero(in_split(source, config.validation_fraction, "validation"))
            names = {source.episode_names[episode] for episode in episodes}
            if key in records:
                names &= set(records[key].held_out)
            records[key] = SplitRecord(source=source.name, held_out=tuple(sorted(names)))
        return self.model_copy(update={"held_out": records, "robot_types": robot_types})

    def held_out_episodes(self, source: Source) -> list[int] | None:
        """Finds the episodes of a source that these weights have not been trained on.

        Returns:
            Their numbers among the source's usable episodes, as `Source.sample` takes them. None if no recorded
            run trained on this source.
        """
        record = self.held_out.get(_content_key(source))
        if record is None:
            return None
        names = set(record.held_out)
        return [episode for episode, name in enumerate(source.episode_names) if name in names]


def _content_key(source: Source) -> str:
    identity = source.identity()
    content = [identity[key] for key in ("episodes", "frames", "state and actions", "instructions")]
    return hashlib.blake2b(json.dumps(content).encode(), digest_size=8).hexdigest()
