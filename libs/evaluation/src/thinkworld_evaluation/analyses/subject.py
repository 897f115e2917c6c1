"""Chooses which of a run's checkpoints is analysed."""

import gc
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from thinkworld_evaluation.hardware import Hardware
from thinkworld_evaluation.runs import RunFolder
from thinkworld_policy import Manifest, ThinkWorld, load_model
from thinkworld_policy.checkpoint.manifest import StageRecord
from thinkworld_policy.checkpoint.storage import load_manifest

_DRIFT = (
    "This model was last trained on actions alone, which changes the VLM under its future head. The checkpoint"
    " of an earlier stage, such as stages/rl or stages/vlm_sft of its run, shows what it had learned."
)
_MAY_DRIFT = (
    "This checkpoint does not record its stages. If the last one trained on actions alone, the VLM has changed"
    " under its future head, and stages/rl or stages/vlm_sft of its run shows what it had learned."
)


class Subject(NamedTuple):
    analysed: Path
    """The checkpoint that writes the CoDs and imagines."""
    policy: Path
    """The checkpoint that acts in rollouts."""
    description: str
    caution: str | None = None
    backbone: Any = None
    """The class of a backbone that is not ThinkWorld's own."""

    def load(self, hardware: Hardware) -> ThinkWorld:
        if hardware.device.type == "cuda":
            gc.collect()  # Training's model and optimiser may still hold the GPU's memory.
        model = load_model(self.analysed, backbone=self.backbone)
        model.bf16 = hardware.bf16_for(model)
        if model.bf16:
            model.backbone.to(torch.bfloat16)
        return model.requires_grad_(False).to(hardware.device)


def subject_of_run(run: RunFolder, backbone: Any = None) -> Subject | None:
    """Finds the model after the run's last stage that trained both the CoD and the imagination.

    Failing that it gives the final model, or None if no stage ever trained the future head.
    """
    final = load_manifest(run.checkpoint)
    stages = _stages_of(run, final)
    thinking = [record.stage for record in stages if _keeps_imagination(record)]
    if thinking and (run.after(thinking[-1]).exists() or thinking[-1] == stages[-1].stage):
        description = f"the model as {thinking[-1]} left it"
        return Subject(run.model_after(thinking[-1]), run.checkpoint, description, backbone=backbone)
    imagined = any("future" in record.losses for record in (*final.history, *stages))
    inherited = run.file("init").exists() and len(final.history) <= len(stages)  # From an unrecorded history.
    if not (imagined or inherited or final.thinks):
        return None
    return Subject(run.checkpoint, run.checkpoint, "the final model", _caution(stages), backbone)


def subject_of_checkpoint(folder: Path, backbone: Any = None) -> Subject:
    manifest = load_manifest(folder)
    caution = _caution(list(manifest.history))
    if not manifest.history and manifest.acts_for and folder.resolve().parent.name != "stages":
        caution = _MAY_DRIFT
    return Subject(folder, folder, "this checkpoint", caution, backbone)


def _keeps_imagination(record: StageRecord) -> bool:
    return record.stage in ("vlm_sft", "rl") or {"token", "future"} <= set(record.losses)


def _caution(history: list[StageRecord]) -> str | None:
    changes = [record for record in history if "vlm" in record.trained]
    return _DRIFT if changes and not _keeps_imagination(changes[-1]) else None


def _stages_of(run: RunFolder, final: Manifest) -> list[StageRecord]:
    """Gives the records of the run's own stages, without those that its `init` brought."""
    recorded = {record.stage: record for record in final.history}
    names = dict.fromkeys(line["stage"] for line in run.read_metrics())
    return [recorded.get(name) or _from_version_1(name, run.read("recipe")[name]) for name in names]


def _from_version_1(stage: str, settings: Mapping[str, Any]) -> StageRecord:
    """A version 1 checkpoint has no history, but its run's recipe says what each stage trained."""
    record = {"stage": stage, "steps": settings["steps"]}
    if stage == "action_sft":
        return StageRecord(**record, losses=("flow",), trained=("expert",))
    if stage == "rl":
        return StageRecord(**record, losses=("grpo",), trained=("vlm",))
    weights = {"token": settings["cod"], "future": settings["future_weight"], "flow": stage == "post_train"}
    losses = tuple(name for name, weight in weights.items() if weight)
    trained = ("vlm", "future_head", "expert") if stage == "post_train" else ("vlm", "future_head")
    return StageRecord(**record, losses=losses, trained=trained)
