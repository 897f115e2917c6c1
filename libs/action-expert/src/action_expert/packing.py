"""Linear layers whose weights are laid out once for oneDNN, which otherwise repacks them on every call."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Below this many weights, oneDNN's cost per call outweighs what packing saves.
_MIN_WEIGHTS = 1 << 17

# torch.compile accepts oneDNN's operator only on weights that it packed itself, so ours goes by another name.
torch.library.define("action_expert::packed_linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")


@torch.library.impl("action_expert::packed_linear", "MkldnnCPU")
def _packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@torch.library.register_fake("action_expert::packed_linear")
def _packed_linear_shape(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


class PackedLinear(nn.Module):
    """An inference-only `nn.Linear`, tuned for inputs of about `rows` rows. Plain where oneDNN is no use."""

    def __init__(self, linear: nn.Linear, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.bias = linear.bias
        self._pack(linear.weight.detach())

    def _pack(self, weight: Tensor) -> None:
        self.packed = _can_pack(weight)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, self.rows) if self.packed else weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `.to()` comes through here, and a packed weight cannot be cast or moved as it is.
        self._pack(fn(self.weight.to_dense()))
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        # Nor can it be copied as it is.
        return super().__getstate__() | {"weight": self.weight.to_dense()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._pack(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        if self.packed:
            return torch.ops.action_expert.packed_linear(x, self.weight, self.bias)
        return F.linear(x, self.weight, self.bias)


def _can_pack(weight: Tensor) -> bool:
    if (
        weight.device.type != "cpu"
        or weight.numel() < _MIN_WEIGHTS
        or not torch.backends.mkldnn.is_available()
    ):
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32


def pack_linears(module: nn.Module, rows: int) -> None:
    """Replace each of the module's own linear layers."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, PackedLinear(child, rows))


def pack_all_linears(model: nn.Module, rows: int) -> None:
    """Replace the linear layers at every depth."""
    for module in list(model.modules()):
        pack_linears(module, rows)
