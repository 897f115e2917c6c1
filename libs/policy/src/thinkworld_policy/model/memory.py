"""What a model holds and what training it takes, worked out from its sizes. It may be on the meta device."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from thinkworld_episodes import Embodiment, Observation, Sample, Scale, Statistics, WristPath
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.batch import Example

_LARGE_DINOS = {1024: 304e6, 1280: 840e6, 1536: 1.1e9, 4096: 6.7e9}
"""Parameters by feature width. The smaller ones have 12 layers of 12 square matrices."""
_SAMPLED_COD = 64
"""Tokens allowed for each of RL's candidates."""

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
    checkpointing: bool = False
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
        own = 4 * (_count(self.model.parameters()) + copied) - 2 * _count(self._rounded())
        return own + self._bytes * dino

    def optimizer(self, world_size: int = 1) -> float:
        """The gradients and the moments."""
        trained = {parameter for parameter in self.model.parameters() if parameter.requires_grad}
        size = 4 * _count(trained)
        if self.muon_matrices is not None:
            return 3 * size - 4 * _count(trained & set(self.muon_matrices))
        if world_size == 1:
            return 3 * size
        # Each rank has a whole gradient for a moment, and shards of both moments, the weights and the gradient.
        return size + 4 * size / world_size

    def activations(self, world_size: int = 1) -> float:
        """What a micro-batch keeps for the backward pass."""
        samples = min(self.micro_batch, -(-self.batch // world_size))
        return samples * (self._language() + self._vision() + self._head() + self._expert()) + self._casts()

    @property
    def _bytes(self) -> int:
        return 2 if self.bf16 else 4

    @property
    def _backbone_learns(self) -> bool:
        return any(parameter.requires_grad for parameter in self.model.backbone.parameters())

    @property
    def _tokens(self) -> int:
        return len(self.example.prompt.ids) + (self.group_size * _SAMPLED_COD or len(self.example.turn.ids))

    def _language(self) -> int:
        backbone, config = self.model.backbone, self.model.backbone.language.config
        # A frozen stack keeps nothing of the layers behind it.
        kept = config.num_hidden_layers if self._backbone_learns else 0
        layers = self._stack(self._tokens, kept, backbone.width, config.intermediate_size, self._bytes)
        cache = self._tokens * config.num_hidden_layers * 4 * backbone.kv_width * self._bytes
        supervised = self.group_size * _SAMPLED_COD or self.example.turn.supervised
        return layers + cache + supervised * len(self.model.processor.vocabulary) * (8 + self._bytes)

    def _vision(self) -> int:
        backbone = self.model.backbone
        learns = any(parameter.requires_grad for part in backbone.vision for parameter in part.parameters())
        if backbone.frozen or not learns:
            return 0
        tower = backbone.vlm.config.vision_config
        patches = sum(pixels[0, 0].numel() for pixels in self.example.pixels) // tower.patch_size**2
        depth = getattr(tower, "depth", None) or getattr(tower, "num_hidden_layers", 0)
        return self._stack(patches, depth, tower.hidden_size, tower.intermediate_size, self._bytes)

    def _head(self) -> int:
        if not self.model.future_head.queries.requires_grad:
            return 0
        head = self.model.future_head.config
        return head.patches * head.layers * _layer(head.width, head.mlp_ratio * head.width, self._bytes)

    def _expert(self) -> int:
        if self.example.actions is None:
            return 0
        expert, layers = self.model.expert.config, self.model.backbone.language.config.num_hidden_layers
        rows = expert.draws * len(self.example.actions)
        projected = self._tokens * min(layers, expert.blocks) * 16 * expert.width
        return self._stack(rows, expert.blocks, expert.width, expert.mlp_width, 4) + projected

    def _casts(self) -> int:
        """Autocast keeps a BF16 copy of each weight that is trained, or that a backward pass will need."""
        if not self.bf16:
            return 0
        needed = self._backbone_learns and not self.checkpointing
        weights = {*self.model.backbone.parameters(), *self.model.future_head.parameters()}
        return 2 * _count(weight for weight in weights - self._rounded() if needed or weight.requires_grad)

    def _rounded(self) -> set[Tensor]:
        return set(self.model.backbone.frozen_matrices()) if self.bf16 else set()

    def _stack(self, tokens: int, layers: int, width: int, mlp_width: int, value_bytes: int) -> int:
        whole = _layer(width, mlp_width, value_bytes)
        kept = 4 * width if self.checkpointing else whole
        return tokens * (layers * kept + whole)


def _layer(width: int, mlp_width: int, value_bytes: int) -> int:
    """The bytes that a transformer layer keeps of one token for the backward pass."""
    return 8 * width + value_bytes * (12 * width + 4 * mlp_width)


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _millions(number: int) -> str:
    decimals = 1 if number > 1e7 else 3
    return f"{number / 1e6:,.{decimals}f}M"
