"""A new model from a config and a description of its data."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, Self, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from action_expert import ActionExpert, ExpertConfig
from future_imagination import FutureHead, ImaginationConfig, TargetConfig
from motion_tokenizer import MotionTokenizer
from thinkworld_episodes import Embodiment, InputError, Statistics
from thinkworld_episodes.plugins import Reference
from thinkworld_policy.backbones import backbone_class, open_backbone
from thinkworld_policy.backbones.base import Backbone
from thinkworld_policy.backbones.dino_vlm import DinoVLM
from thinkworld_policy.backbones.pretrained import load_tokenizer
from thinkworld_policy.backbones.scratch import (
    ScratchConfig,
    scratch_backbone,
    scratch_tokenizer,
    unused_words,
    waves,
)
from thinkworld_policy.checkpoint.folders import require_hub
from thinkworld_policy.checkpoint.manifest import Manifest
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.processor import PromptConfig
from thinkworld_policy.processing.vocabulary import STATE_BINS, Vocabulary

Config = TypeVar("Config", bound=BaseModel)
_RELEASED_EXPERT = "allenai/MolmoAct2"


class ModelConfig(BaseModel):
    """What `build_model` makes. The defaults are the paper's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    backbone: str | ScratchConfig = "Qwen/Qwen3-VL-2B-Instruct"
    """A hub id or folder of a Qwen3-VL or SmolVLM2, or the sizes of a small VLM to train from scratch."""
    backbone_class: Reference | None = None
    """For another kind of VLM, its subclass of `Backbone`: the class, or `module:Name`."""
    random_weights: bool = False
    """Take only the named backbone's architecture and tokenizer."""
    prompt: PromptConfig = PromptConfig()
    future: ImaginationConfig = ImaginationConfig()
    target: TargetConfig = TargetConfig()
    expert: ExpertConfig = ExpertConfig()
    expert_weights: str | None = None
    """A MolmoAct2 hub id or folder to start the expert from."""
    relative_actions: bool = False
    """Predict absolute position targets relative to the current state. Commands stay absolute."""

    @field_validator("backbone", mode="before")
    @classmethod
    def _a_table_is_sizes(cls, value: Any) -> Any:
        # Left to the union, a misspelt size would be reported as "should be a string".
        return ScratchConfig.model_validate(value) if isinstance(value, Mapping) else value

    @model_validator(mode="after")
    def _a_class_has_a_model(self) -> Self:
        if self.backbone_class is not None and not isinstance(self.backbone, str):
            raise InputError("backbone_class needs a hub id or a folder as backbone, not a table of sizes")
        return self


def build_model(
    config: ModelConfig,
    motion_tokenizer: MotionTokenizer,
    embodiments: Mapping[str, Embodiment],
    statistics: Mapping[str, Statistics],
    instructions: Iterable[str] = (),
    *,
    weights: bool = True,
) -> ThinkWorld:
    """Builds an untrained model. Its random weights come from torch's global generator.

    Args:
        config: The model's parts and sizes.
        motion_tokenizer: Its tokens are added to the backbone's vocabulary.
        embodiments: By name. The expert is made large enough for those that have action statistics, unless
            the config sets its `max_steps` or `action_width`.
        statistics: By embodiment name.
        instructions: The text to fit a scratch backbone's tokenizer to. Other backbones ignore it.
        weights: False builds the model on the meta device, with sizes only, and fetches no weights.

    Returns:
        The model, on the CPU.
    """
    with nullcontext() if weights else torch.device("meta"):
        return _build(config, motion_tokenizer, embodiments, statistics, instructions, weights)


