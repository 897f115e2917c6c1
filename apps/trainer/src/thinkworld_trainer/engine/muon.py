"""Muon (Jordan et al., 2024), with which a small model from scratch learns several times faster than with AdamW.

`torch.optim.Muon` takes one matrix at a time, in BF16 even on processors that only emulate it, and refuses the
patch embedding's five axes. For a small model that costs more than the forward pass.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov momentum, scaled to the size of AdamW's updates so that both take one rate."""

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"momentum": momentum})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = {}
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                state["momentum"].lerp_(weight.grad, 1 - group["momentum"])
                direction = weight.grad.lerp(state["momentum"], group["momentum"]).flatten(1)
                by_shape.setdefault(direction.shape, []).append((weight, direction))
            for shape, alike in by_shape.items():
                updates = orthogonalise(torch.stack([direction for _, direction in alike]), self._dtype)
                for (weight, _), update in zip(alike, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.add_(update.reshape(weight.shape), alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Brings every singular value of each `[n, rows, columns]` matrix near 1."""
    a, b, c = _NEWTON_SCHULZ
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    x = x.mT if tall else x
    for _ in range(_ITERATIONS):
        # A CPU multiplies a lone matrix by a copy of its transpose faster than by a view of it.
        gram = x @ (x.mT.contiguous() if x.is_cpu and len(x) == 1 else x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """The linear maps, which Muon suits; tables of embeddings and logits it does not."""
    return {
        weight
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d | nn.MultiheadAttention)
        and "lm_head" not in name
        for weight in module.parameters(recurse=False)
        if weight.ndim > 1
    }
