"""Labels video that has no wrist poses with the model's own CoDs, so that the expert can learn from it."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import Tensor

from thinkworld_episodes import InputError, Source
from thinkworld_episodes.atomic import write_atomically
from thinkworld_episodes.config import Settings
from thinkworld_episodes.sampling.corpus import Corpus
from thinkworld_episodes.sampling.windows import Windows
from thinkworld_policy.model.generation import think
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.probes import decode_cods
from thinkworld_policy.processing.batch import Example, Frame, collate, to_device
from thinkworld_policy.processing.processor import TooLongError

WINDOWS_PER_FRAME = 4
"""How many overlapping windows are averaged into each frame's label."""
CANDIDATES_AT_ONCE = 256


class LabelConfig(Settings):
    candidates: PositiveInt = 16
    """The CoDs that are sampled for each window."""
    keep: PositiveInt = 3
    """The label is the mean of this many, those with the highest reward."""


@dataclass(frozen=True)
class Labeller:
    """Samples CoDs for each window of a video, and keeps those whose imagined future is most like the real one."""

    config: LabelConfig
    load_models: Callable[[], tuple[ThinkWorld, ThinkWorld | None]]
    """Gives the model that writes the CoDs, and the one that imagines if that is another. It is called at most once."""
    target: Callable[[Sequence[Frame]], Tensor]
    reward: Callable[[Tensor, Tensor, Tensor], Tensor]
    """From the imagined, future and current features to `[windows, candidates]`."""
    max_tokens: int
    seed: int
    shuffle_futures: bool = False
    """A control: judges each window by the future of a random other."""

    def store(self, corpus: Corpus, folder: Path, rank: int = 0, world_size: int = 1) -> None:
        """Writes this rank's share of the labels that `folder` lacks, as a file for each episode."""
        for number, source in enumerate(corpus.sources):
            if source.awaits_labels:
                for episode in range(rank, source.episodes, world_size):
                    if not (path := _path(folder, number, episode)).exists():
                        np.save(content := io.BytesIO(), self.deltas(source, episode, corpus))
                        write_atomically(path, content.getvalue())

    @torch.no_grad()
    def deltas(self, source: Source, episode: int, corpus: Corpus) -> NDArray[np.float32]:
        """Estimates an episode's wrist deltas, `[frames, 6 * hands]`. A frame that no window covers is NaN."""
        model, steps = self._models[0], source.embodiment.steps
        frames = int(np.diff(source.index.starts[episode : episode + 2])[0])
        own = Windows(source, {"future"}, 0, "train", [episode])
        starts = [own[window][1] for window in range(0, len(own), max(1, steps // WINDOWS_PER_FRAME))]
        others = Windows(source, {"future"}, 0, "train") if self.shuffle_futures else None
        total, count = np.zeros((frames, 6 * source.embodiment.hands)), np.zeros((frames, 1))
        rng, size = (
            np.random.default_rng([self.seed, episode]),
            max(1, CANDIDATES_AT_ONCE // self.config.candidates),
        )
        for first in range(0, len(starts), size):
            examples = {}
            for start in starts[first : first + size]:
                with suppress(OSError, TooLongError):  # Training reports these when it meets them.
                    sample = source.sample(episode, start, corpus.config)
                    if others:
                        other = source.sample(*others[int(rng.integers(len(others)))], corpus.config)
                        sample = replace(sample, future=other.future, future_id=other.future_id)
                    examples[start] = model.processor.example(sample, 0, {"future", "current"})
            for start, chosen in zip(examples, self._choose([*examples.values()], rng), strict=True):
                if chosen is not None:
                    total[start : start + steps] += chosen
                    count[start : start + steps] += 1
        return (total / np.where(count, count, np.nan)).astype(np.float32)

    def _choose(self, examples: list[Example], rng: np.random.Generator) -> list[NDArray[np.float64] | None]:
        """Gives each window's deltas, or None if all its candidates were malformed."""
        if not examples:
            return []
        (model, scorer), config = self._models, self.config
        batch = to_device(collate(examples, 0), model.device)
        features = model.encode_images(batch.prompts)
        draws = rng.random((len(examples), config.candidates, self.max_tokens), np.float32)
        thoughts = think(
            model,
            model.prefill(batch.prompts, features),
            batch.windows,
            torch.from_numpy(draws).to(model.device),
            (scorer, scorer.prefill(batch.prompts, features)) if scorer else None,
        )
        rewards = self.reward(thoughts.imagined, self.target(batch.futures), self.target(batch.currents))
        rankings = rewards.argsort(dim=1, descending=True, stable=True).tolist()
        chosen = []
        for cods, ranking, window in zip(thoughts.cods, rankings, batch.windows, strict=True):
            best = [cods[index] for index in ranking if cods[index] is not None][: config.keep]
            chosen.append(decode_cods(model, best, window).mean(axis=0) if best else None)
        return chosen

    @cached_property
    def _models(self) -> tuple[ThinkWorld, ThinkWorld | None]:
        return self.load_models()


def with_stored_labels(corpus: Corpus, folder: Path) -> Corpus:
    """Gives each source that awaits labels the actions that follow from those that `Labeller.store` wrote."""
    from thinkworld_episodes.retargeting.sources import RetargetedSource  # It needs the readers' packages.

    sources = list(corpus.sources)
    for number, source in enumerate(sources):
        if isinstance(source, RetargetedSource) and source.awaits_labels:
            sources[number] = source.with_labels(
                [_load(_path(folder, number, e)) for e in range(source.episodes)]
            )
    return Corpus(sources, corpus.config)


def _path(folder: Path, source: int, episode: int) -> Path:
    return folder / str(source) / f"{episode}.npy"


def _load(path: Path) -> NDArray[np.float32]:
    try:
        return np.load(path)
    except (ValueError, EOFError):
        raise InputError(f"{path} is damaged: delete it, and it is computed again.") from None
