"""What a model holds and what training it takes, worked out from its sizes. It may be on the meta device."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from thinkworld_episodes import Embodiment, Observation, Sample, Scale, Statistics, WristPath
from thinkworld_policy.model.vla import LOGITS_AT_ONCE, ThinkWorld
from thinkworld_policy.processing.batch import Example
from thinkworld_policy.processing.micro_batches import Footprint, MemoryLimit

_LARGE_DINOS = {1024: 304e6, 1280: 840e6, 1536: 1.1e9, 4096: 6.7e9}
"""Parameters by feature width. The smaller ones have 12 layers of 12 square matrices."""
_SAMPLED_COD = 64
"""Tokens allowed for each of RL's candidates."""
_USABLE = 0.9
"""The share of a GPU's spare memory that micro-batches may fill. The rest is for gaps and for the estimate's errors."""
_CPU_ROOM, _CPU_MICRO_BATCH = 4 * 2**30, 384 * 2**20
"""The activations that a CPU may keep, and those beyond which a larger micro-batch is no faster there. They are
constants, so that a run rounds the same way whatever else the machine is doing when it resumes."""

_JOINTS = tuple(f"joint_{i}" for i in range(14))
_UNIT = Scale(low=(-1,) * len(_JOINTS), high=(1,) * len(_JOINTS))
ASSUMED_EMBODIMENT = Embodiment(
    name="assumed",
    setup="two YAM arms",
    control="absolute joint",
    cameras=("top", "left", "right"),
    state_names=_JOINTS,
    action_names=_JOINTS,
    fps=30,
)
"""The paper's robot, for estimates that have no data to go by."""
ASSUMED_STATISTICS = Statistics(state=_UNIT, actions=_UNIT)


def assumed_sample(history_frames: int) -> Sample:
    """A sample of `ASSUMED_EMBODIMENT` with 480 x 640 images and every kind of target."""
    image, steps = np.zeros((480, 640, 3), np.uint8), ASSUMED_EMBODIMENT.steps
    images = dict.fromkeys(ASSUMED_EMBODIMENT.cameras, image)
    state, history = np.zeros(len(_JOINTS)), (image,) * history_frames
    observation = Observation(images, "put the cup on the plate", state, history)
    reach = np.linspace((0, 0, 0, 0, 0, 0, 1), (0.1, 0.1, 0.1, 0, 0, 0, 1), steps + 1)
    actions = np.zeros((steps, len(_JOINTS)), np.float32)
    return Sample(
        observation, ASSUMED_EMBODIMENT, image, WristPath(np.stack([reach, reach], axis=1)), actions
    )


def parameter_counts(model: ThinkWorld, *, trainable: bool = False) -> dict[str, int]:
    """The number of parameters in each part that has any. With `trainable`, of those that require gradients."""
    adapters = [weight for name, weight in model.named_parameters() if "lora_" in name]
    parts: dict[str, Iterable[Tensor]] = {
        "language model": set(model.language_parameters()) - set(adapters),
        "LoRA": adapters,
        "vision tower": [weight for part in model.backbone.vision for weight in part.parameters()],
        "future head": model.future_head.parameters(),
        "action expert": model.expert.parameters(),
    }
    counts = {
        name: _count(p for p in part if p.requires_grad or not trainable) for name, part in parts.items()
    }
    return {name: count for name, count in counts.items() if count}


def describe_parameters(model: ThinkWorld, *, trainable: bool = False) -> str:
    """`parameter_counts` as one line, such as `2.5M: language model 2.0M, action expert 0.5M`."""
    counts = parameter_counts(model, trainable=trainable)
    listed = ", ".join(f"{name} {_millions(count)}" for name, count in counts.items())
    return f"{_millions(sum(counts.values()))}: {listed}"


