"""Two real CPU ranks against one process. Run as a script under torchrun, this file is those ranks."""

import json
import runpy
import signal
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import torch

from thinkworld_trainer.engine import MachineConfig, Stopped, loop, open_machine

pytestmark = [
    pytest.mark.distributed,
    pytest.mark.skipif(
        not find_spec("deepspeed"), reason="the trainer's `distributed` extra is not installed"
    ),
]

Workbench = runpy.run_path(str(Path(__file__).parents[1] / "trainer" / "workbench.py"))["Workbench"]
STAGES = ("vlm_sft", "action_sft", "rl", "post_train")
# With the usual epsilon, AdamW turns the rounding error of a gradient that is 0 into a full step.
COMMON = ("optimizer.epsilon=1e-3", "vlm_sft.steps=6", "post_train.steps=6")
ACCUMULATE = "machine.micro_batch=1"
RUNS = {
    "zero1": (),
    "zero2": ("machine.zero_stage=2", "machine.activation_checkpointing=true"),
    "lora": (
        *("machine.zero_stage=2", "post_train.lora_rank=2", "post_train.lora_tokens=true"),
        *("vlm_sft.steps=0", "rl.steps=0", "keep_best=true", "post_train.keep_every=3"),
    ),
    "muon": ("optimizer.muon=true",),
}


def train(bench, name, run, *settings):
    return bench.train("onward", bench.folder / name, *COMMON, *RUNS[run], *settings)


def stopped(bench, name, run, *settings, signalled=True):
    """Trains two steps, and says whether there was more to do."""
    take_step, steps = loop.take_step, count(1)

    def step(*given):
        if next(steps) == 2 and signalled:
            signal.raise_signal(signal.SIGTERM)
        return take_step(*given)

    try:
        with mock.patch.object(loop, "take_step", step):
            train(bench, name, run, *settings)
    except Stopped:
        return True
    return False


def ranks(bench, machine):
    """Everything that needs the launch. What only a rank can see goes to a file for the tests."""
    notes = {"kinds": [], "engines": {}, "dtypes": set()}
    take_step = loop.take_step

    def watched(stage, data, optimizer):
        batches = data.streams["main"]
        text, video = (all(map(test, batches)) for test in (is_question, is_video))
        notes["kinds"].append([stage.name, "questions" if text else "video" if video else "other"])
        metrics = take_step(stage, data, optimizer)
        states = [state for inner in optimizer._optimizers for state in inner.state.values()]
        held = sum(state.get("exp_avg", state.get("momentum")).numel() for state in states)
        notes["engines"][run] = held / sum(weight.numel() for weight in optimizer.parameters)
        return metrics

    def in_bf16(stage, data, optimizer):
        model = stage.model
        parts = {"vlm": model.backbone.language.layers[0].mlp.up_proj, "expert": model.expert.output}
        hooks = [
            part.register_forward_hook(lambda _, __, y, name=name: notes["dtypes"].add(f"{name} {y.dtype}"))
            for name, part in parts.items()
        ]
        metrics = take_step(stage, data, optimizer)
        for hook in hooks:
            hook.remove()
        notes["dtypes"] |= {
            f"stored {t.dtype}" for t in [*model.parameters(), *dict(optimizer.moments()).values()]
        }
        return metrics

    for run in RUNS:
        with mock.patch.object(loop, "take_step", watched):
            train(bench, run, run, ACCUMULATE)
    for run in ("zero1", "lora", "muon"):
        while stopped(bench, f"{run}-resumed", run, ACCUMULATE, signalled=not machine.is_main):
            pass
    train(bench, "begun-alone", "zero2", ACCUMULATE)
    stopped(bench, "ended-alone", "zero1", ACCUMULATE)
    with mock.patch.object(loop, "take_step", in_bf16):
        bench.train("onward", bench.folder / "bf16", *bench.only("post_train"), "machine.precision=bf16")
    try:
        train(bench, "zero1", "zero1", "seed=1")
    except ValueError as error:
        notes["refusal"] = str(error)
    (bench.folder / f"rank{machine.rank}.json").write_text(json.dumps(notes, default=sorted))


def is_question(batch):
    return not batch.futures and not batch.action_mask.any()


