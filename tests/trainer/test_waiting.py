"""A step never waits for the device. Fake tensors have no values, so any read of one raises."""

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from thinkworld_policy.model.generation import decode
from thinkworld_policy.processing.batch import map_tensors
from thinkworld_trainer.engine.loop import take_step
from thinkworld_trainer.stages import rl


def without_values():
    return FakeTensorMode(allow_non_fake_inputs=True)


def test_the_trace_would_notice_a_read():
    with without_values(), pytest.raises(DataDependentOutputException):
        bool(torch.ones(2).any())


@pytest.mark.parametrize("stage", ["vlm_sft", "action_sft", "post_train", "distil"])
def test_a_supervised_step_reads_no_value(prepare, stage):
    run = prepare(stage, f"{stage}.steps=2", f"{stage}.batch=6", "machine.micro_batch=auto")
    # Each pass takes long on fake tensors, and ten would show no more than three.
    run.model.expert.config = run.model.expert.config.model_copy(update={"euler_steps": 3})
    batches, _ = run.batches(1), run.stage.target.encoder
    with without_values():
        take_step(run.stage, batches, run.optimizer)


def test_rl_reads_no_value_in_a_decoding_step_or_once_it_has_its_advantages(prepare, monkeypatch):
    run, recorded = prepare("rl"), {}

    def record(name):
        function = getattr(rl, name)
        monkeypatch.setattr(rl, name, lambda *a, **k: recorded.setdefault(name, function(*a, **k)))

    record("roll_out")
    record("advantages")
    batches = run.batches(0)
    assert len(batches.streams["main"]) == 1
    list(run.stage.losses(batches))
    for name, result in recorded.items():
        monkeypatch.setattr(rl, name, lambda *_, result=result, **__: result)
    recorded["roll_out"].scored = False
    with without_values() as mode:
        take_step(run.stage, batches, run.optimizer)
        with torch.no_grad():
            prompts = map_tensors(batches.streams["main"][0].prompts, mode.from_tensor)
            cache = run.model.prefill(prompts).resized(prompts.mask.shape[1] + 8, groups=2)
            token = torch.zeros_like(cache.next_position)
            decode(run.model, cache, token, token == 0, prompts.mask.shape[1] + torch.arange(2))
