"""What a recipe trains on given data: the stages that can run, and the model that they start from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from thinkworld_episodes import InputError, Source, retarget_sources, training_statistics
from thinkworld_episodes.sampling.corpus import Corpus
from thinkworld_episodes.sampling.statistics import glitches
from thinkworld_evaluation import with_metaworld
from thinkworld_policy import Manifest, ThinkWorld, build_model, load_model
from thinkworld_policy.checkpoint.adoption import adopt
from thinkworld_policy.checkpoint.folders import locate_whole
from thinkworld_policy.checkpoint.storage import load_manifest
from thinkworld_policy.processing.motion import motion_tokenizer_for
from thinkworld_trainer.engine import Machine
from thinkworld_trainer.recipe import Recipe
from thinkworld_trainer.stages import STAGES, ActionSft, Distil, Rl, Stage, VlmSft
from thinkworld_trainer.stages.supervised import ExpertStage


def initial_manifest(recipe: Recipe, weights: bool = True) -> Manifest | None:
    return load_manifest(locate_whole(recipe.init, weights=weights)) if recipe.init else None


class Plan:
    """Fits the sources to the recipe's model, and chooses the stages.

    On the meta device it is a dry run's, which fetches no weights and may have no sources. `replaces_contract` is
    for runs of format version 1, which gave an `init` checkpoint the new data's embodiments and scales.
    """

    def __init__(
        self, recipe: Recipe, sources: Sequence[Source], machine: Machine, replaces_contract: bool = False
    ) -> None:
        self.recipe, self._weights = recipe, machine.device.type != "meta"
        self.init = initial_manifest(recipe, self._weights)
        history_frames = (self.init or recipe.model).prompt.history_frames
        mixture = recipe.data.mixture.model_copy(update={"history_frames": history_frames})
        self.embodiments = {source.embodiment.name: source.embodiment for source in sources}
        if self.init and not replaces_contract:
            self.init, sources, mixture = adopt(self.init, sources, mixture, retarget=True)
            self.embodiments, self.statistics = dict(self.init.embodiments), self.init.statistics
        else:
            self.init = self.init and self.init.model_copy(update={"acts_for": ()})
            sources = retarget_sources(sources, mixture)
            self.statistics = training_statistics(sources, mixture)
        self.data = Corpus(sources, mixture)
        self.data.only(recipe.report.sources)  # A misspelt name is refused now, not after training.
        self.notes = glitches(sources, mixture) + recipe.unused_sizes()
        self.stages = self._choose_stages(machine)

    def load_model(self, checkpoint: str | Path) -> ThinkWorld:
        return load_model(checkpoint, backbone=self.recipe.model.backbone_class, weights=self._weights)

    def initial_model(self) -> ThinkWorld:
        recipe, data = self.recipe, self.data
        if self.init:
            model = self.load_model(str(recipe.init))
            model.fit_chunks(source.embodiment for source in data.sources if "actions" in source.targets)
        else:
            tokenizer = motion_tokenizer_for(data.only(recipe.vlm_sft.sources), recipe.tokenizer, recipe.seed)
            torch.manual_seed(recipe.seed)
            contract = self.embodiments, self.statistics
            model = build_model(
                recipe.model, tokenizer, *contract, data.instructions(), weights=self._weights
            )
        changes = {
            "embodiments": self.embodiments,
            "statistics": self.statistics,
            "max_side": data.config.max_side,
        }
        manifest = (self.init or model.manifest).model_copy(update=changes)
        manifest = manifest.with_split(data.sources, data.config)
        if any(source.embodiment.name == "metaworld" for source in data.sources):
            acted = replace(data, sources=[source for source in data.sources if "actions" in source.targets])
            world = recipe.simulation.world if recipe.simulation else None
            tasks = recipe.simulation.tasks if recipe.simulation else None
            manifest = with_metaworld(manifest, world, tasks, acted.instructions())
        model.manifest = manifest
        return model

    def _choose_stages(self, machine: Machine) -> list[Stage]:
        recipe, stages, thinks = self.recipe, [], bool(self.init and self.init.thinks)
        acts = bool(self.init and self.init.acts_for)
        for kind in STAGES:
            config = getattr(recipe, kind.name)
            if not config.steps:
                continue
            stage = kind(config, self.data, recipe.augmentation, machine, recipe.seed + kind.seed_offset)
            if not self.data.sources:
                stages.append(stage)
            elif not stage.streams("train"):
                self.notes.append(f"Skipping {stage.name}: no source has the targets that it learns from.")
            elif isinstance(stage, Rl) and not thinks:
                self.notes.append("Skipping rl: no wrist poses have taught the model a CoD to reinforce.")
            elif isinstance(stage, Distil) and not acts:
                self.notes.append("Skipping distil: no stage has trained the expert.")
            elif config.epochs and (reason := self._cannot_help(stage, stages)):
                self.notes.append(
                    f"Skipping {stage.name}: {reason}. Set {stage.name}.steps to run it anyway."
                )
            elif config.batch < machine.world_size:
                raise InputError(
                    f"{stage.name}.batch is {config.batch}, too few for {machine.world_size} ranks: change either."
                )
            else:
                thinks |= isinstance(stage, VlmSft) and stage.teaches_cod
                acts |= isinstance(stage, ExpertStage)
                stage.choose_length()
                stages.append(stage)
        if (unlabelled := self.data.awaiting_labels) and not thinks:
            raise InputError(
                f"{unlabelled[0]} has no wrist poses, and no CoD is learnt to label it: run vlm_sft."
            )
        if not stages:
            raise InputError("There is nothing to train: give a stage some steps, and data that it can use.")
        return stages

    def _cannot_help(self, stage: Stage, earlier: list[Stage]) -> str | None:
        """Returns why a stage would only cost time on this data, if it would."""
        recipe, targets = self.recipe, [source.targets for source in stage.own_data.sources]
        if isinstance(stage, VlmSft) and all("actions" in own for own in targets):
            if not stage.teaches_cod:
                return "the data has no wrist poses to learn a CoD from, no video without actions and no questions"
            one_layer = not recipe.init and getattr(recipe.model.backbone, "layers", None) == 1
            if one_layer and recipe.post_train.steps and not self.data.awaiting_labels:
                return (
                    "every source has actions, and no CoD shapes what the expert reads of a one-layer decoder"
                )
        new_expert = not (recipe.init or recipe.model.expert_weights)
        if isinstance(stage, ActionSft) and recipe.post_train.steps and new_expert and not earlier:
            return "the VLM has not seen this robot yet, and post_train trains the expert together with it"
        if isinstance(stage, Rl) and not any("future" in own and "wrists" not in own for own in targets):
            return "it learns from video without wrist poses, and every source has them"
        return None
