from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from action_expert import Graphed

CUDA = torch.device("cuda")


class Recording(TorchDispatchMode):
    """A CUDA graph's stand-in: it runs the captured operators again on the same memory, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args, operator(*args)))
        return self.calls[-1][2]

    def replay(self):
        for operator, args, result in self.calls:
            result.copy_(operator(*args))


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    for name in ("Stream", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, pool, **options: graph)


def test_a_replay_reads_new_arguments_and_leaves_earlier_results_alone():
    function = Mock(side_effect=lambda x, y: x * y + x)
    graphed = Graphed(function, CUDA)
    first = graphed(torch.tensor([1, 2]), torch.tensor([3, 4]))
    function.reset_mock()
    assert graphed(torch.tensor([5, 6]), torch.tensor([7, 8])).tolist() == [40, 54]
    assert first.tolist() == [4, 10]
    assert not function.called
    assert graphed(torch.tensor([0.5, 1.5]), torch.tensor([1, 1])).tolist() == [1, 3]


def test_the_graph_unused_for_longest_is_dropped():
    function = Mock(side_effect=torch.neg)
    graphed = Graphed(function, CUDA)
    for length in [*range(1, 17), 1, 17]:
        graphed(torch.ones(length))
    function.reset_mock()
    graphed(torch.ones(1))
    assert not function.called
    assert graphed(torch.ones(2)).tolist() == [-1, -1]
    assert function.called


def test_a_cpu_is_refused():
    with pytest.raises(ValueError, match="call the function itself"):
        Graphed(torch.neg, torch.device("cpu"))
