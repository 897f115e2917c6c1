import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from future_imagination import CachedTarget
from thinkworld_episodes import open_sources
from thinkworld_trainer.engine import Machine
from thinkworld_trainer.engine.loop import make_optimizer, take_step
from thinkworld_trainer.plan import Plan


@pytest.fixture(scope="package")
def bench(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THINKWORLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        workbench = runpy.run_path(str(Path(__file__).with_name("workbench.py")))["Workbench"]
        yield workbench.build(tmp_path_factory.mktemp("bench"))


@pytest.fixture
def prepare(bench):
    """A stage of the trained model, as it is just before its first step."""

    def make(name, *overrides):
        recipe = bench.recipe("onward", *overrides)
        machine = Machine(recipe.machine, torch.device("cpu"), bf16=recipe.machine.precision == "bf16")
        plan = Plan(recipe, open_sources(recipe.data.sources), machine)
        model = plan.initial_model()
        (stage,) = [stage for stage in plan.stages if stage.name == name]
        stage.begin(model, CachedTarget(model.manifest.target))
        optimizer = make_optimizer(stage, recipe.optimizer, machine)
        return SimpleNamespace(
            recipe=recipe,
            model=model,
            stage=stage,
            optimizer=optimizer,
            streams=stage.streams("train"),
            batches=lambda step: stage.batches("train", step),
            step=lambda: take_step(stage, stage.batches("train", 0), optimizer).read(),
        )

    return make
