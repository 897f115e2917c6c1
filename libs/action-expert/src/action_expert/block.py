"""One block of the diffusion transformer, and the time conditioning of all of them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from action_expert.config import ExpertConfig
from action_expert.layers import Rotary, attend, modulate, rms_norm, time_features

BLOCK_MODULATIONS = 9
"""Shift, gain and gate for each of self-attention, cross-attention and the MLP."""
OUTPUT_MODULATIONS = 2


class Modulation(nn.Module):
    """Maps a flow time to every block's shifts, gains and gates, then the output's shift and gain."""

    def __init__(self, config: ExpertConfig) -> None:
        super().__init__()
        self.time_in = nn.Linear(config.time_features, config.width)
        self.time_out = nn.Linear(config.width, config.width)
        self.table = nn.Linear(config.width, table_rows(config) * config.width)

    def forward(self, time: Tensor) -> Tensor:
        """[...] -> FP32 [..., 1, rows, width]; the 1 broadcasts over a chunk's steps."""
        return add_unit_gains(self.offsets(time))

    def offsets(self, time: Tensor) -> Tensor:
        """The same table in the weights' dtype, with each gain as its difference from 1."""
        features = time_features(time, self.time_in.in_features).to(self.time_in.weight.dtype)
        table = self.table(F.silu(self.time_out(F.silu(self.time_in(features)))))
        return table.unflatten(-1, (1, -1, self.table.in_features))


def table_rows(config: ExpertConfig) -> int:
    return BLOCK_MODULATIONS * config.blocks + OUTPUT_MODULATIONS


def add_unit_gains(offsets: Tensor) -> Tensor:
    """Add 1 to the gains of a [..., rows, width] table, in FP32."""
    is_gain = torch.arange(offsets.shape[-2], device=offsets.device)[:, None] % 3 == 1
    return offsets.float() + is_gain


class Block(nn.Module):
    """h += gate * F(R(h) * gain + shift), for F in self-attention, cross-attention and a gated MLP."""

    def __init__(self, config: ExpertConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.self_out = nn.Linear(config.width, config.width)
        self.cross_query = nn.Linear(config.width, config.width)
        self.cross_out = nn.Linear(config.width, config.width)
        self.gate_up = nn.Linear(config.width, 2 * config.mlp_width)
        self.down = nn.Linear(config.mlp_width, config.width)

    def forward(
        self,
        hidden: Tensor,
        modulation: Tensor,
        keys: Tensor,
        values: Tensor,
        positions: Rotary,
        step_bias: Tensor | None,
        context_bias: Tensor | None,
    ) -> Tensor:
        """`hidden` is FP32 [B, draws, steps, width]; `keys` and `values` are [B, heads, S, size]."""
        batch, draws, steps, _ = hidden.shape
        rows = modulation.unbind(-2)
        shifts, gains, gates = rows[0::3], rows[1::3], rows[2::3]

        qkv = self.qkv(modulate(hidden, shifts[0], gains[0], keys.dtype))
        qk, v = qkv.view(batch * draws, steps, 3 * self.heads, -1).split(2 * self.heads, dim=2)
        q, k = positions.apply(rms_norm(qk)).transpose(1, 2).chunk(2, dim=1)
        mixed = attend(q, k, v.transpose(1, 2), step_bias)
        hidden = torch.addcmul(hidden, gates[0], self.self_out(mixed.transpose(1, 2).reshape(hidden.shape)))

        # An example's draws share its context, so they line up as queries and the context is never copied.
        q = self.cross_query(modulate(hidden, shifts[1], gains[1], keys.dtype))
        q = rms_norm(q.view(batch, draws * steps, self.heads, -1)).transpose(1, 2)
        mixed = attend(q, keys, values, context_bias)
        hidden = torch.addcmul(hidden, gates[1], self.cross_out(mixed.transpose(1, 2).reshape(hidden.shape)))

        gate, up = self.gate_up(modulate(hidden, shifts[2], gains[2], keys.dtype)).chunk(2, dim=-1)
        return torch.addcmul(hidden, gates[2], self.down(F.silu(gate) * up))
