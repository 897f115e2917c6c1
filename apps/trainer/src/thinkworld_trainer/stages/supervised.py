"""VLM SFT, action SFT and post-training: one loss, whose terms follow from the targets that a batch holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from future_imagination import LossConfig, future_loss
from thinkworld_episodes import Embodiment, InputError, Mixture
from thinkworld_policy import Batch, ThinkWorld, to_device
from thinkworld_trainer.engine import Parts
from thinkworld_trainer.features import Features
from thinkworld_trainer.loading import StepData, Stream
from thinkworld_trainer.stages.base import Share, Split, Stage, StageConfig, language_parameters

Config = TypeVar("Config", bound=StageConfig)


class ImaginingConfig(StageConfig):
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


class ActionSftConfig(StageConfig):
    steps: NonNegativeInt = 50_000
    learning_rate: PositiveFloat = 1e-4
    warmup: float = Field(0.01, ge=0, le=1)
    final_rate: float = Field(0.5, ge=0, le=1)
    current_view: float = Field(0.1, ge=0, le=1)
    """The share of the steps, at the start, that see no history."""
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
    lora_rank: PositiveInt | None = None
    """Trains adapters on the language model in place of the whole VLM. They are merged at the end."""


class Supervised(Stage[Config]):
    def shares(self, model: ThinkWorld, features: Features, data: StepData) -> Iterator[Share]:
        batches = data.batches["main"]
        # Each term is a mean over its own count in the whole step, however that is split.
        counts = [_counts(batch) for batch in batches]
        totals = self.total(*map(sum, zip(*counts, strict=True)))
        for batch, count in zip(batches, counts, strict=True):
            tokens, futures, entries = (part / whole for part, whole in zip(count, totals, strict=True))
            batch = to_device(batch, model.device)
            context = model.prefill(batch.prompts)
            terms: dict[str, Tensor] = {}
            loss = context.keys[0].new_zeros(()).float()
            if tokens or futures:
                response = model.forward_suffix(context, batch.turns)
                if tokens:
                    terms["token_loss"] = -response.log_probs.sum() / totals[0]
                    loss = loss + terms["token_loss"]
                if response.imagined is not None:
                    assert isinstance(self.config, ImaginingConfig)
                    observed = features(batch.futures)
                    distance = future_loss(response.imagined, observed, config=self.config.future_loss)
                    terms["future_loss"] = futures * distance
                    loss = loss + self.config.future_weight * terms["future_loss"]
            if entries:
                noise, time = model.expert.draw(batch.seeds, batch.actions.shape[1])
                terms["flow_loss"] = entries * model.expert.loss(
                    context.keys, context.values, batch.actions, batch.action_mask, batch.prompts.mask,
                    noise=noise, time=time,
                )  # fmt: skip
                loss = loss + terms["flow_loss"]
            yield Share(loss, terms)

    def _stream(self, mixture: Mixture, split: Split, targets: set[str], **options: Any) -> list[Stream]:
        augmentation = self.augmentation if split == "train" else None
        options = {"steps": range(2**32), "seed": self.seed, **options}
        stream = Stream(mixture, self.config.batch, targets=targets, augmentation=augmentation, **options)
        return [stream] if mixture else []


class VlmSft(Supervised[VlmSftConfig]):
    name = "vlm_sft"

    @property
    def teaches_cod(self) -> bool:
        return self.config.cod and self.own.offers("wrists")

    def streams(self, split: Split) -> list[Stream]:
        targets = {"future", "answer", *["wrists"] * self.config.cod}
        return self._stream(self.own.mixture(targets, self.seed, split), split, targets)

    def begin(self, model: ThinkWorld) -> Parts:
        vision = (
            not model.manifest.pretrained if self.config.train_vision is None else self.config.train_vision
        )
        vlm = list(model.backbone.parameters()) if vision else language_parameters(model)
        head = list(model.future_head.parameters())
        return [(vlm, self.config.learning_rate), (head, self.config.head_learning_rate)]

    def end(self, model: ThinkWorld) -> None:
        thinks = model.manifest.thinks or self.teaches_cod
        model.manifest = model.manifest.model_copy(update={"thinks": thinks})


class Acting(Supervised[Config]):
    @property
    def robots(self) -> list[Embodiment]:
        sources = self.streams("train")[0].mixture.sources
        return [source.embodiment for source in sources if "actions" in source.targets]

    def check(self, model: ThinkWorld) -> None:
        limits = model.expert.config
        for robot in self.robots:
            if robot.steps > limits.max_steps or len(robot.action_names) > limits.action_width:
                raise InputError(
                    f"{robot.name} has chunks of {robot.steps} x {len(robot.action_names)}, but the expert takes"
                    f" {limits.max_steps} x {limits.action_width}: raise model.expert.max_steps and"
                    " model.expert.action_width, or shorten the embodiment's horizon."
                )

    def end(self, model: ThinkWorld) -> None:
        acts_for = tuple(sorted({robot.name for robot in self.robots} | set(model.manifest.acts_for)))
        model.manifest = model.manifest.model_copy(update={"acts_for": acts_for})


class ActionSft(Acting[ActionSftConfig]):
    name = "action_sft"

    def streams(self, split: Split) -> list[Stream]:
        max_fps = min(filter(None, (self.config.max_fps, self.data.config.max_fps)), default=None)

        def phase(steps: range, seed: int, **changes: object) -> list[Stream]:
            mixture = self.own.mixture(
                {"actions"}, seed, split, load_future=False, max_fps=max_fps, **changes
            )
            return self._stream(mixture, split, {"actions"}, steps=steps, seed=seed)

        switch = round(self.config.current_view * self.config.steps) if split == "train" else 0
        return phase(range(switch), self.seed, history_frames=0) + phase(range(switch, 2**32), self.seed + 1)

    def begin(self, model: ThinkWorld) -> Parts:
        return [(list(model.expert.parameters()), self.config.learning_rate)]


@dataclass
class PostTrain(Acting[PostTrainConfig]):
    name = "post_train"
    _adapted: Any = None

    @cached_property
    def has_video(self) -> bool:
        """Whether some source that is drawn from has no actions, and so takes the future loss."""
        return any(
            "actions" not in source.targets for source in self.own.mixture({"future"}, self.seed).sources
        )

    def streams(self, split: Split) -> list[Stream]:
        if not self.own.offers("actions"):
            return []
        targets = {"actions", *["future"] * self.has_video, *["wrists"] * self.config.cod}
        mixture = self.own.mixture(targets, self.seed, split, load_future=self.has_video)
        return self._stream(mixture, split, targets, imagine_actions=False)

    def begin(self, model: ThinkWorld) -> Parts:
        backbone = model.backbone
        vlm = self._add_adapters(model) if self.config.lora_rank else list(backbone.parameters())
        parts = [
            (vlm, self.config.learning_rate),
            (list(model.expert.parameters()), self.config.expert_learning_rate),
        ]
        if self.has_video:
            parts.append((list(model.future_head.parameters()), self.config.head_learning_rate))
        return parts

    def end(self, model: ThinkWorld) -> None:
        if self._adapted is not None:
            self._adapted.merge_and_unload()
        super().end(model)

    def _add_adapters(self, model: ThinkWorld) -> list[nn.Parameter]:
        from peft import LoraConfig, get_peft_model  # Slow to import.

        language, rank = model.backbone.language, self.config.lora_rank
        assert rank is not None
        self._adapted = get_peft_model(
            language, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
        )
        return [parameter for name, parameter in language.named_parameters() if "lora_" in name]


def _counts(batch: Batch) -> tuple[int, int, int]:
    return int(batch.turns.supervised.sum()), len(batch.futures), int(batch.action_mask.sum())
