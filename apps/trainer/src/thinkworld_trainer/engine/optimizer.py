"""AdamW and Muon behind one interface, with gradient clipping, a schedule, and state that can be restored."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim.lr_scheduler import LambdaLR

from thinkworld_trainer.engine.config import OptimizerConfig
from thinkworld_trainer.engine.machine import Machine
from thinkworld_trainer.engine.muon import Muon, hidden_matrices
from thinkworld_trainer.engine.objective import ParameterGroup


class Optimizer:
    """Updates parameter groups. Several ranks add up their gradients, and each keeps the whole state."""

    def __init__(
        self, model: nn.Module, groups: Sequence[ParameterGroup], config: OptimizerConfig, machine: Machine
    ) -> None:
        self.config, self.machine = config, machine
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self._matrices = hidden_matrices(model) if config.muon else set()
        self._optimizers: list[torch.optim.Optimizer] = []
        self._schedulers: list[LambdaLR] = []
        if for_adamw := self._torch_groups(groups, set[Tensor](self.parameters) - self._matrices):
            betas = config.beta1, config.beta2
            self._optimizers.append(torch.optim.AdamW(for_adamw, betas=betas, eps=config.epsilon, fused=True))
        if for_muon := self._torch_groups(groups, self._matrices):
            dtype = torch.bfloat16 if machine.bf16 else torch.float32
            self._optimizers.append(Muon(for_muon, config.beta1, dtype))

    def schedule(self, lr_scale: Callable[[int], float]) -> None:
        """Scales the learning rates by `lr_scale(n)` in the `n`-th step from now, counted from 0."""
        self._schedulers = [LambdaLR(optimizer, lr_scale) for optimizer in self._optimizers]

    def backward(self, loss: Tensor, last: bool) -> None:
        """Accumulates the gradient of one micro-batch's loss. `last` marks a step's final one."""
        if loss.requires_grad:
            loss.backward()

    def step(self) -> Tensor:
        """Updates the parameters, and returns the gradient's norm before clipping."""
        norm = self._update()
        for scheduler in self._schedulers:
            scheduler.step()
        return norm

    def moments(self) -> Iterator[tuple[str, Tensor]]:
        """Yields each parameter's moments, whole, under the key `INDEX.NAME`. All ranks must call it."""
        for key, parameter, name in self._moment_names():
            yield key, self._get_moment(parameter, name)

    @torch.no_grad()
    def restore(self, read: Callable[[str], Tensor], steps: int) -> None:
        """Sets the state after `steps` updates. `read` gives a weight by `INDEX`, and a moment by its key."""
        # A step on no gradient makes torch and DeepSpeed allocate their state, which is then overwritten.
        with torch.enable_grad():
            self.backward(torch.zeros((), device=self.machine.device), last=True)
        self._update()
        for index, parameter in enumerate(self.parameters):
            self._set_weight(parameter, read(str(index)).view_as(parameter))
        for key, parameter, name in self._moment_names():
            self._set_moment(parameter, name, read(key).view_as(parameter))
        for optimizer in self._optimizers:
            for state in optimizer.state.values():
                if "step" in state:
                    state["step"].fill_(steps)

    def close(self) -> None:
        """Lets go of the model."""

    def _update(self) -> Tensor:
        gradients = self._fill_gradients()
        if self.machine.world_size > 1:
            for reduction in [distributed.all_reduce(gradient, async_op=True) for gradient in gradients]:
                reduction.wait()
        norm = nn.utils.clip_grad_norm_(self.parameters, self.config.max_gradient_norm, foreach=True)
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return norm

    def _fill_gradients(self) -> list[Tensor]:
        """Whether a parameter moves, or is sent to the other ranks, must not depend on whether a batch used it."""
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        return gradients

    def _moment_names(self) -> Iterator[tuple[str, nn.Parameter, str]]:
        for index, parameter in enumerate(self.parameters):
            for name in ("momentum",) if parameter in self._matrices else ("exp_avg", "exp_avg_sq"):
                yield f"{index}.{name}", parameter, name

    def _get_moment(self, parameter: nn.Parameter, name: str) -> Tensor:
        return next(own.state[parameter][name] for own in self._optimizers if parameter in own.state)

    def _set_moment(self, parameter: nn.Parameter, name: str, value: Tensor) -> None:
        self._get_moment(parameter, name).copy_(value)

    def _set_weight(self, parameter: nn.Parameter, value: Tensor) -> None:
        parameter.copy_(value)

    def _torch_groups(self, groups: Sequence[ParameterGroup], among: set[Tensor]) -> list[dict[str, Any]]:
        """Splits each group into its matrices, which decay, and the rest."""
        return [
            {"params": chosen, "lr": learning_rate, "weight_decay": decay}
            for parameters, learning_rate in groups
            for is_matrix, decay in ((True, self.config.weight_decay), (False, 0.0))
            if (chosen := [p for p in parameters if p in among and (p.ndim > 1) == is_matrix])
        ]
