"""DeepSpeed ZeRO, which shards AdamW's state among the ranks and, at stage 2, the gradients too."""

import gc
import logging
import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from thinkworld_trainer.engine.config import OptimizerConfig
from thinkworld_trainer.engine.faults import InputError
from thinkworld_trainer.engine.machine import Machine
from thinkworld_trainer.engine.objective import ParameterGroup
from thinkworld_trainer.engine.optimizer import Optimizer

_BUCKET = 100_000_000
"""The most numbers that the ranks exchange at a time."""


def uses_zero(config: OptimizerConfig, machine: Machine) -> bool:
    """Whether the optimiser is sharded. Muon is not: it needs whole matrices, which flat shards cut through."""
    if machine.world_size == 1 or config.muon:
        return False
    if not find_spec("deepspeed"):
        raise InputError(
            "Training on several ranks needs DeepSpeed: run `uv sync --all-packages --extra distributed`,"
            " or `pip install deepspeed`."
        )
    return True


class ZeroOptimizer(Optimizer):
    """DeepSpeed is given the trainable FP32 weights and no precision of its own, so the model's autocast stands."""

    def __init__(
        self, model: nn.Module, groups: Sequence[ParameterGroup], config: OptimizerConfig, machine: Machine
    ) -> None:
        super().__init__(model, groups, config, machine)
        settings = {
            "train_micro_batch_size_per_gpu": 1,  # Required, though only its own loader reads it.
            "gradient_clipping": config.max_gradient_norm,
            "communication_data_type": "fp32",
            "zero_optimization": {
                "stage": machine.config.zero_stage,
                "reduce_bucket_size": min(_BUCKET, sum(parameter.numel() for parameter in self.parameters)),
                "contiguous_gradients": machine.config.zero_stage == 2,
                "overlap_comm": False,
            },
        }
        (adamw,) = self._optimizers
        self._deepspeed = _import_deepspeed(machine)
        trained = nn.ParameterList(self.parameters)
        self._engine, *_ = self._deepspeed.initialize(model=trained, optimizer=adamw, config=settings)
        # DeepSpeed's getters find only the moments that exist when its first group has been stepped.
        for shard in (shard for group in adamw.param_groups for shard in group["params"]):
            moments = {name: torch.zeros_like(shard) for name in ("exp_avg", "exp_avg_sq")}
            adamw.state[shard] = {"step": shard.new_zeros(()), **moments}

    def backward(self, loss: Tensor, last: bool) -> None:
        # DeepSpeed averages over the ranks, and the losses are parts of a sum.
        loss = loss.requires_grad_() * self.machine.world_size
        if self.machine.config.zero_stage == 2:
            gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            loss = _InOrder.apply(list(gradients), *self.parameters)
            del gradients
        elif last:
            self._fill_gradients()
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss)

    def close(self) -> None:
        self._engine.destroy()
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()  # It was a view of DeepSpeed's flat buffer.
        del self._engine, self._optimizers, self._schedulers
        gc.collect()  # DeepSpeed's objects refer to each other, and would keep their memory from the next stage.

    def _update(self) -> Tensor:
        self._engine.step()
        return torch.as_tensor(self._engine.get_global_grad_norm(), device=self.machine.device)

    def _get_moment(self, parameter: nn.Parameter, name: str) -> Tensor:
        return self._deepspeed.utils.safe_get_full_optimizer_state(parameter, name)

    def _set_moment(self, parameter: nn.Parameter, name: str, value: Tensor) -> None:
        self._deepspeed.utils.safe_set_full_optimizer_state(parameter, value, name)

    def _set_weight(self, parameter: nn.Parameter, value: Tensor) -> None:
        super()._set_weight(parameter, value)
        self._deepspeed.utils.safe_set_full_fp32_param(parameter, value)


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


def _import_deepspeed(machine: Machine) -> Any:
    os.environ["DS_ACCELERATOR"] = machine.device.type
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    if machine.device.type == "cpu":
        # Told that no op can be built, it uses gloo as it is rather than compile a shared-memory all-reduce.
        deepspeed.ops.__compatible_ops__ = {}
    return deepspeed
