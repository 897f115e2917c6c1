"""The diffusion transformer that steers the flow. The expert and its distilled student are one each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from action_expert.block import BLOCK_MODULATIONS, Block
from action_expert.config import ExpertConfig
from action_expert.context import ContextProjection, Layers
from action_expert.layers import attention_bias, modulate, rotary

Field = Callable[[Tensor, Tensor], Tensor]
"""(x [B, draws, steps, action_width], a modulation table) -> the FP32 output at x: see `config.prediction`."""


class Conditioning(NamedTuple):
    """What stays the same along a flow."""

    keys: Layers
    values: Layers
    context_mask: Tensor | None
    step_mask: Tensor | None
    """Bool [B, steps], true on the steps that hold an action. None if all do."""


class FlowNetwork(nn.Module):
    """Blocks that each read one layer of a KV cache. `modulation` gives their shifts, gains and gates."""

    def __init__(self, config: ExpertConfig, modulation: Any) -> None:
        super().__init__()
        self.config = config
        self.modulation = modulation
        self.context = ContextProjection(config)
        self.embed = nn.Linear(config.action_width, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.blocks))
        self.output = nn.Linear(config.width, config.action_width)

    def condition(
        self, given: Conditioning, noise: Tensor, checkpointing: bool = False, offset: Tensor | None = None
    ) -> Field:
        """Do the work that flow time leaves unchanged, and return the rest as a function.

        Args:
            given: The KV cache and the masks.
            noise: [B, draws, steps, action_width]. Only its shape is read.
            checkpointing: Recompute activations in the backward pass instead of storing them.
            offset: [B, draws, steps, width], added to the embedded chunk.
        """
        _, draws, steps, _ = noise.shape
        dtype = self.embed.weight.dtype

        def run(module: nn.Module, *inputs: Any) -> Any:
            if checkpointing and torch.is_grad_enabled():
                return checkpoint(module, *inputs, use_reentrant=False, preserve_rng_state=False)
            return module(*inputs)

        used, context_bias, step_bias = _masks(given, draws, dtype)
        layers = self.config.layers_read(len(given.keys))
        distinct = list(dict.fromkeys(layers))
        # All layers at once take far fewer operators, and more memory unless it is all stored anyway.
        together = torch.is_grad_enabled() and not checkpointing
        groups = [distinct] if together else [[layer] for layer in distinct]
        contexts: dict[int, tuple[Tensor, Tensor]] = {}
        for group in groups:
            keys, values = [given.keys[i] for i in group], [given.values[i] for i in group]
            contexts.update(zip(group, run(self.context, keys, values, used, dtype), strict=True))
        positions = rotary(steps, self.config.width // self.config.heads, self.embed.weight)

        def field(x: Tensor, table: Tensor) -> Tensor:
            *modulations, last = table.split(BLOCK_MODULATIONS, dim=-2)
            hidden = self.embed(x.to(dtype)).float()
            if offset is not None:
                hidden = hidden + offset
            for block, modulation, layer in zip(self.blocks, modulations, layers, strict=True):
                hidden = run(block, hidden, modulation, *contexts[layer], positions, step_bias, context_bias)
            shift, gain = last.unbind(-2)
            return self.output(modulate(hidden, shift, gain, dtype)).float()

        return field


def _masks(
    given: Conditioning, draws: int, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Returns the cached tokens that matter, and the attention biases over those tokens and over the steps."""
    used = visible = None if given.context_mask is None else given.context_mask.bool()
    step_bias = None
    if given.step_mask is not None:
        # An example with no action uses none of its cache. It attends everywhere, as attention to nothing is NaN.
        empty = ~given.step_mask.any(dim=1, keepdim=True)
        step_bias = attention_bias((given.step_mask | empty).repeat_interleave(draws, dim=0), dtype)
        used, visible = (~empty, None) if visible is None else (visible & ~empty, visible | empty)
    return used, None if visible is None else attention_bias(visible, dtype), step_bias
