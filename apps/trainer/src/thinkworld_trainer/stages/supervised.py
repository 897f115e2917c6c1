"""VLM SFT, action SFT and post-training: one loss, whose terms follow from the targets that a batch holds."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from future_imagination import LossConfig
from thinkworld_episodes import Embodiment, InputError, Mixture
from thinkworld_episodes.plugins import Reference, resolve
from thinkworld_policy import Batch, Manifest, ThinkWorld, to_device
from thinkworld_policy.labelling import LabelConfig
from thinkworld_policy.model.outputs import ForwardPass
from thinkworld_policy.processing.batch import Counts
from thinkworld_policy.processing.loading import EVERY_STEP, StepBatches, Stream
from thinkworld_trainer.engine import MicroBatchLoss, ParameterGroup, Settings, Split
from thinkworld_trainer.stages.base import AdaptingConfig, Stage, StageConfig


class LossTerm(Settings):
    """A user's own loss."""

    function: Reference
    """`function(model, batch, output)` gives a scalar: the mean over the batch's samples."""
    weight: float = 1.0


class SupervisedConfig(StageConfig):
    losses: dict[str, LossTerm] = Field(default={})
    """Further terms. Each is logged as `NAME_loss`."""


class ImaginingConfig(SupervisedConfig, AdaptingConfig):
    head_learning_rate: PositiveFloat = 1e-4
    future_weight: NonNegativeFloat = 3.0
    future_loss: LossConfig = LossConfig()


class VlmSftConfig(ImaginingConfig):
    steps: NonNegativeInt = 150_000
    learning_rate: PositiveFloat = 1e-5
    cod: bool = True
    """False learns no CoD, and imagines every future after an empty one."""
    train_vision: bool | None = None
    """By default the vision tower is trained only if the backbone began from scratch."""

    @model_validator(mode="after")
    def _lora_leaves_the_tower(self) -> Self:
        if self.lora_rank and self.train_vision:
            raise InputError("LoRA leaves the vision tower frozen: clear lora_rank or train_vision")
        return self


class ActionSftConfig(SupervisedConfig):
    steps: NonNegativeInt = 50_000
    learning_rate: PositiveFloat = 1e-4
    warmup: float = Field(0.01, ge=0, le=1)
    final_rate: float = Field(0.5, ge=0, le=1)
    current_view: float = Field(0.1, ge=0, le=1)
    """The fraction of the steps, at the start, that see no history."""
    max_fps: PositiveFloat | None = None
    """Sources at a higher rate sit this stage out."""


class PostTrainConfig(ImaginingConfig):
    steps: NonNegativeInt = 0
    learning_rate: PositiveFloat = 1e-5
    expert_learning_rate: PositiveFloat = 5e-5
    warmup: float = Field(0.01, ge=0, le=1)
    final_rate: float = Field(0.1, ge=0, le=1)
    cod: bool = False
    """Goes on learning the CoD from every sample that has wrist poses."""
    labels: LabelConfig = LabelConfig()
    """For sources with `retarget` and no wrist poses."""
    lora_tokens: bool = False
    thin_below: PositiveInt = 1
    """With fewer steps, the windows are thinned in proportion, since a frozen tower pays for each distinct frame."""


Config = TypeVar("Config", bound=SupervisedConfig)


class Supervised(Stage[Config]):
    def check(self, model: ThinkWorld) -> list[str]:
        if taken := self._own_losses.keys() & {"token", "future", "flow", "distillation", "validation"}:
            raise InputError(f"The name {min(taken)} is taken: give that term of {self.name}.losses another.")
        return super().check(model)

    def losses(self, batches: StepBatches) -> Iterator[MicroBatchLoss]:
        model, config = self.model, self.config
        weights = {"future_loss": self._imagining.future_weight}
        weights |= {f"{name}_loss": term.weight for name, term in config.losses.items()}
        # Each term is a mean over its own count in the whole step, however that is split.
        counts = [batch.counts for batch in batches.streams["main"]]
        totals = Counts(*self.sum_over_ranks(*map(sum, zip(*counts, strict=True))))
        for index, batch in enumerate(batches.streams["main"]):
            batch = to_device(batch, model.device)
            output = model(batch)
            terms = self.terms(batch, output, totals)
            for name, function in self._own_losses.items():
                terms[f"{name}_loss"] = function(model, batch, output) * len(batch) / config.batch
            weighted = [weights.get(name, 1.0) * term for name, term in terms.items()]
            loss = sum(weighted, torch.zeros((), device=model.device))
            yield MicroBatchLoss(loss, {**terms, "dropped": 0 if index else batches.dropped})

    def terms(self, batch: Batch, output: ForwardPass, totals: Counts) -> dict[str, torch.Tensor]:
        """Returns the stage's own losses, unweighted."""
        return self.model.compute_losses(batch, output, totals, self.target, self._imagining.future_loss)

    @cached_property
    def _imagining(self) -> ImaginingConfig:
        return self.config if isinstance(self.config, ImaginingConfig) else VlmSftConfig()

    @cached_property
    def _own_losses(self) -> dict[str, Any]:
        return {name: resolve(term.function) for name, term in self.config.losses.items()}

    def _stream(
        self, mixture: Mixture, split: Split, targets: set[str], seed: int, **options: Any
    ) -> list[Stream]:
        augmentation = self.augmentation if split == "train" else None
        stream = Stream(mixture, self.config.batch, seed, targets, augmentation=augmentation, **options)
        return [stream] if mixture else []


