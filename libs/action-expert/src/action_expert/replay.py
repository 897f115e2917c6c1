"""CUDA graphs. For one observation, launching the kernels would take several times longer than running them."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

_MOST_GRAPHS = 16

_Captured = tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]


class Graphed:
    """A function from tensors on a CUDA `device` to one tensor, captured once for each set of shapes and dtypes.

    The function must not wait for the device, and any other tensor that it reads must stay where it is.
    Results carry no gradient. It serves one thread at a time.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        if device.type != "cuda":
            raise ValueError(f"a CUDA graph cannot run on {device}: call the function itself")
        self._function = function  # A graph holds no reference to the weights that it reads.
        self._stream = torch.cuda.Stream(device)
        # Graphs run one at a time and their results are copied out, so they can share working memory.
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, _Captured] = {}

    @torch.no_grad()
    def __call__(self, *arguments: Tensor) -> Tensor:
        key = tuple((argument.shape, argument.dtype) for argument in arguments)
        with torch.cuda.device(self._stream.device):
            captured = self._graphs.pop(key) if key in self._graphs else self._capture(arguments)
            self._graphs[key] = captured  # Reinserted, so that the first key is the one unused for longest.
            if len(self._graphs) > _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            graph, inputs, output = captured
            for static, argument in zip(inputs, arguments, strict=True):
                static.copy_(argument)
            graph.replay()
            return output.clone()

    def _capture(self, arguments: tuple[Tensor, ...]) -> _Captured:
        inputs, graph = [argument.clone() for argument in arguments], torch.cuda.CUDAGraph()
        # Compilation, autotuning and cuBLAS's set-up must be over before the capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        # By default, any other thread's use of CUDA during the capture would be an error.
        with torch.cuda.graph(graph, self._pool, stream=self._stream, capture_error_mode="thread_local"):
            output = self._function(*inputs)
        return graph, inputs, output
