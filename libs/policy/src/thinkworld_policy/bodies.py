"""Finds what tells a hand from the robot in DINO's features, so that the small model can ignore it.

A policy that has seen a task done only by a hand otherwise misreads the picture when a gripper is in it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from thinkworld_episodes import InputError, MixtureConfig, Source
from thinkworld_episodes.sampling.corpus import Corpus
from thinkworld_episodes.sampling.windows import in_split
from thinkworld_policy.backbones.dino_vlm import DinoVLM
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.prompt import VisionInput

PHASES = 5
"""Hand and robot are compared in each of this many equal parts of a task's episodes."""
FRAMES_PER_PHASE = 3
MAX_TASKS, MAX_EPISODES = 16, 25

T = TypeVar("T")


def erase_bodies(model: ThinkWorld, corpus: Corpus) -> None:
    """Fits a backbone's `vision.body_directions`, unless it has none, has them already, or there is no video.

    They are the main directions of the difference between the robot's and the retargeted sources' mean features,
    at the same patch and in the same phase of the same task. Objects lie anywhere in both, and so average out.

    Raises:
        InputError: No retargeted episode has an instruction that the robot demonstrates.
    """
    backbone, videos = model.backbone, [source for source in corpus.sources if source.is_retargeted]
    if not (isinstance(backbone, DinoVLM) and backbone.awaits_body_directions and videos):
        return
    robots = {video.embodiment.name for video in videos}
    demonstrations = [own for own in corpus.sources if own.demonstrates and own.embodiment.name in robots]
    sides = [_episodes_by_task(sources, corpus.config) for sources in (demonstrations, videos)]
    if not (shared := sorted(set(sides[0]) & set(sides[1]) - {""})):
        raise InputError(
            f"vision.body_directions compares hand and robot at the same task, but no caption of {videos[0].name} is"
            " an instruction of the robot's. Film a task that it demonstrates and caption it with the same words,"
            " or set model.backbone.vision.body_directions = 0."
        )
    width = backbone.tower.width
    scatter = torch.zeros(width, width, dtype=torch.float64)
    for task in _spread(shared, MAX_TASKS):
        robot, hand = (list(_phase_features(model, backbone, side[task], corpus.config)) for side in sides)
        if robot and hand:
            difference = (torch.stack(robot).mean(0) - torch.stack(hand).mean(0)).reshape(-1, width).double()
            scatter += difference.T @ difference
    _, directions = torch.linalg.eigh(scatter)
    backbone.body_directions.copy_(directions.T[-len(backbone.body_directions) :])


def _episodes_by_task(
    sources: Collection[Source], config: MixtureConfig
) -> dict[str, list[tuple[Source, int]]]:
    """The training episodes that have one instruction throughout."""
    episodes = defaultdict(list)
    for source in sources:
        for episode in np.flatnonzero(in_split(source, config.validation_fraction, "train")).tolist():
            if len(instructions := set(source.instructions(episode))) == 1:
                episodes[instructions.pop()].append((source, episode))
    return episodes


def _phase_features(
    model: ThinkWorld, backbone: DinoVLM, episodes: Sequence[tuple[Source, int]], config: MixtureConfig
) -> Iterator[Tensor]:
    """For each episode, the main view's mean features in each phase, `[PHASES, tokens, features]`."""
    prompt, config = model.manifest.prompt, config.model_copy(update={"history_frames": 0})
    for source, episode in _spread(episodes, MAX_EPISODES):
        start, stop = source.index.starts[episode : episode + 2].tolist()
        frames = np.linspace(0, stop - start - 1, PHASES * FRAMES_PER_PHASE).round().astype(int).tolist()
        try:
            samples = source.samples(episode, frames, config, load_future=False)
        except OSError:
            continue  # Training reports it when it meets it.
        views = [sample.observation.images[source.embodiment.cameras[0]] for sample in samples]
        size = model.processor.chat.size(views[0], prompt.min_pixels, prompt.image_pixels)
        pixels = VisionInput(tuple(views), size).pixels().to(model.device)
        yield backbone.tower(pixels, pooled=False).float().unflatten(0, (PHASES, -1)).mean(1).cpu()


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: math.ceil(len(items) / most)]
