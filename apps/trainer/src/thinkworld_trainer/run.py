"""One run: its data, its model, its stages and its evaluation. Finished parts are skipped, so it resumes."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from future_imagination import CachedTarget
from thinkworld_episodes import open_sources
from thinkworld_evaluation import RunFolder, conclude_run, console, held_out_action_error, progress_bar
from thinkworld_evaluation.keeping import Validation, keep_if_best
from thinkworld_policy import save_model
from thinkworld_policy.bodies import erase_bodies
from thinkworld_policy.colors import measure_color_changes
from thinkworld_policy.command import tune_for_training
from thinkworld_policy.model.precision import has_bf16
from thinkworld_simulation import record_sources
from thinkworld_trainer import engine, resuming
from thinkworld_trainer.labels import labelled_data
from thinkworld_trainer.plan import Plan, initial_manifest
from thinkworld_trainer.recipe import Recipe
from thinkworld_trainer.stages import Stage
from thinkworld_trainer.stages.supervised import ExpertStage


@dataclass
class Run:
    """Made by `open_run`."""

    plan: Plan
    folder: RunFolder
    machine: engine.Machine

    @cached_property
    def checkpoints(self) -> dict[str, Path]:
        """Where each stage leaves its model."""
        folders = {stage.name: self.folder.after(stage.name) for stage in self.plan.stages}
        return folders | {self.plan.stages[-1].name: self.folder.checkpoint}

    @cached_property
    def target(self) -> CachedTarget:
        dtype = torch.bfloat16 if self.machine.bf16 else torch.float32
        config = (self.plan.init or self.plan.recipe.model).target
        return CachedTarget(config, self.machine.device, dtype, self.machine.config.feature_cache_mb)

    @property
    def notes(self) -> list[str]:
        return self.folder.read("notes")["lines"] if self.folder.file("notes").exists() else []

    def note(self, lines: list[str]) -> None:
        """Prints what the user should know, and keeps it for the results and the report."""
        if lines and self.machine.is_main:
            console.print(*lines, sep="\n")
            self.folder.write("notes", {"lines": list(dict.fromkeys(self.notes + lines))})

    def train(self) -> None:
        """Trains the stages that have not finished."""
        for source in self.plan.data.sources:
            console.print(source.summary(), *source.problems, sep="\n  ")
        self.note(self.plan.notes)
        saved = [i + 1 for i, path in enumerate(self.checkpoints.values()) if path.exists()]
        continued = [i for i, stage in enumerate(self.plan.stages) if stage.first_step]
        finished = max([0, *saved, *continued])
        if finished < len(self.plan.stages):
            self._train_stages(finished)

    def complete(self) -> dict[str, Any] | None:
        """Does whatever is left of the run. Returns its results, on the main rank."""
        data, machine = self.plan.data, self.machine
        self.train()
        if not machine.is_main:
            return None
        shutil.rmtree(self.folder.snapshots, ignore_errors=True)
        return conclude_run(
            self.folder,
            data.sources,
            data.config,
            device=machine.device,
            bf16=None if machine.config.precision == "auto" and machine.bf16 else machine.bf16,
            micro_batch=4 if machine.config.micro_batch == "auto" else machine.config.micro_batch,
            target=self.target,
            notes=self.notes,
            backbone=self.plan.recipe.model.backbone_class,
        )

    def _train_stages(self, finished: int) -> None:
        recipe, machine, stages = self.plan.recipe, self.machine, self.plan.stages[finished:]
        with machine.together():
            logger = engine.Logger(self.folder.path, machine, progress_bar, self.folder.read("recipe"))
            if any({"future", "grpo"} & set(stage.loss_names) for stage in stages):
                # A gated or missing DINO is refused now, not after the stages before.
                _ = self.target.encoder
            if stages[0].first_step:
                model = self.plan.load_model(kept := self.folder.kept(stages[0].name, stages[0].first_step))
                console.print(f"Continuing from {kept}.")
            elif finished:
                previous = self.plan.stages[finished - 1].name
                model = self.plan.load_model(self.checkpoints[previous])
                # A crash may have come between saving that stage and clearing up after it.
                shutil.rmtree(self.folder.snapshots / previous, ignore_errors=True)
            else:
                model = self.plan.initial_model()
            console.print(*(f"{stage.name}: {stage.describe_length()}" for stage in stages), sep="\n")
            self.note([line for stage in stages for line in stage.check(model)])

        with engine.stop_requests() as stop:
            for stage in stages:
                snapshots = self.folder.snapshots / stage.name
                stage.on_validation = self._keep_model
                if stage.name in ("post_train", "distil") and stage.data.awaiting_labels:
                    stage.data = labelled_data(
                        self.plan, self.checkpoints, self.folder.labels, self.target, machine
                    )
                stage.begin(model, self.target)
                erase_bodies(model, self.plan.data)
                stream = stage.streams("train")[0]
                if stream.augmentation and stream.augmentation.color_noise:
                    measure_color_changes(model, stream.mixture)
                engine.fit(
                    stage, stage.config, recipe.optimizer, machine, snapshots, logger, stop, stage.first_step
                )
                stage.end()
                with machine.together():
                    if machine.is_main:
                        steps = [line for line in self.folder.read_metrics() if line["stage"] == stage.name]
                        self.note(stage.review(steps))
                        save_model(model, self.checkpoints[stage.name])
                        shutil.rmtree(snapshots, ignore_errors=True)
                if any(machine.gather(stop.is_set())):
                    raise engine.Stopped(f"after {stage.name}")

    def _keep_model(self, stage: Stage, step: int) -> dict[str, float]:
        """Saves a validated model if it was asked for or is the best yet. Returns its action error, if measured."""
        folder, is_main, save, error = self.folder, self.machine.is_main, partial(stage.save, step), None
        with self.machine.together():
            if is_main and stage.config.keeps(step) and not folder.kept(stage.name, step).exists():
                save(folder.kept(stage.name, step))
            if is_main and self.plan.recipe.keep_best and isinstance(stage, ExpertStage):
                # Every stage is judged on the last one's sources, so that their errors can be compared.
                last = [own for own in self.plan.stages if isinstance(own, ExpertStage)][-1]
                sources = last.streams("train")[0].mixture.sources
                if (error := held_out_action_error(stage.model, sources, last.data.config)) is not None:
                    keep_if_best(folder, Validation(stage=stage.name, step=step, action_error=error), save)
        return {} if error is None else {"action_error": error}


@contextmanager
def open_run(recipe: Recipe, folder: RunFolder, donors: Mapping[RunFolder, Recipe] = {}) -> Iterator[Run]:
    """Claims the folder, records and opens the data, and refuses any change to a run that has begun.

    Recordings that `donors` have are copied if recording them again would give the same.
    """
    tune_for_training()
    with ExitStack() as stack:
        stack.enter_context(engine.explained_shortages(folder.path, recipe.machine))
        machine = stack.enter_context(engine.open_machine(recipe.machine))
        console.quiet |= not machine.is_main
        engine.uses_zero(recipe.optimizer, machine)  # Refuses at once if DeepSpeed is missing.
        # The main rank goes first, and the others find its recordings, indexes and statistics ready.
        with machine.together():
            if machine.is_main:
                initial_manifest(recipe)  # A wrong `init` is refused before anything is written.
                stack.enter_context(folder.claim())
                run = _prepare(recipe, folder, machine, donors)
        yield run if machine.is_main else _prepare(recipe, folder, machine, donors)


def _prepare(
    recipe: Recipe, folder: RunFolder, machine: engine.Machine, donors: Mapping[RunFolder, Recipe]
) -> Run:
    record = resuming.Record(folder, writable=machine.is_main and not resuming.has_trained(folder))
    recipe = resuming.recipe_to_run(recipe, folder)
    record.pin_recipe(recipe)
    precision = machine.config.precision
    bf16 = has_bf16(machine.device) if precision == "auto" else precision == "bf16"
    machine = replace(machine, bf16=record.pin_precision(precision, bf16))

    configs = recipe.data.sources
    if not configs and recipe.simulation:
        earlier = [(its.simulation, donor.path, its.seed) for donor, its in donors.items() if its.simulation]
        configs = record_sources(
            recipe.simulation, folder.path, recipe.seed, progress=progress_bar, copy_from=earlier
        )
    plan = Plan(recipe, open_sources(configs), machine, replaces_contract=record.is_version_1)
    plan.statistics = record.pin_data(plan.data, plan.statistics)
    resuming.continue_run(recipe, plan.stages, folder, machine.is_main)
    return Run(plan, folder, machine)