def _build(
    config: ModelConfig,
    motion_tokenizer: MotionTokenizer,
    embodiments: Mapping[str, Embodiment],
    statistics: Mapping[str, Statistics],
    instructions: Iterable[str],
    weights: bool,
) -> ThinkWorld:
    if isinstance(config.backbone, ScratchConfig):
        texts = list(instructions), embodiments.values(), config.prompt.history_frames
        tokenizer = scratch_tokenizer(config.backbone, *texts)
        backbone: Backbone = scratch_backbone(config.backbone, tokenizer, weights=weights)
        if isinstance(backbone, DinoVLM) and backbone.tower.config.instructed and texts[0]:
            backbone.unused_words = unused_words(tokenizer, *texts)
    else:
        kind = None if config.backbone_class is None else backbone_class(config.backbone_class)
        backbone = open_backbone(config.backbone, kind, weights=weights and not config.random_weights)
        tokenizer = load_tokenizer(config.backbone)
    known = tokenizer.get_vocab_size()
    vocabulary = Vocabulary(tokenizer, motion_tokenizer.vocab_size)
    _grow_vocabulary(backbone, known, vocabulary, motion_tokenizer.digits)

    head = FutureHead(_derive(config.future, input_width=backbone.width, **config.target.shape()._asdict()))
    with torch.no_grad():
        # Through the module, since some models scale their embeddings.
        spread = backbone.language.embed_tokens(torch.arange(known)).std()
        head.queries.copy_(spread * torch.randn_like(head.queries))
    manifest = Manifest(
        prompt=config.prompt,
        target=config.target,
        future_queries=config.future.queries,
        embodiments=dict(embodiments),
        statistics=dict(statistics),
        relative_actions=config.relative_actions,
        pretrained=isinstance(config.backbone, str) and not config.random_weights,
    )
    robots = [embodiments[name] for name in embodiments if statistics.get(name, Statistics()).actions]
    expert = _expert(config, backbone, robots, weights)
    return ThinkWorld(manifest, vocabulary, motion_tokenizer, backbone, expert, head)


def _derive(config: Config, **sizes: int) -> Config:
    """Fills in the sizes that follow from the other parts, and refuses a setting that contradicts them."""
    for name, size in sizes.items():
        if name in config.model_fields_set and getattr(config, name) != size:
            raise InputError(
                f"{name} is {getattr(config, name)}, but the other parts need {size}: leave it out."
            )
    return config.model_copy(update=sizes)


def _expert(config: ModelConfig, backbone: Backbone, robots: list[Embodiment], weights: bool) -> ActionExpert:
    needed = {"max_steps": max((robot.steps for robot in robots), default=0)}
    if config.expert_weights is None:  # The chunk's width is part of the weights; its length is not.
        needed["action_width"] = max((len(robot.action_names) for robot in robots), default=0)
    # Compared by value, since a stored recipe sets every field.
    default = ExpertConfig()
    grown = {
        name: size
        for name, size in needed.items()
        if size > getattr(config.expert, name) == getattr(default, name)
    }
    wanted = _derive(config.expert, context_width=backbone.kv_width).model_copy(update=grown)
    if config.expert_weights == _RELEASED_EXPERT:  # Known without its weights, so a dry run can tell.
        _require_same_width(_RELEASED_EXPERT, default, backbone)
    if config.expert_weights is None or not weights:
        return ActionExpert(wanted)
    require_hub(config.expert_weights)
    overrides = config.expert.model_dump(exclude_unset=True) | grown
    expert = ActionExpert.from_molmoact2(config.expert_weights, **overrides)
    _require_same_width(config.expert_weights, expert.config, backbone)
    return expert


def _require_same_width(name: str, expert: ExpertConfig, backbone: Backbone) -> None:
    if expert.context_width != backbone.kv_width:
        raise InputError(
            f"{name} reads keys of width {expert.context_width}, but this backbone's are {backbone.kv_width}"
            " wide: set model.expert_weights=none, for a new expert."
        )


@torch.no_grad()
def _grow_vocabulary(backbone: Backbone, known: int, vocabulary: Vocabulary, digits: range) -> None:
    """Initialises every row after the first `known`, spare rows that a backbone came with included."""
    vlm = backbone.vlm
    vlm.resize_token_embeddings(len(vocabulary), mean_resizing=False)
    inputs, outputs = vlm.get_input_embeddings().weight, vlm.get_output_embeddings().weight
    for table in (inputs,) if inputs is outputs else (outputs, inputs):
        mean, spread = table[:known].mean(0), table[:known].std(0)
        table[known:] = mean + spread * torch.randn_like(table[known:])
        # Neighbouring digits, like the state's bins, start out alike: what is learnt of one carries over.
        if digits:
            rows = [vocabulary.motions[digit] for digit in digits]
            table[rows] = mean + spread * waves(len(digits), backbone.width, most_cycles=4)
    states = slice(vocabulary.states.start, vocabulary.states.stop)
    inputs[states] = mean + spread * waves(STATE_BINS, backbone.width, most_cycles=4)
