"""DeepSpeed ZeRO, which divides AdamW's state among the ranks and, at stage 2, the gradients too."""

import gc
import logging
import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from thinkworld_episodes import InputError
from thinkworld_trainer.engine import Engine, OptimizerConfig, Parts, Pieces
from thinkworld_trainer.machine import Machine

_BUCKET = 100_000_000
"""The most numbers that the ranks exchange at a time."""


def uses_zero(config: OptimizerConfig, machine: Machine) -> bool:
    """Muon needs whole matrices, which ZeRO's flat shares cut through."""
    if machine.ranks == 1 or config.muon:
        return False
    if not find_spec("deepspeed"):
        raise InputError(
            "Training on several ranks needs DeepSpeed: run `uv sync --all-packages --extra distributed`,"
            " or `pip install deepspeed`."
        )
    return True


class ZeroEngine(Engine):
    """DeepSpeed is given the trainable FP32 weights and no precision of its own, so the model's autocast stands."""

    sharded = True

    def __init__(self, model: nn.Module, parts: Parts, config: OptimizerConfig, machine: Machine) -> None:
        super().__init__(model, parts, config, machine)
        (optimizer,) = self.optimizers
        members = [[self.pieces[p][0][0] for p in group["params"]] for group in optimizer.param_groups]
        bucket = min(_BUCKET, sum(parameter.numel() for parameter in self.parameters))
        settings = {
            "train_micro_batch_size_per_gpu": machine.config.micro_batch,
            "gradient_clipping": config.max_gradient_norm,
            "communication_data_type": "fp32",
            "zero_optimization": {
                "stage": machine.config.zero_stage,
                "reduce_bucket_size": bucket,
                "contiguous_gradients": machine.config.zero_stage == 2,
                "overlap_comm": False,
            },
        }
        self._zero = _deepspeed(machine).initialize(
            model=nn.ParameterList(self.parameters), optimizer=optimizer, config=settings
        )[0]
        # In place of each group's parameters the optimiser now has this rank's share of their concatenation.
        shares = [group["params"][0] for group in optimizer.param_groups]
        self.pieces = {
            share: self._pieces(share, places) for share, places in zip(shares, members, strict=True)
        }

    def backward(self, loss: Tensor, last: bool) -> None:
        # DeepSpeed averages over the ranks, and the shares are parts of a sum.
        loss = loss.requires_grad_() * self.machine.ranks
        if self.machine.config.zero_stage == 2:
            gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            loss = _InOrder.apply(list(gradients), *self.parameters)
            del gradients
        elif last:
            self._fill_gradients()
        self._zero.set_gradient_accumulation_boundary(last)
        self._zero.backward(loss)

    def restore(self, read: Callable[[str], Tensor], step: int) -> None:
        super().restore(read, step)
        self._zero.optimizer.refresh_fp32_params()

    def close(self) -> None:
        self._zero.destroy()
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()  # It was a view of DeepSpeed's flat buffer.
        del self._zero, self.optimizers, self.pieces
        gc.collect()  # DeepSpeed's objects refer to each other, and would keep their memory from the next stage.

    def _update(self) -> float:
        self._zero.step()
        return float(self._zero.get_global_grad_norm())

    def _pieces(self, share: Tensor, places: list[int]) -> Pieces:
        pieces, start = [], self.machine.rank * len(share)
        for place in places:
            size = self.parameters[place].numel()
            part = slice(max(0, start), min(size, start + len(share)))
            if part.start < part.stop:
                pieces.append((place, part))
            start -= size
        return pieces


class _InOrder(torch.autograd.Function):
    """A stand-in loss that hands every parameter its gradient, in one order whatever the batch was.

    ZeRO-2 exchanges gradients in the order that they arrive. A rank with only questions or only video has another
    graph than its fellows, and would otherwise add one parameter's gradient to another's.
    """

    @staticmethod
    def forward(context: Any, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        context.gradients = gradients
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None, *context.gradients)
        context.gradients.clear()
        return gradients


def _deepspeed(machine: Machine) -> Any:
    os.environ["DS_ACCELERATOR"] = machine.device.type
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    if machine.device.type == "cpu":
        # Told that no op can be built, it uses gloo as it is rather than compile a shared-memory all-reduce.
        deepspeed.ops.__compatible_ops__ = {}
    return deepspeed
