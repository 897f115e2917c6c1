"""Which of a run's weights are analysed, and how they meet data that they may not know."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from thinkworld_episodes import Embodiment, MixtureConfig, Source, training_statistics
from thinkworld_evaluation.hardware import Hardware
from thinkworld_evaluation.runs import RunFolder
from thinkworld_policy import ThinkWorld, load_model
from thinkworld_policy.checkpoint.storage import load_manifest


class Subject(NamedTuple):
    analysed: Path
    policy: Path
    description: str

    def load(self, hardware: Hardware) -> ThinkWorld:
        if hardware.device.type == "cuda":
            gc.collect()  # Training's model and optimiser may still hold the GPU's memory.
        model = load_model(self.analysed)
        model.bf16 = hardware.bf16_for(model)
        if model.bf16:
            model.backbone.to(torch.bfloat16)
        return model.requires_grad_(False).to(hardware.device)


def subject_of(run: RunFolder) -> Subject | None:
    """The last stage that thinks, since training for actions alone moves the VLM from under its future head.

    None if the future head was never trained.
    """
    learnt: dict[str, set[str]] = {}
    for line in run.read_metrics():
        learnt.setdefault(line["stage"], set()).update(line)
    thinking = [
        stage
        for stage, terms in learnt.items()
        if stage in ("vlm_sft", "rl") or {"token_loss", "future_loss"} <= terms
    ]
    if thinking and (run.after(thinking[-1]).exists() or thinking[-1] == list(learnt)[-1]):
        return Subject(run.model_after(thinking[-1]), run.checkpoint, f"the model as {thinking[-1]} left it")
    imagines = any("future_loss" in terms for terms in learnt.values())
    if not imagines and not (run.path / "init.json").exists() and not load_manifest(run.checkpoint).thinks:
        return None
    return Subject(
        run.checkpoint,
        run.checkpoint,
        "the final model, which training for actions may have moved from its head",
    )


def introduce(
    model: ThinkWorld, given: Sequence[Source], mixture: MixtureConfig
) -> tuple[list[Source], MixtureConfig, list[str]]:
    """The data under the model's names for its bodies, with the model's history and size of picture.

    A body that the model does not know is added to it, with the percentiles of this data, and gets a note.
    """
    manifest, sources, strangers = model.manifest, [], []
    for source in given:
        known = [
            body for body in manifest.embodiments.values() if _named(source.embodiment, body.name) == body
        ]
        stranger = _named(source.embodiment, f"{source.embodiment.name} (new)")
        body = source.embodiment if source.embodiment in known else next(iter(known), stranger)
        sources.append(replace(source, embodiment=body))
        strangers += [] if known else sources[-1:]
    changes = {"history_frames": manifest.prompt.history_frames, "max_side": manifest.max_side}
    config = mixture.model_copy(update=changes)
    if strangers:
        bodies = {source.embodiment.name: source.embodiment for source in strangers}
        model.adopt(
            manifest.embodiments | bodies, manifest.statistics | training_statistics(strangers, config)
        )
    notes = [
        f"The model was not trained on the embodiment of {source.name}, so any state is scaled by its own range."
        for source in strangers
        if source.format != "questions"
    ]
    return sources, config, notes


def _named(body: Embodiment, name: str) -> Embodiment:
    return body.model_copy(update={"name": name})
