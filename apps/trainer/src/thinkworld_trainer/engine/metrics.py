"""Brings a step's metrics to the host without making the host wait for the device."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from thinkworld_trainer.engine.machine import Machine


class PendingMetrics:
    """Starts copying the metrics of a step's micro-batches. `read` waits for that copy alone."""

    def __init__(self, parts: Iterable[Mapping[str, Tensor | float]], machine: Machine) -> None:
        items = [item for part in parts for item in part.items()]
        tensors = [value.detach().float() for _, value in items if isinstance(value, Tensor)]
        self._machine = machine
        self._names = [name for name, value in items if isinstance(value, Tensor)]
        self._numbers = [(name, value) for name, value in items if not isinstance(value, Tensor)]
        self._values = torch.stack(tensors).to("cpu", non_blocking=True) if tensors else torch.zeros(0)
        self._copied = torch.cuda.current_stream().record_event() if machine.device.type == "cuda" else None

    def read(self) -> dict[str, float]:
        """Returns the metrics combined over micro-batches and ranks. All ranks must call it."""
        if self._copied:
            self._copied.synchronize()
        own = _combine([*zip(self._names, self._values.tolist(), strict=True), *self._numbers])
        return _combine(item for rank in self._machine.gather(own) for item in rank.items())


def _combine(items: Iterable[tuple[str, float]]) -> dict[str, float]:
    columns: dict[str, list[float]] = {}
    for name, value in items:
        columns.setdefault(name, []).append(float(value))
    return {name: max(values) if name.endswith("_gap") else sum(values) for name, values in columns.items()}
