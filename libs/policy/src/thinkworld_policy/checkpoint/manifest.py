"""`thinkworld.json`: what a checkpoint says about its model."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, field_validator

from future_imagination import TargetConfig
from thinkworld_episodes import Embodiment, InputError, MixtureConfig, Source, Statistics
from thinkworld_policy.checkpoint.records import (
    ReadingRecord,
    SplitRecord,
    record_split,
    unseen_episodes,
)
from thinkworld_policy.checkpoint.records import StageRecord as StageRecord
from thinkworld_policy.processing.processor import PromptConfig


class Manifest(BaseModel):
    """All that a model knows beside its weights and tokenizers."""

    model_config = ConfigDict(frozen=True, extra="forbid")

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
    readings: dict[str, ReadingRecord] = {}
    """How each embodiment's datasets were read. Version 1 did not record it."""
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
        """Returns a copy that records that `sources` are trained on, except for their validation split.

        An episode that an earlier run of this checkpoint's lineage trained on does not become held out.
        """
        splits, readings = self.held_out, dict(self.readings)
        for source in sources:
            if "answer" not in source.targets:
                name = source.embodiment.name
                splits = record_split(splits, source, config.validation_fraction)
                readings[name] = readings.get(name, ReadingRecord()).with_source(source)
        return self.model_copy(update={"held_out": splits, "readings": readings})

    def held_out_episodes(self, source: Source) -> list[int] | None:
        """Finds the episodes of a source that these weights have not been trained on.

        Episodes are known by their content, so the dataset may since have been moved, extended or merged.

        Returns:
            Their numbers among the source's usable episodes, as `Source.sample` takes them. None if no recorded
            run had any episode of this source.
        """
        return unseen_episodes(self.held_out, source)
