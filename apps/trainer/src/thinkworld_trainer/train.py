"""A whole run: data, model, stages, evaluation, report. Finished parts are skipped, so it resumes."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from thinkworld_episodes import open_sources, training_statistics
from thinkworld_policy import ThinkWorld, build_model, load_model, save_model
from thinkworld_policy.checkpoint import load_manifest, locate
from thinkworld_trainer.data import Data
from thinkworld_trainer.features import Features
from thinkworld_trainer.loop import run_stage
from thinkworld_trainer.machine import Machine, open_machine
from thinkworld_trainer.monitor import Monitor
from thinkworld_trainer.progress import console
from thinkworld_trainer.recipe import Recipe
from thinkworld_trainer.results import conclude
from thinkworld_trainer.run_folder import RunFolder
from thinkworld_trainer.simulate import record
from thinkworld_trainer.snapshots import Snapshots
from thinkworld_trainer.stages.base import Stage
from thinkworld_trainer.stages.rl import Rl
from thinkworld_trainer.stages.supervised import ActionSft, PostTrain, VlmSft

STAGES: tuple[type[Stage], ...] = (VlmSft, ActionSft, Rl, PostTrain)


def train(recipe: Recipe, out: Path) -> dict[str, Any] | None:
    """Returns what `results.json` holds, on the main rank."""
    if not recipe.data.sources and recipe.simulation is None:
        raise ValueError("The recipe names no data: pass --data PATH, or list [[data.sources]] in it.")
    run = RunFolder(out.expanduser())
    with open_machine(recipe.machine) as machine, run.claim() if machine.is_main else nullcontext():
        console.quiet = not machine.is_main
        prompt = load_manifest(locate(recipe.init)).prompt if recipe.init else recipe.model.prompt
        if machine.is_main:
            run.pin("recipe", recipe.model_dump(mode="json", exclude={"machine"}))
        # The main rank goes first, and the others find its recordings, indexes and statistics ready.
        if not machine.is_main:
            machine.gather(None)
        data = open_data(recipe, run, machine, prompt.history_frames)
        if machine.is_main:
            machine.gather(None)

        stages = plan(recipe, data, machine)
        features = _train_stages(recipe, stages, data, run, machine)
        return conclude(recipe, data, run, machine, features) if machine.is_main else None


def open_data(recipe: Recipe, run: RunFolder, machine: Machine, history_frames: int) -> Data:
    configs = recipe.data.sources
    if not configs and recipe.simulation:
        configs = record(recipe.simulation, run.demonstrations, recipe.seed, machine)
    sources = open_sources(configs)
    for source in sources:
        console.print(source.summary())
    data = Data(sources, recipe.data.mixture.model_copy(update={"history_frames": history_frames}))
    statistics = training_statistics(sources, data.config)
    if machine.is_main:
        described = {"hours": [source.hours for source in sources]}
        run.pin(
            "data", described | {name: value.model_dump(mode="json") for name, value in statistics.items()}
        )
    return data


def plan(recipe: Recipe, data: Data, machine: Machine) -> list[Stage]:
    """The stages that have steps to take and data to take them on."""
    stages: list[Stage] = []
    thinks = bool(recipe.init) and load_manifest(locate(str(recipe.init))).thinks
    for offset, kind in zip((0, 1, 3, 4), STAGES, strict=True):  # The paper's seeds are 42, 43 and 45.
        stage = kind(getattr(recipe, kind.name), data, recipe.augmentation, machine, recipe.seed + offset)
        if stage.config.steps == 0:
            continue
        if not stage.streams("train"):
            console.print(f"Skipping {stage.name}: no source has the targets that it learns from.")
        elif kind is Rl and not thinks:
            console.print("Skipping rl: without wrist poses in VLM SFT the model writes no CoD to reinforce.")
        else:
            thinks |= kind is VlmSft and data.offers("wrists")
            stages.append(stage)
    if not stages:
        raise ValueError("There is nothing to train: give a stage some steps, and data that it can use.")
    return stages


def initial_model(recipe: Recipe, data: Data) -> ThinkWorld:
    embodiments = {source.embodiment.name: source.embodiment for source in data.sources}
    statistics = training_statistics(data.sources, data.config)
    if recipe.init:
        model = load_model(recipe.init)
        model.adopt(embodiments, statistics)
    else:
        tokenizer = data.motion_tokenizer(recipe.tokenizer, recipe.seed)
        torch.manual_seed(recipe.seed)
        model = build_model(recipe.model, tokenizer, embodiments, statistics, data.instructions())
    if recipe.simulation and "metaworld" in embodiments:
        worlds = {"metaworld": recipe.simulation.world.model_dump(mode="json")}
        model.manifest = model.manifest.model_copy(update={"environments": worlds})
    return model


def _train_stages(
    recipe: Recipe, stages: list[Stage], data: Data, run: RunFolder, machine: Machine
) -> Features:
    folders = [*(run.after(stage.name) for stage in stages[:-1]), run.checkpoint]
    done = max((count for count, folder in enumerate(folders, start=1) if folder.exists()), default=0)
    model = load_model(folders[done - 1]) if done else initial_model(recipe, data)
    features, monitor = Features(model.manifest.target, machine), Monitor(run, machine)
    for stage in stages[done:]:
        stage.check(model)
    for stage, folder in zip(stages[done:], folders[done:], strict=True):
        run_stage(
            stage, model, features, recipe.optimizer, Snapshots(run.snapshots / stage.name, machine), monitor
        )
        if machine.is_main:
            save_model(model, folder)
            shutil.rmtree(run.snapshots, ignore_errors=True)
        machine.gather(None)
    return features
