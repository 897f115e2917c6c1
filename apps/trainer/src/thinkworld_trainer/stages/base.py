"""What all stages share. A stage is an `Objective` of the engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from future_imagination import CachedTarget
from thinkworld_episodes.sampling.corpus import Corpus
from thinkworld_policy import AugmentationConfig, Manifest, ThinkWorld, save_model
from thinkworld_policy.checkpoint.records import StageRecord
from thinkworld_policy.model.memory import fit_to_memory
from thinkworld_policy.model.precision import bf16_pays
from thinkworld_policy.processing.loading import BatchMaker, StepBatches, Stream
from thinkworld_trainer.engine import LoopConfig, Machine, MicroBatchLoss, ParameterGroup, Split

_LOSS_OF_TARGET = {"wrists": "token", "answer": "token", "future": "future", "actions": "flow"}


class StageConfig(LoopConfig):
    epochs: PositiveFloat | None = None
    """Sets the length from the data, in passes over the stage's windows. `steps` is then the upper limit."""
    min_steps: PositiveInt = 1
    """The lower limit of a length from `epochs`."""
    batch: PositiveInt = 128
    """Samples in a step, over all ranks."""
    learning_rate: PositiveFloat
    sources: tuple[str, ...] | None = Field(None, min_length=1)
    """The sources that the stage draws from, by the names that a run prints. By default all."""


class AdaptingConfig(StageConfig):
    """The settings of a stage that trains the VLM."""

    lora_rank: PositiveInt | None = None
    """Trains adapters on the language model in place of the VLM's own weights. They are merged at the end."""
    lora_tokens: bool = True
    """With LoRA, also trains the embeddings and logits of the motion, state and think tokens."""

    def vlm_group(self, model: ThinkWorld, without_lora: list[torch.nn.Parameter]) -> ParameterGroup:
        parameters = (
            model.add_lora(self.lora_rank, tokens=self.lora_tokens) if self.lora_rank else without_lora
        )
        return ParameterGroup(parameters, self.learning_rate)


Config = TypeVar("Config", bound=StageConfig)


@dataclass
class Stage(ABC, Generic[Config]):
    """Train one between `begin` and `end`."""

    name: ClassVar[str]
    seed_offset: ClassVar[int]
    """Added to the recipe's seed. The paper's seeds are 42, then 43 and 44, then 45."""

    config: Config
    data: Corpus
    augmentation: AugmentationConfig
    machine: Machine
    seed: int
    first_step: int = 0
    """The steps that the stage had in the finished run that this one continues."""
    on_validation: Callable[["Stage", int], Mapping[str, float]] | None = None
    model: ThinkWorld = field(init=False, repr=False)
    target: CachedTarget = field(init=False, repr=False)
    batches: BatchMaker = field(init=False, repr=False)

    @abstractmethod
    def streams(self, split: Split) -> list[Stream]:
        """Returns the kinds of batch in a step. Empty if the data has nothing for this stage."""

    @abstractmethod
    def choose_parameters(self) -> dict[str, ParameterGroup]:
        """Returns what to train under `vlm`, `future_head` or `expert`, after adding what the stage needs."""

    @abstractmethod
    def losses(self, batches: StepBatches) -> Iterator[MicroBatchLoss]: ...

    @property
    def group_size(self) -> int:
        """How many CoDs are sampled for each prompt."""
        return 0

    @property
    def own_data(self) -> Corpus:
        return self.data.only(self.config.sources)

    @property
    def loss_names(self) -> tuple[str, ...]:
        """The losses for which some source has targets."""
        fed = {
            t
            for s in self.streams("train")
            for source in s.mixture.sources
            for t in source.targets & {*s.targets}
        }
        return tuple(dict.fromkeys(loss for target, loss in _LOSS_OF_TARGET.items() if target in fed))

    def choose_length(self) -> None:
        """Replaces `config.steps` by what `config.epochs` comes to on this data."""
        if epochs := self.config.epochs:
            steps = max(self.config.min_steps, epochs * self._windows / self.config.batch)
            self.config = self.config.model_copy(update={"steps": math.ceil(min(steps, self.config.steps))})

    def describe_length(self) -> str:
        length = f"{self.config.steps:,} steps of {self.config.batch} samples"
        if not self.data.sources:
            return f"up to {length}" if self.config.epochs else length
        drawn = self.streams("train")[0].mixture.drawn_windows
        thinned = f", thinned from {self._windows:,}" if drawn < self._windows else ""
        return f"{length}, {self.config.steps * self.config.batch / drawn:,.2f} epochs of {drawn:,} windows{thinned}"

    def check(self, model: ThinkWorld) -> list[str]:
        """Refuses, before any stage has run, what this one cannot train. Returns what it will have to leave out."""
        maker = self._batch_maker(model)
        return [
            f"{self.name} learns nothing from {name}: every sample tried has more than model.prompt.max_tokens"
            f" ({model.manifest.prompt.max_tokens}) tokens. Shorten its text, or raise the limit."
            for name in maker.too_long(maker.streams["train"][0])
        ]

    def begin(self, model: ThinkWorld, target: CachedTarget) -> None:
        """Puts the model on the machine, with only this stage's parts trainable."""
        machine, config = self.machine, self.machine.config
        torch.manual_seed(self.seed)
        model.prepare(
            machine.device,
            bf16=machine.bf16
            and (config.precision != "auto" or bf16_pays(machine.device, model.backbone.width)),
            tower_bf16=machine.bf16,
            compile=config.compile,
            feature_cache_mb=config.feature_cache_mb,
        )
        self.model, self.target = model, target
        self._groups = self.choose_parameters()
        model.set_trainable(parameter for group in self._groups.values() for parameter in group.parameters)
        limit = fit_to_memory(
            model,
            config.micro_batch,
            config.activation_checkpointing,
            group_size=self.group_size,
            world_size=machine.world_size,
            reserved_mb=config.feature_cache_mb,
        )
        self.batches = replace(self._batch_maker(model), micro_batch=limit)

    def parameter_groups(self) -> list[ParameterGroup]:
        return list(self._groups.values())

    def evaluate(self, step: int) -> Mapping[str, float]:
        return self.on_validation(self, step) if self.on_validation else {}

    def end(self) -> None:
        """Leaves the model ready to be saved, with this stage in its history."""
        self.model.finish_training()
        self.model.manifest = self.manifest_after(self.config.steps)

    def save(self, step: int, folder: Path) -> None:
        """Writes the checkpoint that ending after `step` would give, and leaves the training as it is."""
        with self.model.as_finished(self.manifest_after(step)) as model:
            save_model(model, folder)

    def manifest_after(self, step: int) -> Manifest:
        steps = step - self.first_step
        record = StageRecord(stage=self.name, steps=steps, losses=self.loss_names, trained=(*self._groups,))
        return self.model.manifest.with_stage(record)

    def review(self, metrics: list[dict[str, float]]) -> list[str]:
        """Returns what the user should know about the finished stage, from its steps' metrics."""
        return []

    def sum_over_ranks(self, *counts: int) -> list[int]:
        """Returns each count's total, and at least 1."""
        return [max(1, sum(column)) for column in zip(*self.machine.gather(counts), strict=True)]

    @property
    def _windows(self) -> int:
        return self.streams("train")[0].mixture.windows

    def _batch_maker(self, model: ThinkWorld) -> BatchMaker:
        streams: dict[Split, list[Stream]] = {
            "train": self.streams("train"),
            "validation": self.streams("validation"),
        }
        width, machine = model.expert.config.action_width, self.machine
        return BatchMaker(streams, model.processor, width, 1, machine.rank, machine.world_size)
