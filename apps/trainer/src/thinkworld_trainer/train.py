"""A whole run: data, model, stages, evaluation, report. Finished parts are skipped, so it resumes."""

import hashlib
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from thinkworld_episodes import InputError, open_sources, training_statistics
from thinkworld_policy import ThinkWorld, build_model, load_model, save_model
from thinkworld_policy.checkpoint.folders import locate, locate_whole
from thinkworld_policy.checkpoint.storage import load_manifest
from thinkworld_trainer.data import Data
from thinkworld_trainer.faults import Stopped, explained_shortages, stop_requests
from thinkworld_trainer.features import Features
from thinkworld_trainer.loop import run_stage
from thinkworld_trainer.machine import Machine, open_machine
from thinkworld_trainer.monitor import Monitor
from thinkworld_trainer.progress import console
from thinkworld_trainer.recipe import Recipe, stored_recipe
from thinkworld_trainer.results import conclude
from thinkworld_trainer.run_folder import RunFolder
from thinkworld_trainer.sharing import Donors, borrow_recordings, borrow_stages
from thinkworld_trainer.simulate import record, with_metaworld
from thinkworld_trainer.snapshots import Snapshots
from thinkworld_trainer.stages.base import Stage
from thinkworld_trainer.stages.rl import Rl
from thinkworld_trainer.stages.supervised import ActionSft, PostTrain, VlmSft
from thinkworld_trainer.zero import uses_zero

STAGES: tuple[type[Stage], ...] = (VlmSft, ActionSft, Rl, PostTrain)


def train(
    recipe: Recipe, out: Path, donors: Donors | None = None, quiet: bool = False
) -> dict[str, Any] | None:
    """Returns what `results.json` holds, on the main rank. Stages that finished `donors` share are copied."""
    _require_data(recipe)
    run = RunFolder(out.expanduser())
    with ExitStack() as stack:
        stack.enter_context(explained_shortages(run.path, recipe.machine))
        machine = stack.enter_context(open_machine(recipe.machine))
        console.quiet = quiet or not machine.is_main
        uses_zero(recipe.optimizer, machine)  # Refuses at once if DeepSpeed is missing.
        # The main rank goes first, and the others find its recordings, indexes and statistics ready.
        with machine.together():
            start = load_manifest(locate_whole(recipe.init)) if recipe.init else recipe.model
            if machine.is_main:
                stack.enter_context(run.claim())
                _pin(recipe, run, machine)
                data = open_data(recipe, run, machine, start.prompt.history_frames)
        machine = replace(machine, began_in_bf16=run.read("machine")["bf16"])
        if not machine.is_main:
            data = open_data(recipe, run, machine, start.prompt.history_frames)

        features = Features(start.target, machine)
        stages = plan(recipe, data, machine)
        borrow_stages(recipe, run, _folders(stages, run), donors or {})
        _train_stages(recipe, stages, data, features, run, machine)
        results = conclude(recipe, data, run, machine, features) if machine.is_main else None
    return results


def prepare(recipe: Recipe, run: RunFolder, donors: Donors) -> None:
    """Gets a run's data ready, with copies of what `donors` have recorded, and checks its plan."""
    _require_data(recipe)
    start = load_manifest(locate_whole(recipe.init)) if recipe.init else recipe.model
    with explained_shortages(run.path, recipe.machine), open_machine(recipe.machine) as machine, run.claim():
        _pin(recipe, run, machine)
        borrow_recordings(recipe, run, donors)
        plan(recipe, open_data(recipe, run, machine, start.prompt.history_frames, announce=False), machine)


def _require_data(recipe: Recipe) -> None:
    if not recipe.data.sources and recipe.simulation is None:
        raise InputError("The recipe names no data: pass --data PATH, or list [[data.sources]] in it.")


def open_data(
    recipe: Recipe, run: RunFolder, machine: Machine, history_frames: int, announce: bool = True
) -> Data:
    configs = recipe.data.sources
    if not configs and recipe.simulation:
        configs = record(recipe.simulation, run, recipe.seed, machine)
    sources = open_sources(configs)
    for source in sources if announce else ():
        console.print(source.summary())
    data = Data(sources, recipe.data.mixture.model_copy(update={"history_frames": history_frames}))
    statistics = training_statistics(sources, data.config)
    if machine.is_main:
        described = {"hours": [source.hours for source in sources]}
        run.pin(
            "data", described | {name: value.model_dump(mode="json") for name, value in statistics.items()}
        )
    return data


def stages_with_steps(recipe: Recipe, data: Data, machine: Machine) -> list[Stage]:
    return [
        kind(config, data, recipe.augmentation, machine, recipe.seed + offset)
        for offset, kind in zip((0, 1, 3, 4), STAGES, strict=True)  # The paper's seeds: 42, 43 then 44, 45.
        if (config := getattr(recipe, kind.name)).steps
    ]


