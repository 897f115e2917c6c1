"""What the loop needs from a stage."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic, Literal, NamedTuple, TypeVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from thinkworld_policy import AugmentationConfig, ThinkWorld
from thinkworld_trainer.data import Data
from thinkworld_trainer.engine import Parts
from thinkworld_trainer.features import Features
from thinkworld_trainer.loading import StepData, Stream
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.settings import Settings

Split = Literal["train", "validation"]


class StageConfig(Settings):
    steps: NonNegativeInt
    batch: PositiveInt = 128
    """Over all ranks."""
    learning_rate: PositiveFloat
    warmup: float = Field(0.05, ge=0, le=1)
    """The share of the steps over which the rate rises."""
    final_rate: float = Field(1.0, ge=0, le=1)
    """The share of the rate that a cosine leaves at the end; 1 is a constant rate."""
    validate_every: PositiveInt = 1000
    """Steps. The last step is always validated."""
    validation_batches: NonNegativeInt = 4
    sources: tuple[str, ...] | None = Field(None, min_length=1)
    """Those that the stage draws from, by the names that a run prints. By default all."""

    def rate(self, step: int) -> float:
        """The factor on the learning rates at a step, counted from 0."""
        warmup = round(self.warmup * self.steps)
        if step < warmup:
            return (step + 1) / warmup
        cosine = (1 + math.cos(math.pi * (step - warmup) / max(1, self.steps - warmup))) / 2
        return self.final_rate + (1 - self.final_rate) * cosine


class Share(NamedTuple):
    """One micro-batch's part of a step. Summed over micro-batches and ranks, the parts give the whole."""

    loss: Tensor
    metrics: dict[str, Tensor]
    """Parts of a sum likewise, except that of a name ending in `_gap` the largest counts."""


Config = TypeVar("Config", bound=StageConfig)


@dataclass
class Stage(ABC, Generic[Config]):
    name: ClassVar[str]

    config: Config
    data: Data
    augmentation: AugmentationConfig
    machine: Machine
    seed: int

    @property
    def own(self) -> Data:
        """The sources that it draws from."""
        return self.data.only(self.config.sources)

    @abstractmethod
    def streams(self, split: Split) -> list[Stream]:
        """The batches of a step. Empty if the data has nothing for this stage."""

    @abstractmethod
    def begin(self, model: ThinkWorld) -> Parts:
        """Prepares the model, and names the parameters to train. All others stay as they are."""

    @abstractmethod
    def shares(self, model: ThinkWorld, features: Features, data: StepData) -> Iterator[Share]:
        """One share for each micro-batch, computed only when asked for, so that one graph is alive at a time.

        Ranks may have different numbers of them, so all that they tell each other comes before the first.
        """

    @property
    def imagines(self) -> bool:
        """Whether it needs the DINO target."""
        streams = [stream for stream in self.streams("train") if "future" in stream.targets]
        return any("future" in source.targets for stream in streams for source in stream.mixture.sources)

    def check(self, model: ThinkWorld) -> None:
        """Refuses, before any stage has run, what this one could not train."""

    def end(self, model: ThinkWorld) -> None:
        """Leaves the model ready to be saved."""

    def total(self, *counts: int) -> list[int]:
        """Each count summed over all ranks, and at least 1."""
        return [max(1, sum(column)) for column in zip(*self.machine.gather(counts), strict=True)]


def language_parameters(model: ThinkWorld) -> list[nn.Parameter]:
    """The backbone without its vision tower."""
    vision = {parameter for module in model.backbone.vision for parameter in module.parameters()}
    return [parameter for parameter in model.backbone.parameters() if parameter not in vision]
