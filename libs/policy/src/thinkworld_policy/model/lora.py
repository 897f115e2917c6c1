"""LoRA on a backbone's language model, with trainable rows for the tokens that ThinkWorld adds."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from thinkworld_policy.backbones.base import Backbone

_ROWS = "lora_tokens"


class TokenRows(nn.Module):
    """Changes to a few rows of the frozen embeddings and output layer, which begin at zero.

    They are added to those layers' outputs. peft's trainable tokens copy the whole table at each call instead.
    """

    ids: Tensor
    row_of_token: Tensor

    def __init__(self, ids: Sequence[int], table: Tensor, tied: bool) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(ids, device=table.device))
        rows = torch.arange(1, len(ids) + 1, device=table.device)
        # Every other token has row 0, which `embed` fills with zeros.
        self.register_buffer("row_of_token", rows.new_zeros(len(table)).index_copy(0, self.ids, rows))
        self.inputs = nn.Parameter(table.new_zeros(len(ids), table.shape[1]))
        self.outputs = self.inputs if tied else nn.Parameter(torch.zeros_like(self.inputs))

    def embed(self, layer: nn.Module, arguments: tuple[Tensor], embeddings: Tensor) -> Tensor:
        change = F.embedding(self.row_of_token[arguments[0]], F.pad(self.inputs, (0, 0, 1, 0)))
        return embeddings + change * getattr(layer, "embed_scale", 1)  # Gemma's layer scales its rows.

    def logits(self, layer: nn.Module, arguments: tuple[Tensor], logits: Tensor) -> Tensor:
        return logits.index_add(-1, self.ids, F.linear(arguments[0], self.outputs))


class Lora:
    """Adapters on the language model's linear layers. It needs peft.

    Args:
        backbone: It is changed in place, until `merge`.
        rank: Of each adapter.
        tokens: The ids whose embeddings and logits are trained too.
    """

    def __init__(self, backbone: Backbone, rank: int, tokens: Sequence[int] = ()) -> None:
        from peft import LoraConfig, get_peft_model  # Slow to import.

        language, head = backbone.language, backbone.vlm.lm_head
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
        self._language, self._peft = language, get_peft_model(language, config)
        self._tables: dict[Tensor, Tensor] = {}
        """The change to the rows of each table. Tied tables are one."""
        self._hooks = []
        if tokens:
            inputs, outputs = language.embed_tokens.weight, head.weight
            rows = TokenRows(tokens, inputs, tied=inputs is outputs)
            language.add_module(_ROWS, rows)
            self._tables = {inputs: rows.inputs, outputs: rows.outputs}
            self._hooks = [
                language.embed_tokens.register_forward_hook(rows.embed),
                head.register_forward_hook(rows.logits),
            ]

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for name, parameter in self._language.named_parameters() if "lora_" in name]

    @torch.no_grad()
    def merge(self) -> None:
        """Adds what was learnt to the weights, and leaves the backbone with its own modules."""
        self._peft.merge_and_unload()
        if self._tables:
            for table, change in self._tables.items():
                table.index_add_(0, getattr(self._language, _ROWS).ids, change)
            for hook in self._hooks:
                hook.remove()
            delattr(self._language, _ROWS)

    @contextmanager
    def merged(self) -> Iterator[None]:
        """Gives the backbone the `state_dict` that `merge` would, with the changed weights on the host.

        No weight is written to, so that training goes on from the same bits. The backbone must not be run meanwhile.
        """
        from peft.tuners.lora import LoraLayer

        language = self._language
        with ExitStack() as undo, torch.no_grad():

            def replace(weight: Tensor, data: Tensor) -> None:
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = data

            layers: dict[str, Any] = dict(language.named_modules())
            for name, layer in layers.items():
                if isinstance(layer, LoraLayer):
                    linear = layer.get_base_layer()
                    replace(linear.weight, linear.weight.cpu() + layer.get_delta_weight("default").cpu())
                    undo.callback(language.set_submodule, name, layer)
                    language.set_submodule(name, linear)
            if self._tables:
                for table, change in self._tables.items():
                    replace(table, table.cpu().index_add(0, layers[_ROWS].ids.cpu(), change.cpu()))
                undo.callback(language.add_module, _ROWS, layers[_ROWS])
                delattr(language, _ROWS)
            yield
