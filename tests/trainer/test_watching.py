import json
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from thinkworld_trainer.engine import Logger, Machine, MachineConfig


@pytest.fixture
def wandb(monkeypatch):
    module = mock.MagicMock(__spec__=ModuleSpec("wandb", None), Error=type("Error", (Exception,), {}))
    module.init.return_value.__exit__.return_value = False
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


def logger(folder, **settings):
    return Logger(folder, Machine(MachineConfig(**settings), None))


def curve(folder, stage, name):
    return [
        (e.step, e.value)
        for e in EventAccumulator(str(folder / "tensorboard" / stage)).Reload().Scalars(name)
    ]


def test_every_step_reaches_the_file_tensorboard_and_wandb(bench, tmp_path, wandb):
    bench.train("onward", tmp_path, "machine.wandb_project=robots", "vlm_sft.validate_every=3")
    lines = bench.metrics(tmp_path)
    counts = {"vlm_sft": 4, "action_sft": 4, "rl": 3, "post_train": 4}
    assert [(x["stage"], x["step"]) for x in lines] == [
        (s, i + 1) for s, n in counts.items() for i in range(n)
    ]
    validated = [(line["stage"], line["step"]) for line in lines if "validation_loss" in line]
    assert validated == [("vlm_sft", 3), *counts.items()]
    rl = [line for line in lines if line["stage"] == "rl"]
    assert rl[0].keys() >= {"reward", "kl", "clipped_share", "malformed_share", "flat_share", "sampler_gap"}
    assert rl[0]["kl"] < 1e-9 < rl[-1]["kl"] and "validation_reward" in rl[-1]
    assert curve(tmp_path, "rl", "reward") == [(line["step"], pytest.approx(line["reward"])) for line in rl]

    starts, remote = [call.kwargs for call in wandb.init.call_args_list], wandb.init.return_value
    assert [(start["project"], start["name"]) for start in starts] == [("robots", stage) for stage in counts]
    assert starts[0]["config"]["rl"]["steps"] == 3 and remote.__exit__.call_count == 4
    sent = [(call.kwargs["step"], call.args[0]["loss"]) for call in remote.log.call_args_list]
    assert sent == [(line["step"], line["loss"]) for line in lines]


def test_validation_uses_episodes_that_training_never_draws(prepare):
    stage = prepare("vlm_sft").stage
    seen = [
        {stage.streams(split)[0].mixture.locate(i)[:2] for i in range(200)}
        for split in ("train", "validation")
    ]
    assert len(seen[1]) >= 3 and not seen[0] & seen[1]


def test_a_resumed_stage_replaces_what_a_crash_logged_after_its_snapshot(tmp_path, wandb):
    for start, stop in ((0, 4), (2, 3)):
        with logger(tmp_path, wandb_project="robots").open("rl", start, 5) as log:
            for step in range(start + 1, stop + 1):
                log(step, {"loss": 10 * start + step})
        with (tmp_path / "metrics.jsonl").open("a") as file:
            file.write('{"stage": "rl", "st')
    expected = [(1, 1), (2, 2), (3, 23)]
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()[:-1]
    assert [(line["step"], line["loss"]) for line in map(json.loads, lines)] == expected
    assert curve(tmp_path, "rl", "loss") == expected
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == second["id"] and second["resume"] == "allow"


def test_wandb_that_is_missing_or_refuses_gets_one_line(tmp_path, wandb, monkeypatch):
    wandb.init.side_effect = wandb.Error("no key")
    with (
        pytest.raises(OSError, match=r"no key.*wandb login"),
        logger(tmp_path, wandb_project="a").open("rl", 0, 1),
    ):
        pass
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ValueError, match="pip install wandb"):
        logger(tmp_path, wandb_project="a")