def plan(recipe: Recipe, data: Data, machine: Machine) -> list[Stage]:
    """The stages that have steps to take and data to take them on."""
    stages: list[Stage] = []
    data.only(recipe.report.sources)  # A misspelt name is refused now, not after training.
    thinks = bool(recipe.init) and load_manifest(locate(str(recipe.init))).thinks
    for stage in stages_with_steps(recipe, data, machine):
        if not stage.streams("train"):
            console.print(f"Skipping {stage.name}: no source has the targets that it learns from.")
        elif isinstance(stage, Rl) and not thinks:
            console.print("Skipping rl: without wrist poses in VLM SFT the model writes no CoD to reinforce.")
        elif stage.config.batch < machine.ranks:
            raise InputError(
                f"{stage.name}.batch is {stage.config.batch}, too few for {machine.ranks} ranks: change either."
            )
        else:
            thinks |= isinstance(stage, VlmSft) and stage.teaches_cod
            stages.append(stage)
    if not stages:
        raise InputError("There is nothing to train: give a stage some steps, and data that it can use.")
    return stages


def initial_model(recipe: Recipe, data: Data) -> ThinkWorld:
    embodiments = {source.embodiment.name: source.embodiment for source in data.sources}
    statistics = training_statistics(data.sources, data.config)
    if recipe.init:
        model = load_model(recipe.init)
        model.adopt(embodiments, statistics)
    else:
        tokenizer = data.only(recipe.vlm_sft.sources).motion_tokenizer(recipe.tokenizer, recipe.seed)
        torch.manual_seed(recipe.seed)
        model = build_model(recipe.model, tokenizer, embodiments, statistics, data.instructions())
    model.manifest = model.manifest.model_copy(update={"max_side": data.config.max_side})
    if "metaworld" in embodiments:
        acted = replace(data, sources=[source for source in data.sources if "actions" in source.targets])
        model.manifest = with_metaworld(model.manifest, recipe.simulation, acted.instructions())
    return model


def _pin(recipe: Recipe, run: RunFolder, machine: Machine) -> None:
    """Refuses to go on with anything that would change the result."""
    run.pin("recipe", _settings(recipe), lambda: _settings(stored_recipe(run)))
    if recipe.init:
        # A snapshot holds only what its stage trains, and the rest is read from here again.
        folder = locate(recipe.init)
        files = sorted(folder.glob("*/*.safetensors"))
        run.pin("init", {path.relative_to(folder).as_posix(): _fingerprint(path) for path in files})
    before = run.pinned("machine")
    run.pin(
        "machine", {"precision": machine.config.precision, "bf16": before["bf16"] if before else machine.bf16}
    )


def _settings(recipe: Recipe) -> dict[str, Any]:
    unused = {"model", "tokenizer"} if recipe.init else set()
    return recipe.model_dump(mode="json", exclude={"machine", "comparison", *unused})


def _folders(stages: list[Stage], run: RunFolder) -> dict[str, Path]:
    return {stage.name: run.checkpoint if stage is stages[-1] else run.after(stage.name) for stage in stages}


def _fingerprint(path: Path) -> str:
    """Of 256 stretches spread over the file, since other training changes nearly every weight."""
    digest, size = hashlib.blake2b(digest_size=6), path.stat().st_size
    with path.open("rb") as file:
        for part in range(256):
            file.seek(size * part // 256)
            digest.update(file.read(4096))
    return digest.hexdigest()


def _train_stages(
    recipe: Recipe, stages: list[Stage], data: Data, features: Features, run: RunFolder, machine: Machine
) -> None:
    folders = list(_folders(stages, run).values())
    done = max((count for count, folder in enumerate(folders, start=1) if folder.exists()), default=0)
    if machine.is_main and done:  # A crash may have come between saving that stage and clearing up after it.
        shutil.rmtree(run.snapshots / stages[done - 1].name, ignore_errors=True)
    if stages[done:]:
        with machine.together():
            monitor = Monitor(run, machine)
            if any(stage.imagines for stage in stages[done:]):
                _ = features.encoder  # A gated or missing one is refused now, not after the stages before.
            model = load_model(folders[done - 1]) if done else initial_model(recipe, data)
            for stage in stages[done:]:
                stage.check(model)
    with stop_requests() as stop:
        for stage, folder in zip(stages[done:], folders[done:], strict=True):
            snapshots = Snapshots(run.snapshots / stage.name, machine)
            run_stage(stage, model, features, recipe.optimizer, snapshots, monitor, stop)
            with machine.together():
                if machine.is_main:
                    save_model(model, folder)
                    shutil.rmtree(snapshots.folder, ignore_errors=True)
            if any(machine.gather(stop.is_set())):
                raise Stopped(f"Stopped and saved after {stage.name}. Run the same command to go on.")
    if machine.is_main:
        shutil.rmtree(run.snapshots, ignore_errors=True)
