"""The optimiser and its state."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from thinkworld_trainer.muon import Muon, hidden_matrices
from thinkworld_trainer.settings import Settings

Parts = Sequence[tuple[Sequence[nn.Parameter], float]]
"""Trainable parameters, with the peak learning rate of each set."""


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
    """Updates the parts in one process."""

    def __init__(self, model: nn.Module, parts: Parts, config: OptimizerConfig, bf16: bool) -> None:
        self.config = config
        self.parameters = [parameter for parameters, _ in parts for parameter in parameters]
        matrices = hidden_matrices(model) if config.muon else set()
        self.optimizers: list[torch.optim.Optimizer] = []
        if groups := self._groups(parts, set(self.parameters) - matrices):
            betas = config.beta1, config.beta2
            self.optimizers.append(torch.optim.AdamW(groups, betas=betas, eps=config.epsilon, fused=True))
        if groups := self._groups(parts, matrices):
            self.optimizers.append(Muon(groups, config.beta1, torch.bfloat16 if bf16 else torch.float32))

    def backward(self, loss: Tensor, last: bool) -> None:
        """Adds the gradient of one micro-batch's share of the loss. `last` marks a step's final one."""
        if loss.requires_grad:
            loss.backward()

    def step(self, rate: float) -> float:
        """Updates at `rate` times the peak learning rates, and returns the gradient's norm."""
        for parameter in self.parameters:
            # Whether a part moves must not depend on whether this batch happened to use it.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        norm = nn.utils.clip_grad_norm_(self.parameters, self.config.max_gradient_norm, foreach=True)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group["peak"]
            optimizer.step()
            optimizer.zero_grad()
        return norm.item()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{which}.{index}.{name}": value
            for which, optimizer in enumerate(self.optimizers)
            for index, entry in optimizer.state_dict()["state"].items()
            for name, value in entry.items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        moments: list[dict[int, dict[str, Tensor]]] = [{} for _ in self.optimizers]
        for key, value in state.items():
            which, index, name = key.split(".")
            moments[int(which)].setdefault(int(index), {})[name] = value
        for optimizer, saved in zip(self.optimizers, moments, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})

    def _groups(self, parts: Parts, among: Collection[Tensor]) -> list[dict[str, Any]]:
        return [
            {"params": chosen, "lr": rate, "peak": rate, "weight_decay": self.config.weight_decay * decays}
            for parameters, rate in parts
            for decays in (True, False)
            if (chosen := [p for p in parameters if p in among and (p.ndim > 1) == decays])
        ]
