import threading
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from action_expert import Graphed
from thinkworld_policy import Policy
from thinkworld_policy.inference import episode as episodes
from thinkworld_policy.inference.actor import Actor
from thinkworld_policy.serving import RemotePolicy, ServerConfig, run_episode, serve

EXPERT = {"width": 16, "blocks": 2, "heads": 2, "mlp_width": 16, "time_features": 8, "euler_steps": 3}


@pytest.fixture(scope="module")
def model(make_model):
    """Distilled, and with an expert that depends strongly on what it reads."""
    model = make_model(expert=EXPERT)
    with torch.no_grad():
        for weight in model.expert.add_student(1).blocks.parameters():
            weight.mul_(3)
        model.expert.student.modulation.tables.fill_(0.5)
    return model


@pytest.fixture(scope="module")
def stream(make_sample):
    return [make_sample(seed, history=0).observation for seed in range(7)]


def settle(policy):
    if pending := policy._episodes[0].pending:
        pending.result()


def watch(policy, monkeypatch):
    """Returns a list that tells, for each history prefilled, whether that was in the background."""
    passes, prefill = [], policy._actor.prefill_history

    def watched(*arguments):
        passes.append(threading.current_thread().name.startswith("thinkworld-prefetch"))
        return prefill(*arguments)

    monkeypatch.setattr(policy._actor, "prefill_history", watched)
    return passes


@pytest.mark.parametrize("interval", [None, 0.25, 0.5, 0.8])
def test_a_steady_caller_pays_only_for_the_views_and_the_text(model, stream, interval, monkeypatch):
    policy, plain = Policy(model, prefetch=True), Policy(model, prefetch=False)
    passes = watch(policy, monkeypatch)
    for call, observation in enumerate(stream):
        observation = replace(
            observation, time=interval and call * interval, instruction="lift " * (call + 1)
        )
        np.testing.assert_allclose(policy.infer(observation), plain.infer(observation), rtol=1e-5, atol=1e-5)
        settle(policy)
    assert len(passes) >= 3
    assert all(passes)


@pytest.mark.parametrize("served", [False, True])
def test_the_robot_loop_and_the_server_prefetch_by_themselves(model, stream, served, monkeypatch):
    policy = Policy(model, prefetch=True)
    passes, background = watch(policy, monkeypatch), policy._actor.background
    robot = SimpleNamespace(
        action_names=policy.embodiment.action_names,
        observe=iter(stream).__next__,
        act=lambda _: background.submit(Mock()).result(),  # Moving takes as long as the background's work.
    )
    with ExitStack() as stack:
        if served:
            server = stack.enter_context(serve(policy, ServerConfig(port=0)))
            policy = stack.enter_context(RemotePolicy(server.url))
        assert run_episode(policy, robot, max_steps=8, rate=np.inf).calls == 4
    assert passes == [True] * 4


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from([0, 0.1, 0.49, 0.51, 1.3]), st.booleans()), min_size=6, max_size=6))
def test_neither_a_wrong_forecast_nor_the_callers_pace_changes_one_bit(model, stream, calls):
    policy, never, now = Policy(model, prefetch=True), Policy(model, prefetch=True), 0.0
    never._actor.background = Mock()
    for observation, (interval, idle) in zip(stream, calls, strict=False):
        now += interval
        observation = replace(observation, time=now)
        expected = never.infer(observation)
        with torch.autocast("cpu"):  # The background thread does not share its caller's modes.
            np.testing.assert_array_equal(policy.infer(observation), expected)
        if idle:
            settle(policy)


@pytest.mark.parametrize(("idle", "expected"), [(0, [True, False, True]), (5, [True, True, True])])
def test_a_wrong_forecast_pauses_prefetching_only_for_a_caller_that_is_never_idle(
    model, stream, idle, expected, monkeypatch
):
    clock = Mock()
    monkeypatch.setattr(episodes, "time", clock)
    episode, started = Policy(model, prefetch=True)._new_episode(), []
    episode._actor.background = Mock()
    episode.history.remember(replace(stream[0], time=0.0))
    # After 0.0 and 0.4 comes 0.8, with both as history. A call at 0.45 has only the first.
    for call, time in enumerate([0.4, 0.45, 0.5]):
        observation = episode.history.recall(replace(stream[1 + call], time=time))
        episode.history.remember(observation)
        began = call * (1 + idle)
        clock.monotonic.return_value, episode.pending = began + 1, None
        episode.prefetch(observation, began)
        started.append(episode.pending is not None)
    assert started == expected