@dataclass(frozen=True)
class MemoryEstimate:
    """The GPU memory of one rank, in bytes, for a model whose trainable parameters are set."""

    model: ThinkWorld
    example: Example
    """The longest example of the stage."""
    batch: int
    """Samples in a step, over all ranks."""
    micro_batch: int
    bf16: bool = True
    checkpointing: float = 0
    """The share of the layers that are recomputed."""
    group_size: int = 0
    """How many CoDs RL samples for each prompt. 0 in a supervised stage."""
    reference: bool = False
    """Whether a `frozen_copy` is kept."""
    muon_matrices: Collection[Tensor] | None = None
    """The matrices for which Muon keeps one moment in place of two. None with AdamW, which ranks shard."""

    def total(self, world_size: int = 1) -> float:
        return self.weights() + self.optimizer(world_size) + self.activations(world_size)

    def weights(self) -> float:
        """The model, the DINO target and RL's reference."""
        width = self.model.future_head.config.feature_width
        dino = _LARGE_DINOS.get(width, 144 * width**2) if self.example.future else 0
        copied = _count(self.model.language_parameters()) if self.reference else 0
        own = 4 * (_count(self.model.parameters()) + copied) - 2 * _count(_rounded(self.model, self.bf16))
        return own + (2 if self.bf16 else 4) * dino

    def optimizer(self, world_size: int = 1) -> float:
        """The gradients and the moments."""
        return _optimizer_bytes(self.model, world_size, self.muon_matrices)

    def activations(self, world_size: int = 1) -> float:
        """What a micro-batch keeps for the backward pass, and what the passes work in."""
        samples = min(self.micro_batch, -(-self.batch // world_size))
        each = footprint(self.model, self.bf16, self.checkpointing, self.group_size)
        return samples * each.of(self.example, len(self.example.prompt.ids)) + _working_bytes(
            self.model, self.bf16
        )


def fit_to_memory(
    model: ThinkWorld,
    micro_batch: int | Literal["auto"] = "auto",
    checkpointing: bool | Literal["auto"] = "auto",
    *,
    group_size: int = 0,
    world_size: int = 1,
    reserved_mb: int = 0,
) -> int | MemoryLimit:
    """Sets how many of the model's layers are recomputed, and returns the limit on a micro-batch.

    Call it once the model is on its device with its trainable parameters set, and before the optimiser's first step.

    Args:
        model: The model.
        micro_batch: The most examples in a micro-batch. `auto` takes as many as fit.
        checkpointing: Whether to recompute all layers. `auto` recomputes the fewest that let `micro_batch`
            examples of the greatest allowed length fit, or two of them if that is `auto` too.
        group_size: How many CoDs RL samples for each prompt.
        world_size: The number of ranks that share the optimiser.
        reserved_mb: What caches on the device may still take.
    """
    room = spare_bytes(model, world_size) - reserved_mb * 2**20 if model.device.type == "cuda" else _CPU_ROOM
    tokens, examples = model.manifest.prompt.max_tokens, 2 if micro_batch == "auto" else micro_batch
    steps = model.expert.config.max_steps if _learns(model.expert) else 0
    for share in (0, 0.25, 0.5, 0.75, 1) if checkpointing == "auto" else (float(checkpointing),):
        each = footprint(model, model.bf16, share, group_size)
        if examples * each.bytes(tokens, tokens * model.processor.chat.cell**2, True, steps) <= room:
            break
    model.set_checkpointing(share)
    if micro_batch != "auto":
        return micro_batch
    return MemoryLimit(each, room if model.device.type == "cuda" else _CPU_MICRO_BATCH)


def spare_bytes(model: ThinkWorld, world_size: int = 1) -> float:
    """What the model's GPU has left for activations, once the optimiser has taken its part."""
    device = model.device
    free, total = torch.cuda.mem_get_info(device)
    allowed = min(
        free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device)
    )
    needed = _optimizer_bytes(model, world_size) + _working_bytes(model, model.bf16)
    # In whole GiB, so that the next run on this GPU splits its steps in the same way.
    return _USABLE * ((allowed - torch.cuda.memory_allocated(device) - needed) // 2**30) * 2**30


def footprint(model: ThinkWorld, bf16: bool, checkpointing: float = 0, group_size: int = 0) -> Footprint:
    """Estimates the activations of a model whose trainable parameters are set."""
    backbone, size = model.backbone, 2 if bf16 else 4

    def stack(layers: int, width: int, whole: int, recomputed: float = checkpointing) -> float:
        """A recomputed layer keeps only its input. One more layer's worth is needed to work in."""
        return layers * (recomputed * 4 * width + (1 - recomputed) * whole) + whole

    language, layers = backbone.language.config, backbone.language.config.num_hidden_layers
    whole = _layer(
        backbone.width, language.intermediate_size, size, fused=backbone.is_compiled and not group_size
    )
    # A frozen stack keeps nothing of the layers behind it.
    token = (
        stack(layers if _learns(backbone) else 0, backbone.width, whole)
        + layers * 4 * backbone.kv_width * size
    )

    pixel = 0.0
    if not backbone.frozen and any(map(_learns, backbone.vision)):
        tower = backbone.vlm.config.vision_config
        depth = getattr(tower, "depth", None) or getattr(tower, "num_hidden_layers", 0)
        whole = _layer(tower.hidden_size, tower.intermediate_size, size)
        pixel = stack(depth, tower.hidden_size, whole) / tower.patch_size**2

    head, expert = model.future_head.config, model.expert.config
    future = head.patches * head.layers * _layer(head.width, head.mlp_ratio * head.width, size)
    block = _layer(expert.width, expert.mlp_width, 4)
    return Footprint(
        token=token,
        pixel=pixel,
        future=future if _learns(model.future_head) else 0,
        action_step=expert.draws * stack(expert.blocks, expert.width, block, recomputed=checkpointing > 0),
        action_token=min(layers, expert.blocks) * 16 * expert.width,
        sampled_tokens=group_size * _SAMPLED_COD,
    )


def _optimizer_bytes(
    model: ThinkWorld, world_size: int, muon_matrices: Collection[Tensor] | None = None
) -> float:
    trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
    size = 4 * _count(trained)
    if muon_matrices is not None:
        return 3 * size - 4 * _count(trained & set(muon_matrices))
    if world_size == 1:
        return 3 * size
    # Each rank has a whole gradient for a moment, and shards of both moments, the weights and the gradient.
    return size + 4 * size / world_size


def _working_bytes(model: ThinkWorld, bf16: bool) -> int:
    """What a step needs whatever its micro-batch."""
    if not _learns(model.backbone):
        return 0
    # Autocast keeps a BF16 copy of each weight that the backward pass will need.
    weights = {*model.backbone.parameters(), *model.future_head.parameters()} - _rounded(model, bf16)
    vocabulary = len(model.processor.vocabulary)
    logits = 14 * min(LOGITS_AT_ONCE, 8192 * vocabulary)
    embeddings = model.backbone.vlm.get_input_embeddings()
    # Each use of the embeddings gives a whole gradient of its own, before they are added up.
    return (
        (2 * _count(weights) if bf16 else 0)
        + logits
        + (10 * _count(embeddings.parameters()) if _learns(embeddings) else 0)
    )


def _rounded(model: ThinkWorld, bf16: bool) -> set[Tensor]:
    return set(model.backbone.frozen_matrices()) if bf16 else set()


def _learns(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _layer(width: int, mlp_width: int, value_bytes: int, *, fused: bool = False) -> int:
    """The bytes that a transformer layer keeps of one token for the backward pass."""
    return 8 * width + value_bytes * (7 * width + 3 * mlp_width if fused else 12 * width + 4 * mlp_width)


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _millions(number: int) -> str:
    decimals = 1 if number > 1e7 else 3
    return f"{number / 1e6:,.{decimals}f}M"
