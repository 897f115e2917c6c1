"""The optimiser and its state."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from thinkworld_trainer.machine import Machine
from thinkworld_trainer.muon import Muon, hidden_matrices
from thinkworld_trainer.settings import Settings

Parts = Sequence[tuple[Sequence[nn.Parameter], float]]
"""Trainable parameters, with the peak learning rate of each set."""

Pieces = list[tuple[int, slice]]
"""What an optimiser's tensor holds, end to end: stretches of flattened parameters, named by their places."""


class OptimizerConfig(Settings):
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.95, ge=0, lt=1)
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    """On matrices; biases and norms do not decay."""
    max_gradient_norm: PositiveFloat = 1.0
    muon: bool = False
    """Muon for the linear layers, with `beta1` as its momentum. The paper uses AdamW throughout."""


class Engine:
    """Updates the parts. Several ranks add up their gradients, and each keeps the optimiser's whole state."""

    sharded = False
    """Whether each rank has its own share of the optimiser's state."""

    def __init__(self, model: nn.Module, parts: Parts, config: OptimizerConfig, machine: Machine) -> None:
        self.config, self.machine = config, machine
        self.parameters = [parameter for parameters, _ in parts for parameter in parameters]
        self.pieces: dict[Tensor, Pieces] = {
            parameter: [(place, slice(0, parameter.numel()))]
            for place, parameter in enumerate(self.parameters)
        }
        matrices = hidden_matrices(model) if config.muon else set()
        self.optimizers: list[torch.optim.Optimizer] = []
        if groups := self._groups(parts, set(self.parameters) - matrices):
            betas = config.beta1, config.beta2
            self.optimizers.append(torch.optim.AdamW(groups, betas=betas, eps=config.epsilon, fused=True))
        if groups := self._groups(parts, matrices):
            self.optimizers.append(
                Muon(groups, config.beta1, torch.bfloat16 if machine.bf16 else torch.float32)
            )

    def backward(self, loss: Tensor, last: bool) -> None:
        """Adds the gradient of one micro-batch's share of the loss. `last` marks a step's final one."""
        if loss.requires_grad:
            loss.backward()

    def step(self, rate: float) -> float:
        """Updates at `rate` times the peak learning rates, and returns the gradient's norm."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group["peak"]
        return self._update()

    def close(self) -> None:
        """Lets go of the model."""

    def state(self) -> dict[str, Tensor]:
        """Flat moments by parameter. The ranks' shares of one follow each other, so any others can resume."""
        state = {}
        for optimizer, held, names in self._held():
            sizes = [part.stop - part.start for _, part in self.pieces[held]]
            for name in names:
                shares = optimizer.state[held][name].flatten()[: sum(sizes)].split(sizes)
                for (place, _), share in zip(self.pieces[held], shares, strict=False):
                    state[f"{place}.{name}"] = share
        return state

    def restore(self, read: Callable[[str], Tensor], step: int) -> None:
        """Continues after `step` steps, from the weights as they are and the whole moments that `read` gives."""
        for optimizer, held, names in self._held():
            state = optimizer.state[held]
            state["step"] = torch.tensor(float(step), device=held.device)
            for name in names:
                pieces = [read(f"{place}.{name}")[part] for place, part in self.pieces[held]]
                flat = torch.cat([torch.empty(0), *pieces])
                state[name] = F.pad(flat, (0, held.numel() - len(flat))).view(held.shape).to(held.device)

    def _update(self) -> float:
        gradients = self._fill_gradients()
        if self.machine.ranks > 1:
            for reduction in [distributed.all_reduce(gradient, async_op=True) for gradient in gradients]:
                reduction.wait()
        norm = nn.utils.clip_grad_norm_(self.parameters, self.config.max_gradient_norm, foreach=True)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return norm.item()

    def _fill_gradients(self) -> list[Tensor]:
        """Whether a part moves, or is sent to the other ranks, must not depend on whether a batch used it."""
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        return gradients

    def _held(self) -> Iterator[tuple[torch.optim.Optimizer, Tensor, tuple[str, ...]]]:
        """Each tensor that an optimiser updates, with the names of its moments."""
        for optimizer in self.optimizers:
            names = ("momentum",) if isinstance(optimizer, Muon) else ("exp_avg", "exp_avg_sq")
            yield from (
                (optimizer, held, names) for group in optimizer.param_groups for held in group["params"]
            )

    def _groups(self, parts: Parts, among: Collection[Tensor]) -> list[dict[str, Any]]:
        return [
            {"params": chosen, "lr": rate, "peak": rate, "weight_decay": self.config.weight_decay * decays}
            for parameters, rate in parts
            for decays in (True, False)
            if (chosen := [p for p in parameters if p in among and (p.ndim > 1) == decays])
        ]
