"""The engine on a plain MLP, with nothing of ThinkWorld."""

import json
import os
import signal
import time
from functools import partial
from pathlib import Path
from threading import Event

import pytest
import torch
from torch import nn

from thinkworld_trainer import engine


def regression_batches(split, step):
    x = torch.randn(16, 3, generator=torch.Generator().manual_seed(2 * step + (split == "train")))
    return list(zip(x.split(8), (x[:, :1] - 2 * x[:, 1:2]).split(8), strict=True))


class Regression:
    name, batches = "mlp", staticmethod(regression_batches)

    def __init__(self, width=16, on_step=lambda: None):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))
        self.on_step = on_step

    def parameter_groups(self):
        return [engine.ParameterGroup([self.model[0].weight, *self.model[2].parameters()], 0.03)]

    def losses(self, batches):
        self.on_step()
        for x, y in batches:
            error = self.model(x) - y
            yield engine.MicroBatchLoss(
                error.square().sum() / 16, {"samples": len(x), "error_gap": error.abs().max()}
            )

    def evaluate(self, step):
        return {"step": step}


def fit(objective, folder, steps=12, muon=False, stop=None):
    folder.mkdir(exist_ok=True)
    machine = engine.Machine(engine.MachineConfig(), torch.device("cpu"))
    config = engine.LoopConfig(steps=steps, final_rate=0.1, validate_every=5)
    logger = engine.Logger(folder, machine)
    engine.fit(
        objective, config, engine.OptimizerConfig(muon=muon), machine, folder / "snapshots", logger, stop
    )
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line | {"seconds": 0} for line in lines]


def stopped(folder, **options):
    stop, steps = Event(), iter(range(99))
    with pytest.raises(engine.Stopped, match="at mlp step 4"):
        fit(Regression(on_step=lambda: next(steps) == 3 and stop.set()), folder, stop=stop, **options)


def test_it_learns_and_moves_only_the_parameter_groups(tmp_path):
    objective = Regression()
    frozen = objective.model[0].bias.clone()
    lines = fit(objective, tmp_path, steps=150)
    assert lines[-1]["validation_loss"] < 0.02 * lines[0]["loss"]
    assert torch.equal(objective.model[0].bias, frozen)
    assert [line["validation_step"] for line in lines if "validation_loss" in line] == list(range(5, 151, 5))


def test_metrics_are_summed_over_micro_batches_and_gaps_take_the_maximum(tmp_path):
    model = Regression().model
    errors = torch.cat([model(x) - y for x, y in regression_batches("train", 0)])
    first = fit(Regression(), tmp_path, steps=1)[0]
    expected = 16, errors.square().mean().item(), errors.abs().max().item()
    assert (first["samples"], first["loss"], first["error_gap"]) == pytest.approx(expected)


@pytest.mark.parametrize("muon", [False, True])
def test_a_stopped_run_ends_as_an_unbroken_one(tmp_path, muon):
    unbroken, resumed = Regression(), Regression()
    stopped(tmp_path / "a", muon=muon)
    assert fit(resumed, tmp_path / "a", muon=muon) == fit(unbroken, tmp_path / "b", muon=muon)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_a_snapshot_of_another_model_is_refused(tmp_path):
    stopped(tmp_path)
    with pytest.raises(ValueError, match="weights of other sizes"):
        fit(Regression(width=8), tmp_path)


def interrupt_the_parent_once_both_train(folder, other):
    def on_step():
        time.sleep(0.02)
        (folder / "training").touch()
        if (other / "training").exists() and folder.name == "a":
            os.kill(os.getppid(), signal.SIGINT)

    with engine.stop_requests() as stop:
        fit(Regression(on_step=on_step), folder, steps=5000, stop=stop)


def test_ctrl_c_lets_every_parallel_job_save(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])  # So that a new process can import this file.
    a, b = tmp_path / "a", tmp_path / "b"
    jobs = [
        partial(interrupt_the_parent_once_both_train, *pair) for pair in [(a, b), (b, a), (tmp_path / "c", a)]
    ]
    with pytest.raises(engine.Stopped):
        engine.run_in_processes(jobs, at_once=2, threads=1)
    for folder in (a, b):
        (snapshot,) = (folder / "snapshots").iterdir()
        assert int(snapshot.name) == len((folder / "metrics.jsonl").read_text().splitlines())
    assert not (tmp_path / "c").exists()
