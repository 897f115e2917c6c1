"""Scores a policy on the episodes that it was not trained on."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from thinkworld_episodes import InputError, MixtureConfig, Source, Statistics
from thinkworld_evaluation.failures import on_bad_input
from thinkworld_evaluation.intervals import mean_interval
from thinkworld_evaluation.open_loop.replay import Chunk, Stretch, plan_stretches, replay
from thinkworld_evaluation.open_loop.stored import ChannelError, OpenLoop, Trace
from thinkworld_evaluation.progress import console, progress_bar
from thinkworld_evaluation.sources import Selection, revealing, select_episodes
from thinkworld_policy import Policy, ThinkWorld

_MAX_CHUNKS = 4096
_CPU_WORK = 100_000_000_000
"""Chunks times the backbone's parameters: about 45 chunks of the paper's model."""
_TRACES, _TRACE_CHUNKS = 3, 40


def score_policy(
    policy: Policy,
    selections: Sequence[Selection],
    statistics: Statistics,
    *,
    max_chunks: int | None = None,
    execute_steps: int | None = None,
    quiet: bool = False,
) -> OpenLoop:
    """Replays the selected episodes, and compares the policy's actions and holding still with the recorded ones."""
    episodes = [(revealing(own.source, "state"), number) for own in selections for number in own.episodes]
    if not episodes:
        raise InputError(
            f"Training held out no episode of {', '.join(own.source.name for own in selections)}: evaluate on"
            " other recordings, or train with two or more episodes and a data.mixture.validation_fraction above 0."
        )
    stride, budget = (
        execute_steps or policy.embodiment.execute_steps,
        max_chunks or _default_chunks(policy.model),
    )
    stretches = plan_stretches(episodes, stride, budget)
    planned = sum(len(stretch.frames) for stretch in stretches)
    notes = [own.note for own in selections if own.note]
    if stretches != plan_stretches(episodes, stride, 2**62):
        notes.append(
            f"A sample of {planned:,} chunks was replayed. `thinkworld eval --max-chunks` changes that."
        )

    faults: list[str] = []
    with ExitStack() as stack:
        advance = (lambda _: None) if quiet else stack.enter_context(progress_bar("open loop", planned))
        chunks = replay(policy, stretches, statistics, on_fault=faults.append, on_chunk=lambda: advance(""))
    replayed = [(stretch, own) for stretch, own in zip(stretches, chunks, strict=True) if own]
    if not replayed:
        cause = faults[0] if faults else "No frame is followed by a whole chunk of actions."
        raise InputError(f"Nothing could be replayed, so check the data with `thinkworld inspect`. {cause}")

    if faults:
        skipped = planned - sum(len(own) for own in chunks)
        notes.append(
            f"{skipped:,} of {planned:,} chunks could not be replayed. The first fault is in {faults[0]}"
        )

    names: dict[str, list[str]] = {}
    for stretch, _ in replayed:
        names.setdefault(stretch.source.name, []).append(stretch.name)
    splits = {own.split for own in selections if own.source.name in names}
    return OpenLoop(
        embodiment=policy.embodiment.name,
        **_figures([own for _, own in replayed], policy.embodiment.action_names),
        split=next(split for split in ("unknown", "held out", "unseen") if split in splits),
        episode_names=names,
        notes=notes,
        traces=[_trace(stretch, own[:_TRACE_CHUNKS], stride) for stretch, own in replayed[:_TRACES]],
    )


def held_out_action_error(
    model: ThinkWorld, sources: Sequence[Source], mixture: MixtureConfig, max_chunks: int = 64
) -> float | None:
    """Scores a model in the middle of training, for keeping its best checkpoint.

    It uses the same chunks and the same noise at every call, and changes neither the model nor torch's generator.

    Args:
        model: On its device. Its manifest has the embodiments and the statistics of `sources`.
        sources: The opened training data.
        mixture: How they are split.
        max_chunks: The most policy calls for each robot.

    Returns:
        The action error as a share of that of holding still, as a mean over the robots: below 1 is better than
        holding still. None if no robot has a held-out episode in which it moves.
    """
    selections = [
        select_episodes(model.manifest, source, mixture) for source in sources if source.demonstrates
    ]
    robots = tuple(dict.fromkeys(own.source.embodiment.name for own in selections if own.episodes))
    acting = copy.copy(model)  # It shares the weights. The expert acts for no one until its stage has ended.
    acting.manifest = model.manifest.model_copy(update={"acts_for": robots})
    modes = {module: module.training for module in model.modules()}
    ratios = []
    try:
        acting.eval()
        for robot in robots:
            own = [selection for selection in selections if selection.source.embodiment.name == robot]
            # A prefetch could still be running when training goes on.
            policy = Policy(acting, robot, graphs=False, prefetch=False)
            statistics = model.manifest.statistics[robot]
            # Held-out episodes that cannot be replayed are no reason to end the training.
            with on_bad_input(partial(console.print, f"No held-out action error for {robot}.")):
                ratios.append(score_policy(policy, own, statistics, max_chunks=max_chunks, quiet=True).ratio)
    finally:
        for module, training in modes.items():
            module.training = training
    moving = [ratio for ratio in ratios if ratio is not None]
    return fmean(moving) if moving else None


def _default_chunks(model: ThinkWorld) -> int:
    if model.device.type != "cpu":
        return _MAX_CHUNKS
    parameters = sum(weight.numel() for weight in model.backbone.parameters())
    return min(_MAX_CHUNKS, max(16, _CPU_WORK // parameters))


def _figures(episodes: Sequence[Sequence[Chunk]], names: Sequence[str]) -> dict[str, Any]:
    chunks = [chunk for episode in episodes for chunk in episode]
    groups = [number for number, episode in enumerate(episodes) for _ in episode]
    # Each is [chunks, channels].
    error = np.array([np.abs(c.predicted - c.recorded).mean(0, dtype=np.float64) for c in chunks])
    still = np.array([np.abs(c.hold_still - c.recorded).mean(0, dtype=np.float64) for c in chunks])
    jump = np.array([np.abs(c.predicted[0] - c.hold_still) for c in chunks])
    recorded_jump = np.array([np.abs(c.recorded[0] - c.hold_still) for c in chunks])
    channels = {
        name: ChannelError(
            error=error[:, channel].mean(),
            hold_still_error=still[:, channel].mean(),
            jump=jump[:, channel].max(),
            recorded_jump=recorded_jump[:, channel].max(),
        )
        for channel, name in enumerate(names)
    }
    return {
        "error": error.mean(),
        "hold_still_error": still.mean(),
        "difference_interval": mean_interval((error - still).mean(1), groups) if len(episodes) > 1 else None,
        "jump": jump.max(),
        "channels": channels,
        "episodes": len(episodes),
        "chunks": len(chunks),
    }


def _trace(stretch: Stretch, chunks: Sequence[Chunk], executed: int) -> Trace:
    return Trace(
        source=stretch.source.name,
        episode=stretch.name,
        instruction=chunks[0].instruction,
        fps=stretch.source.embodiment.fps,
        frames=[chunk.frame for chunk in chunks],
        predicted=[chunk.predicted[:executed].astype(float).round(6).tolist() for chunk in chunks],
        recorded=[chunk.recorded[:executed].astype(float).round(6).tolist() for chunk in chunks],
    )
