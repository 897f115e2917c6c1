"""Scores the robots of a stored checkpoint."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from thinkworld_episodes import MixtureConfig, Source
from thinkworld_evaluation.failures import on_bad_input
from thinkworld_evaluation.open_loop.scoring import score_policy
from thinkworld_evaluation.open_loop.stored import OpenLoop, Replays
from thinkworld_evaluation.progress import console
from thinkworld_evaluation.sources import select_episodes
from thinkworld_policy import Policy
from thinkworld_policy.checkpoint.adoption import adopt
from thinkworld_policy.checkpoint.storage import load_manifest, policy_digest


class Scorer:
    """A checkpoint, and the recordings of each robot that it acts for.

    Args:
        folder: The checkpoint.
        sources: Any opened data. What has no actions, or is another robot's, is not used.
        mixture_of: Gives the settings that split a source in the checkpoint's run, or None if it was not the run's.
    """

    def __init__(
        self, folder: Path, sources: Sequence[Source], mixture_of: Callable[[Source], MixtureConfig | None]
    ) -> None:
        self._folder, manifest = folder, load_manifest(folder)
        acted = [source for source in sources if source.demonstrates]
        adopted, fitted, _ = adopt(manifest, acted, MixtureConfig(validation_fraction=0))
        # Adopting tells which channels are positions, which a version 1 checkpoint does not record.
        self._statistics = adopted.statistics
        self._selections = [
            select_episodes(manifest, source, mixture_of(as_opened))
            for as_opened, source in zip(acted, fitted, strict=True)
            if source.embodiment.name in manifest.acts_for
        ]
        self.robots = list(dict.fromkeys(own.source.embodiment.name for own in self._selections))
        """The embodiments that the checkpoint acts for and that the data has."""

    def sources_of(self, robot: str) -> list[str]:
        return [own.source.name for own in self._selections if own.source.embodiment.name == robot]

    def score(
        self, robot: str, device: torch.device, backbone: Any = None, seed: int = 0, **options: Any
    ) -> OpenLoop:
        """Loads the robot's policy and scores it. `options` are those of `score_policy`."""
        # Compiling and capturing graphs would take longer than the replay.
        policy = Policy.from_pretrained(
            self._folder, robot, device=str(device), seed=seed, eager=True, backbone=backbone
        )
        selections = [own for own in self._selections if own.source.embodiment.name == robot]
        return score_policy(policy, selections, self._statistics[robot], **options)


def score_robots(
    folder: Path,
    sources: Sequence[Source],
    mixture_of: Callable[[Source], MixtureConfig | None],
    device: torch.device,
    *,
    best: Path | None = None,
    max_chunks: int | None = None,
    backbone: Any = None,
) -> Replays:
    """Scores every robot that both a checkpoint and the data have, for a report.

    `best` is a second checkpoint of the same run, whose error is given too if it exists and differs.
    """
    robots, best_errors, left_out = [], {}, {}

    def leave_out(robot: str, reason: str) -> None:
        left_out[robot] = reason
        console.print(f"No open-loop figures for {robot}. {reason}")

    with on_bad_input(partial(leave_out, "this data")):
        last, rival = Scorer(folder, sources, mixture_of), None
        if best and best.exists() and policy_digest(best) != policy_digest(folder):
            rival = Scorer(best, sources, mixture_of)
        for robot in last.robots:
            with on_bad_input(partial(leave_out, robot)):
                robots.append(last.score(robot, device, backbone, max_chunks=max_chunks))
                if rival and robot in rival.robots:
                    best_errors[robot] = rival.score(robot, device, backbone, max_chunks=max_chunks).error
    return Replays(robots=robots, best=best_errors, left_out=left_out)
