"""An estimate of the GPU memory that a stage needs, from the model's sizes alone."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from thinkworld_policy import Example, ThinkWorld
from thinkworld_trainer.muon import hidden_matrices
from thinkworld_trainer.recipe import Recipe
from thinkworld_trainer.stages.base import Stage, language_parameters
from thinkworld_trainer.stages.rl import Rl

_LARGE_DINOS = {1024: 304e6, 1280: 840e6, 1536: 1.1e9, 4096: 6.7e9}
"""Parameters by feature width. The smaller ones have 12 layers of 12 squares."""
_SAMPLED_COD = 64
"""Tokens allowed for each of RL's candidates."""


def count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


@dataclass(frozen=True)
class Footprint:
    """Of a model whose trainable parts are set. All results are in bytes, for one rank."""

    recipe: Recipe
    stage: Stage
    model: ThinkWorld
    example: Example
    """The longest one."""

    @property
    def precision(self) -> int:
        return 4 if self.recipe.machine.precision == "fp32" else 2

    def total(self, ranks: int) -> float:
        return self.weights() + self.optimizer(ranks) + self.activations(ranks)

    def weights(self) -> float:
        """The model, the DINO target and RL's reference."""
        width = self.model.future_head.config.feature_width
        dino = _LARGE_DINOS.get(width, 144 * width**2) if self.example.future else 0
        refers = isinstance(self.stage, Rl) and (self.stage.config.grpo.kl or self.stage.config.frozen_scorer)
        copied = count(language_parameters(self.model)) if refers else 0
        return (
            4 * (count(self.model.parameters()) + copied) - 2 * count(self._rounded()) + self.precision * dino
        )

    def optimizer(self, ranks: int) -> float:
        """The gradients and the moments."""
        trained = {parameter for parameter in self.model.parameters() if parameter.requires_grad}
        size = 4 * count(trained)
        if self.recipe.optimizer.muon:
            return 3 * size - 4 * count(trained & hidden_matrices(self.model))
        if ranks == 1:
            return 3 * size
        # Each rank has a whole gradient for a moment, and shares of both moments, the weights and the gradient.
        return size + 4 * size / ranks

    def activations(self, ranks: int) -> float:
        model, example, half = self.model, self.example, self.precision
        backbone, text = model.backbone, model.backbone.language.config
        learns, layers = any(p.requires_grad for p in backbone.parameters()), text.num_hidden_layers
        turn, supervised = len(example.turn.ids), example.turn.supervised
        if isinstance(self.stage, Rl):
            turn = supervised = self.stage.config.grpo.group_size * _SAMPLED_COD
        tokens = len(example.prompt.ids) + turn

        # A frozen stack keeps nothing of the layers behind it.
        size = self._stack(tokens, layers * learns, backbone.width, text.intermediate_size, half)
        size += tokens * layers * 4 * backbone.kv_width * half
        size += supervised * len(model.processor.vocabulary) * (8 + half)
        if any(parameter.requires_grad for part in backbone.vision for parameter in part.parameters()):
            tower = backbone.vlm.config.vision_config
            patches = sum(pixels[0, 0].numel() for pixels in example.pixels) // tower.patch_size**2
            depth = getattr(tower, "depth", None) or getattr(tower, "num_hidden_layers", 0)
            size += self._stack(patches, depth, tower.hidden_size, tower.intermediate_size, half)
        if model.future_head.queries.requires_grad:
            head = model.future_head.config
            size += head.patches * head.layers * _layer(head.width, head.mlp_ratio * head.width, half)
        if example.actions is not None:
            expert = model.expert.config
            rows = expert.draws * len(example.actions)
            size += self._stack(rows, expert.blocks, expert.width, expert.mlp_width, 4)
            size += tokens * min(layers, expert.blocks) * 16 * expert.width

        # Autocast keeps a BF16 copy of each weight that is trained, or that a backward pass will need.
        kept = learns and not self.recipe.machine.activation_checkpointing
        cast = {
            p for part in (backbone, model.future_head) for p in part.parameters() if kept or p.requires_grad
        }
        samples = min(self.recipe.machine.micro_batch, -(-self.stage.config.batch // ranks))
        return samples * size + (2 * count(cast - self._rounded()) if half == 2 else 0)

    def _rounded(self) -> set[Tensor]:
        """The frozen matrices that `Backbone.round_frozen` holds in BF16."""
        backbone = self.model.backbone
        linear = [m for m in backbone.modules() if isinstance(m, nn.Linear) and m is not backbone.vlm.lm_head]
        return {m.weight for m in linear if self.precision == 2 and not m.weight.requires_grad}

    def _stack(self, tokens: int, layers: int, width: int, mlp_width: int, precision: int) -> int:
        whole = _layer(width, mlp_width, precision)
        kept = 4 * width if self.recipe.machine.activation_checkpointing else whole
        return tokens * (layers * kept + whole)


def _layer(width: int, mlp_width: int, precision: int) -> int:
    """What a transformer layer keeps of one token for the backward pass."""
    return 8 * width + precision * (12 * width + 4 * mlp_width)