def test_a_failed_prefetch_is_done_again_by_the_call(model, stream, monkeypatch):
    policy, other = Policy(model, prefetch=True), Policy(model, prefetch=True)
    with monkeypatch.context() as patch:
        patch.setattr(policy._actor, "prefill_history", Mock(side_effect=MemoryError))
        policy.infer(stream[0])
        assert isinstance(policy._episodes[0].pending.exception(), MemoryError)
    other.infer(stream[0])
    np.testing.assert_array_equal(policy.infer(stream[1]), other.infer(stream[1]))


def test_batches_small_models_and_open_prefixes_take_one_pass(model, stream, monkeypatch):
    monkeypatch.setattr(Actor, "prefill_history", Mock(side_effect=AssertionError))
    batched, small = Policy(model, prefetch=True), Policy(model)
    monkeypatch.setattr(model.backbone, "causal_prefix", False)
    bidirectional = Policy(model, prefetch=True)
    for observation in stream[:2]:
        batched.infer_batch([observation] * 2)
        small.infer(observation)
        bidirectional.infer(observation)
    assert not any(policy._episodes[0].pending for policy in (batched, small, bidirectional))


class Recording(TorchDispatchMode):
    """A CUDA graph's stand-in: it runs the captured operators again on the same memory, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        waits = torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero, torch.ops.aten.lift_fresh
        assert operator.overloadpacket not in waits, (
            "a graph cannot wait for the device or copy from the host"
        )
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                old.copy_(new)


@pytest.mark.parametrize("prefetch", [True, False])
def test_the_graphs_of_the_warm_up_serve_a_whole_episode(model, stream, prefetch, monkeypatch):
    for name in ("Stream", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, pool, **options: graph)
    monkeypatch.setattr("gc.collect", Mock())
    prompt = model.manifest.prompt.model_copy(update={"max_tokens": 400})
    monkeypatch.setattr(model, "manifest", model.manifest.model_copy(update={"prompt": prompt}))
    plain = Policy(model)
    monkeypatch.setattr(Actor, "_replayed", lambda _, function: Graphed(function, torch.device("cuda")))
    policy = Policy(model, prefetch=prefetch)
    policy._actor.graphs = True
    # In inference mode, operators would reach the stand-in before they are broken down into views and kernels.
    monkeypatch.setattr(torch, "inference_mode", nullcontext)
    policy.warm_up(stream[0])
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)

    remaining = [[110, 0.25], [120, 0.5], [130, 0.75]]
    for call, observation in enumerate(stream):
        observation = replace(observation, instruction="z " * 70) if call == 3 else observation
        chunking = {"remaining": remaining, "committed": 1} if call % 2 else {}
        expected = plain.infer(observation, **chunking)
        np.testing.assert_allclose(policy.infer(observation, **chunking), expected, rtol=1e-5, atol=1e-5)
        settle(policy)


@pytest.mark.parametrize("prefetch", [False, True])
def test_acting_runs_no_layer_beyond_those_that_the_expert_reads(make_model, stream, prefetch, monkeypatch):
    def actions():
        policy = Policy(model, prefetch=prefetch)
        return [policy.infer(observation) for observation in stream[:3]]

    model, calls = make_model(expert=EXPERT | {"layer_map": (0, 0)}), []
    model.backbone.language.layers[-1].self_attn.v_proj.register_forward_hook(lambda *_: calls.append(1))
    short = actions()
    assert not calls
    monkeypatch.setattr(type(model), "acting_depth", None)
    np.testing.assert_array_equal(short, actions())
    assert calls