def is_video(batch):
    return bool(batch.futures) and not batch.turns.supervised.any() and not batch.action_mask.any()


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THINKWORLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        bench = Workbench.build(tmp_path_factory.mktemp("bench"))
        stopped(bench, "begun-alone", "zero2")
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", __file__, str(bench.folder)]
        done = subprocess.run(launch, capture_output=True, text=True, timeout=900, check=False)
        if done.returncode:
            pytest.fail(done.stderr[max(0, done.stderr.find("Traceback")) :], pytrace=False)
        yield bench


@pytest.fixture(scope="module")
def alone(bench):
    return cache(lambda run: train(bench, f"{run}-alone", run))


@pytest.fixture(scope="module")
def notes(bench):
    return [json.loads((bench.folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def assert_matches(bench, out, expected, tolerance=1e-3):
    """The same metrics at every step, and after every stage the same move of every part.

    RL sets the tolerance: it divides by the spread of rewards, which magnifies their rounding.
    """
    for ours, theirs in zip(bench.metrics(out), bench.metrics(expected), strict=True):
        assert ours.pop("stage") == theirs.pop("stage")
        assert ours == pytest.approx(theirs, rel=tolerance, abs=1e-4)
    before = dict.fromkeys((out, expected), bench.weights(bench.trained))
    for stage in [
        *(f"stages/{name}" for name in STAGES if (expected / "stages" / name).exists()),
        "checkpoint",
    ]:
        after = {run: bench.weights(run / stage) for run in before}
        for part in ("backbone", "expert", "future_head"):
            names = [name for name in after[out] if name.startswith(part)]
            ours, theirs = (torch.cat([(after[r][n] - before[r][n]).ravel() for n in names]) for r in before)
            assert (ours - theirs).norm() <= tolerance * theirs.norm(), (stage, part)
        before = after


@pytest.mark.parametrize("run", RUNS)
def test_two_ranks_that_accumulate_match_one_process(bench, alone, run):
    assert_matches(bench, bench.folder / run, alone(run))


def test_those_runs_had_ranks_with_only_questions_or_only_video(notes):
    steps = [
        (stage, {own, other}) for (stage, own), (_, other) in zip(*(n["kinds"] for n in notes), strict=True)
    ]
    for stage, kind in (("vlm_sft", "questions"), ("vlm_sft", "video"), ("post_train", "video")):
        assert (stage, {kind, "other"}) in steps


def test_rl_standardises_over_both_ranks(bench, alone):
    # Over one rank's 8 candidates rather than all 16, the advantages and so the gradient would be 3% smaller.
    ours, theirs = (
        [x for x in bench.metrics(run) if x["stage"] == "rl"]
        for run in (bench.folder / "zero1", alone("zero1"))
    )
    assert max(line["flat_share"] for line in ours) < 1
    assert [x["gradient_norm"] for x in ours] == pytest.approx([x["gradient_norm"] for x in theirs], rel=1e-3)


def test_zero_divides_the_moments_and_muon_keeps_them_whole(notes):
    for rank in notes:
        assert rank["engines"] == pytest.approx(
            {"zero1": 0.5, "zero2": 0.5, "lora": 0.5, "muon": 1}, abs=0.01
        )


@pytest.mark.parametrize("run", ["zero1", "lora", "muon"])
def test_a_signal_to_one_rank_stops_both_and_they_resume_exactly(bench, run):
    bench.assert_same_run(bench.folder / f"{run}-resumed", bench.folder / run)


def test_two_ranks_keep_the_same_models_whether_or_not_they_were_stopped(bench):
    for kept in ("best", "checkpoints/post_train-3"):
        ours, theirs = (bench.weights(bench.folder / run / kept) for run in ("lora", "lora-resumed"))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_run_goes_on_with_another_number_of_ranks(bench, alone):
    assert_matches(bench, bench.folder / "begun-alone", alone("zero2"))
    assert (bench.folder / "ended-alone/snapshots/vlm_sft/2/optimizer-1.safetensors").exists()
    assert_matches(bench, train(bench, "ended-alone", "zero1"), alone("zero1"))


def test_only_the_vlms_arithmetic_is_bf16(notes):
    for rank in notes:
        assert rank["dtypes"] == ["expert torch.float32", "stored torch.float32", "vlm torch.bfloat16"]


def test_the_main_ranks_refusal_reaches_the_other(notes):
    assert all("different recipe (seed was 42, now 1)" in rank["refusal"] for rank in notes)


if __name__ == "__main__":
    with open_machine(MachineConfig()) as joined:
        ranks(Workbench(Path(sys.argv[1])), joined)
