"""`thinkworld eval CHECKPOINT --data PATH`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from thinkworld_episodes import Embodiment, InputError, Source, SourceConfig, open_sources, preset_names
from thinkworld_episodes.atomic import write_atomically
from thinkworld_evaluation.hardware import choose_device
from thinkworld_evaluation.open_loop.checkpoints import Scorer
from thinkworld_evaluation.open_loop.stored import OpenLoop, Replays
from thinkworld_evaluation.progress import console
from thinkworld_evaluation.reports.page import render, writable_page
from thinkworld_evaluation.run_data import RunData
from thinkworld_evaluation.runs import RunFolder
from thinkworld_evaluation.sources import Datasets, as_configs
from thinkworld_policy import Manifest
from thinkworld_policy.checkpoint.folders import locate_whole
from thinkworld_policy.checkpoint.storage import load_manifest


def evaluate_open_loop(
    checkpoint: str | Path,
    data: Datasets,
    embodiment: str | Path | None = None,
    out: str | Path | None = None,
    *,
    max_chunks: int | None = None,
    execute_steps: int | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    backbone: Any = None,
) -> OpenLoop:
    """Replays recorded episodes through the deployed policy, and compares its actions with the recorded ones.

    It uses the episodes that the checkpoint's training held out, or all episodes of data that it never saw.

    Args:
        checkpoint: A checkpoint's folder, a run's folder or a hub id.
        data: One dataset or several, each as its folder, its hub id or a `SourceConfig`.
        embodiment: One of the checkpoint's robots, or the preset or TOML file with which to read the data.
            Needed only if the data has several of its robots, or is not recognised by itself.
        out: An `.html` file, or a folder for `actions.html`: a page with plots of the actions.
        max_chunks: The most policy calls. By default 4,096, or fewer for a large model on a CPU.
        execute_steps: The frames between two calls. By default half a chunk, as on the robot.
        seed: Of the policy's noise.
        device: By default a GPU if there is one.
        backbone: The class, or its `module:Name`, of a backbone that is not ThinkWorld's own.

    Returns:
        Each channel's mean absolute error beside that of holding still, in the robot's own units.
    """
    for name, count in {"max_chunks": max_chunks, "execute_steps": execute_steps}.items():
        if count is not None and count < 1:
            raise InputError(f"{name} is {count}: give 1 or more.")
    if seed < 0:
        raise InputError(f"The seed is {seed}: give 0 or more.")
    if not (configs := as_configs(data)):
        raise InputError("There is no data to replay: name a dataset with --data PATH.")
    folder = locate_whole(checkpoint, future_head=False)
    manifest = load_manifest(folder)
    if not manifest.acts_for:
        raise InputError(
            f"The expert of {checkpoint} is untrained: train it on robot data with actions first."
        )
    page = None if out is None else writable_page(out, "actions.html")

    run = RunFolder.around(folder)
    trained_on = RunData.of(run) if run and run.file("data").exists() else RunData()
    wanted = None if embodiment is None else str(embodiment)
    profile = None if wanted in manifest.acts_for and wanted not in preset_names() else wanted
    sources = open_sources([_completed(config, profile, trained_on) for config in configs])
    scorer = Scorer(folder, sources, trained_on.mixture_of)
    robot = _choose_robot(manifest, scorer.robots, wanted, sources)
    if execute_steps and execute_steps > (steps := manifest.embodiments[robot].steps):
        raise InputError(
            f"execute_steps is {execute_steps}, but a chunk has {steps} steps: give at most that."
        )

    result = scorer.score(
        robot, choose_device(device), backbone, seed, max_chunks=max_chunks, execute_steps=execute_steps
    )
    if unused := [source.name for source in sources if source.name not in scorer.sources_of(robot)]:
        note = f"Not replayed, for want of actions of {robot}: {', '.join(unused)}."
        result = result.model_copy(update={"notes": [*result.notes, note]})
    if page:
        problems = {source.name: source.problems for source in sources}
        write_atomically(page, render(str(checkpoint), replays=Replays(robots=[result]), problems=problems))
        console.print(f"Plots: {page}")
    return result


def _completed(given: SourceConfig, profile: str | None, trained_on: RunData) -> SourceConfig:
    """Reads a dataset of the checkpoint's own run as training did, wherever the caller has not said otherwise."""
    if profile is not None:
        return given.model_copy(update={"embodiment": profile})
    own = trained_on.config_for(given.path) or given
    # A reader is code, which a stored file may not name for us.
    return own.model_copy(update={"withhold": (), "reader": None} | given.model_dump(exclude_defaults=True))


def _choose_robot(
    manifest: Manifest, found: Sequence[str], wanted: str | None, sources: Sequence[Source]
) -> str:
    acted = [source for source in sources if "actions" in source.targets]
    if not acted:
        reason = sources[0].lacks.get("actions", "it holds questions")
        raise InputError(
            f"{sources[0].name} has no actions to compare with ({reason}): give a robot's recordings."
        )
    candidates = [robot for robot in found if robot == wanted or wanted not in manifest.acts_for]
    if not candidates:
        robots = [wanted] if wanted and wanted in manifest.acts_for else manifest.acts_for
        known = "; ".join(f"{robot} with {_describe(manifest.embodiments[robot])}" for robot in robots)
        raise InputError(
            f"{acted[0].name} has {_describe(acted[0].embodiment)}, but the checkpoint acts for {known}:"
            " give recordings of that robot, or the embodiment file that it was trained with as --embodiment."
        )
    if len(candidates) > 1:
        raise InputError(f"The data has the robots {', '.join(candidates)}: name one with --embodiment.")
    return candidates[0]


def _describe(robot: Embodiment) -> str:
    unit = f' with joint_unit "{robot.joint_unit}"' if robot.joint_unit else ""
    return f"the cameras {list(robot.cameras)} and the actions {list(robot.action_names)}{unit} at {robot.fps:g} fps"
