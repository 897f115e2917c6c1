import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from thinkworld_episodes import open_sources
from thinkworld_trainer.data import Data
from thinkworld_trainer.features import Features
from thinkworld_trainer.loading import Steps
from thinkworld_trainer.loop import begin
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.train import initial_model, plan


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
        machine = Machine(recipe.machine, torch.device("cpu"))
        data = Data(
            open_sources(recipe.data.sources), recipe.data.mixture.model_copy(update={"history_frames": 2})
        )
        model = initial_model(recipe, data)
        (stage,) = [stage for stage in plan(recipe, data, machine) if stage.name == name]
        return SimpleNamespace(
            recipe=recipe,
            model=model,
            stage=stage,
            engine=begin(stage, model, recipe.optimizer),
            features=Features(model.manifest.target, machine),
            steps=Steps(stage.streams("train"), model.processor, model.expert.config.action_width, machine),
        )

    return make
