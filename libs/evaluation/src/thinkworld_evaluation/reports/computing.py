"""Computes a report's figures outside a training run, where the data, the weights or DINO may have gone."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError

from future_imagination import CachedTarget
from thinkworld_episodes import InputError, Source, SourceConfig, open_sources
from thinkworld_evaluation.analyses.examine import EVERYTHING, NEVER_IMAGINED, ON_DATA, examine
from thinkworld_evaluation.analyses.stored import Analyses
from thinkworld_evaluation.analyses.subject import Subject, subject_of_checkpoint, subject_of_run
from thinkworld_evaluation.config import ReportConfig
from thinkworld_evaluation.hardware import Hardware, choose_device
from thinkworld_evaluation.metaworld import METAWORLD
from thinkworld_evaluation.open_loop.checkpoints import score_robots
from thinkworld_evaluation.open_loop.stored import Replays
from thinkworld_evaluation.run_data import RunData
from thinkworld_evaluation.runs import RunFolder
from thinkworld_policy.checkpoint.folders import locate, require_hub
from thinkworld_policy.checkpoint.storage import load_manifest
from thinkworld_policy.model.precision import has_bf16

_FEATURE_CACHE_MB = 256


class Computed(NamedTuple):
    analyses: Analyses
    replays: Replays
    problems: dict[str, list[str]] | None
    """Those of the data, if it is not the run's own."""
    gaps: list[str]
    """What was missing. If anything was, a later attempt may do better."""


def of_run(run: RunFolder, configs: Sequence[SourceConfig], backbone: Any) -> Computed:
    """Computes a run's figures on `configs`, or else on its own data."""
    if not run.checkpoint.exists():
        gap = f"{run.checkpoint} has gone."
        return Computed(Analyses(left_out={EVERYTHING: gap}), Replays(), None, [gap])
    subject = subject_of_run(run, backbone)
    return _compute(subject, run.checkpoint, run, configs, backbone)


def of_checkpoint(
    checkpoint: str, run: RunFolder | None, configs: Sequence[SourceConfig], backbone: Any
) -> Computed:
    """Computes one checkpoint's figures. It has no training to show, so a page without any is refused."""
    folder = locate(checkpoint)
    found = _compute(subject_of_checkpoint(folder, backbone), folder, run, configs, backbone)
    if not found.analyses.table and not found.replays.robots:
        cause = next(iter([*found.gaps, *found.analyses.left_out.values()]))
        raise InputError(f"Nothing could be analysed. {cause}")
    return found


def _compute(
    subject: Subject | None,
    policy: Path,
    run: RunFolder | None,
    configs: Sequence[SourceConfig],
    backbone: Any,
) -> Computed:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("Every rank would write the same page: start report without torchrun.")
    data, asked = (RunData.of(run), _settings(run)) if run else (RunData(), ReportConfig())
    sources, gaps = (open_sources(configs), []) if configs else data.reopen()
    hardware = Hardware(choose_device())

    analyses = NEVER_IMAGINED
    if subject:
        analysed = [own for own in sources if configs or asked.sources is None or own.name in asked.sources]
        config = ReportConfig(samples=asked.samples or ReportConfig().samples)
        analyses = _analyse(subject, analysed, data, hardware, config, gaps)

    # As at the end of a run, a simulated robot is judged by its successes.
    replayed = [source for source in sources if configs or source.embodiment.name != METAWORLD]
    best = run.best if run and policy == run.checkpoint else None
    replays = score_robots(
        policy,
        replayed,
        data.mixture_of,
        hardware.device,
        best=best,
        max_chunks=asked.chunks or None,
        backbone=backbone,
    )
    problems = {source.name: source.problems for source in sources} if configs else None
    return Computed(analyses, replays, problems, gaps)


def _analyse(
    subject: Subject,
    sources: Sequence[Source],
    data: RunData,
    hardware: Hardware,
    config: ReportConfig,
    gaps: list[str],
) -> Analyses:
    """Adds to `gaps` if DINO cannot be had."""
    if not sources:
        reason = "The run's data has gone or cannot be read. Say where it is with --data PATH."
        return Analyses(left_out={ON_DATA: reason}, notes=gaps)
    dino = load_manifest(subject.analysed).target
    dtype = torch.bfloat16 if has_bf16(hardware.device) else torch.float32
    target = CachedTarget(dino, hardware.device, dtype, _FEATURE_CACHE_MB)
    try:
        if not dino.random_init:
            require_hub(dino.model)
        _ = target.encoder
    except OSError as error:
        gaps.append(f"The DINO target is missing: {error}")
        return Analyses(left_out={EVERYTHING: gaps[-1]})
    found = examine(subject, sources, data.mixture_of, target, hardware, config)
    return found.model_copy(update={"notes": [*gaps, *found.notes]})


def _settings(run: RunFolder) -> ReportConfig:
    try:
        return ReportConfig.model_validate(run.read("recipe").get("report", {}))
    except ValidationError as error:
        raise InputError(f"{run.file('recipe')} is damaged at report: restore it.") from error