class VlmSft(Supervised[VlmSftConfig]):
    """Teaches the VLM to write CoDs, answer questions and imagine the future."""

    name, seed_offset = "vlm_sft", 0

    @property
    def teaches_cod(self) -> bool:
        return self.config.cod and self.own_data.offers("wrists")

    def streams(self, split: Split) -> list[Stream]:
        targets = {"future", "answer", "wrists"} if self.config.cod else {"future", "answer"}
        return self._stream(self.own_data.mixture(targets, self.seed, split), split, targets, self.seed)

    def choose_parameters(self) -> dict[str, ParameterGroup]:
        model, config = self.model, self.config
        train_vision = not model.manifest.pretrained if config.train_vision is None else config.train_vision
        vlm = model.vlm_parameters() if train_vision else model.language_parameters()
        return {
            "vlm": config.vlm_group(model, vlm),
            "future_head": ParameterGroup(list(model.future_head.parameters()), config.head_learning_rate),
        }

    def manifest_after(self, step: int) -> Manifest:
        thinks = self.model.manifest.thinks or self.teaches_cod
        return super().manifest_after(step).model_copy(update={"thinks": thinks})


class ExpertStage(Supervised[Config]):
    """A stage that trains the action expert."""

    @property
    def robots(self) -> list[Embodiment]:
        sources = self.streams("train")[0].mixture.sources
        return [source.embodiment for source in sources if "actions" in source.targets]

    def check(self, model: ThinkWorld) -> list[str]:
        for robot in self.robots:
            model.check_fits(robot)
        return super().check(model)

    def manifest_after(self, step: int) -> Manifest:
        taught = [robot.name for robot in self.robots] if "expert" in self._groups else []
        acts_for = tuple(sorted({*taught, *self.model.manifest.acts_for}))
        return super().manifest_after(step).model_copy(update={"acts_for": acts_for})


class ActionSft(ExpertStage[ActionSftConfig]):
    """Trains the expert under a frozen VLM: first on the current views alone, then with history."""

    name, seed_offset = "action_sft", 1

    def streams(self, split: Split) -> list[Stream]:
        max_fps = min(filter(None, (self.config.max_fps, self.data.config.max_fps)), default=None)

        def phase(steps: range, seed: int, **changes: Any) -> list[Stream]:
            mixture = self.own_data.mixture(
                {"actions"}, seed, split, load_future=False, max_fps=max_fps, **changes
            )
            return self._stream(mixture, split, {"actions"}, seed, steps=steps)

        switch = round(self.config.current_view * self.config.steps) if split == "train" else 0
        return phase(EVERY_STEP[:switch], self.seed, history_frames=0) + phase(
            EVERY_STEP[switch:], self.seed + 1
        )

    def choose_parameters(self) -> dict[str, ParameterGroup]:
        return {"expert": ParameterGroup(list(self.model.expert.parameters()), self.config.learning_rate)}


class PostTrain(ExpertStage[PostTrainConfig]):
    """Trains the VLM and the expert together on actions. Sources without actions take the future loss."""

    name, seed_offset = "post_train", 4

    @property
    def has_video(self) -> bool:
        return any(
            "actions" not in source.targets for source in self.own_data.mixture({"future"}, self.seed).sources
        )

    def streams(self, split: Split) -> list[Stream]:
        if not self.own_data.offers("actions"):
            return []
        wanted = {"actions": True, "future": self.has_video, "wrists": self.config.cod}
        targets = {target for target in wanted if wanted[target]}
        share = self.config.steps / self.config.thin_below if split == "train" else 1
        mixture = self.own_data.mixture(targets, self.seed, split, self.has_video, share)
        return self._stream(mixture, split, targets, self.seed, imagine_actions=False)

    def choose_parameters(self) -> dict[str, ParameterGroup]:
        model, config = self.model, self.config
        groups = {
            "vlm": config.vlm_group(model, model.vlm_parameters()),
            "expert": ParameterGroup(list(model.expert.parameters()), config.expert_learning_rate),
        }
        if self.has_video:
            groups["future_head"] = ParameterGroup(
                list(model.future_head.parameters()), config.head_learning_rate
            )
        return groups
