"""The analyses outside a training run, where data, weights or DINO may have gone."""

import os
from collections.abc import Sequence

import torch

from future_imagination import CachedTarget
from thinkworld_episodes import InputError
from thinkworld_evaluation.analyses.examine import EVERYTHING, NEVER_IMAGINED, examine
from thinkworld_evaluation.analyses.stored import Analyses
from thinkworld_evaluation.analyses.subject import Subject, subject_of
from thinkworld_evaluation.hardware import Hardware, choose_device
from thinkworld_evaluation.reports.reopening import Reopened, reopen
from thinkworld_evaluation.runs import RunFolder
from thinkworld_policy.checkpoint.storage import load_manifest, locate
from thinkworld_policy.model.vla import has_bf16


def of_run(run: RunFolder, paths: Sequence[str]) -> tuple[Analyses, list[str]]:
    """The analyses, and what was missing. With anything missing, a later attempt may do better."""
    if not run.checkpoint.exists():
        gap = f"{run.checkpoint} has gone."
        return Analyses(left_out={EVERYTHING: gap}), [gap]
    subject = subject_of(run)
    return _compute(subject, reopen(run, paths)) if subject else (NEVER_IMAGINED, [])


def of_checkpoint(checkpoint: str, run: RunFolder | None, paths: Sequence[str]) -> Analyses:
    """With no training to show, a page without analyses would be empty, so that is refused."""
    folder = locate(checkpoint)
    found, gaps = _compute(Subject(folder, folder, "this checkpoint"), reopen(run, paths))
    if not found.table:
        raise InputError(f"Nothing could be analysed. {next(iter([*gaps, *found.left_out.values()]))}")
    caution = (
        "Training for actions alone moves the VLM from under its future head. If this checkpoint ends with such"
        " post-training, its run's stages/rl or stages/vlm_sft shows what the model had learnt."
        if found.thinks
        else "This checkpoint writes no CoD, and does not record whether its future head was trained."
    )
    acted = not found.thinks or (load_manifest(folder).acts_for and folder.resolve().parent.name != "stages")
    return found.model_copy(update={"notes": [*found.notes, caution]}) if acted else found


def _compute(subject: Subject, opened: Reopened) -> tuple[Analyses, list[str]]:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("Every rank would write the same page: start report without torchrun.")
    hardware = Hardware(choose_device())
    dtype = torch.bfloat16 if has_bf16(hardware.device) else torch.float32
    target = CachedTarget(load_manifest(subject.analysed).target, hardware.device, dtype, 256)
    found = examine(subject, opened.sources, opened.mixture, target, hardware, opened.config, opened.unsplit)
    return found, opened.gaps
