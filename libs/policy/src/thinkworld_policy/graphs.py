"""CUDA graphs. For one observation, launching the kernels would take several times longer than running them."""

from collections.abc import Callable

import torch
from torch import Tensor

_MOST_GRAPHS = 16


class Graphed:
    """A function of CUDA tensors, captured once for each set of shapes and replayed from then on."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._stream = torch.cuda.Stream()
        # Graphs run one at a time and their results are copied out, so they can share working memory.
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, *arguments: Tensor) -> Tensor:
        shapes = tuple(argument.shape for argument in arguments)
        captured = self._graphs.pop(shapes) if shapes in self._graphs else self._capture(arguments)
        self._graphs[shapes] = captured  # Reinserted, so that the first key is the one unused for longest.
        graph, inputs, output = captured
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        for static, argument in zip(inputs, arguments, strict=True):
            static.copy_(argument)
        graph.replay()
        return output.clone()

    def _capture(self, arguments: tuple[Tensor, ...]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        inputs, graph = [argument.clone() for argument in arguments], torch.cuda.CUDAGraph()
        # Compilation, autotuning and cuBLAS's set-up must be over before the capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        with torch.cuda.graph(graph, self._pool, stream=self._stream):
            output = self._function(*inputs)
        return graph, inputs, output
