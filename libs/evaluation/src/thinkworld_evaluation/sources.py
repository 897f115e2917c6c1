"""Chooses among opened sources and their episodes, and reveals what they withheld from training."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from thinkworld_episodes import InputError, MixtureConfig, Source, SourceConfig
from thinkworld_episodes.opening import as_config
from thinkworld_episodes.sampling.windows import in_split

if TYPE_CHECKING:
    from thinkworld_policy import Manifest

Dataset = str | Path | SourceConfig
Datasets = Dataset | Sequence[Dataset]
"""One dataset or several, each as its folder, its hub id or its settings."""


class Selection(NamedTuple):
    """The episodes of one source on which a model may be judged."""

    source: Source
    episodes: Sequence[int]
    split: Literal["held out", "unseen", "unknown"]

    @property
    def note(self) -> str | None:
        """What a reader of the figures must know about this choice."""
        name = self.source.name
        if self.split == "unknown":
            return (
                f"The checkpoint does not record what it was trained on. All episodes of {name} were used, and"
                " training may have seen some of them."
            )
        if self.split == "unseen":
            return f"The checkpoint records no training on {name}, so all of its episodes were used."
        return None if self.episodes else f"Training held out no episode of {name}, so none was used."


def select_episodes(manifest: "Manifest", source: Source, mixture: MixtureConfig | None) -> Selection:
    """Selects the episodes that training held out, or all episodes of a source that it did not use.

    Args:
        manifest: The checkpoint's. Version 1 does not record its held-out episodes.
        source: Under the checkpoint's embodiment.
        mixture: The settings that split the source, if it is known to be that of the checkpoint's run.
    """
    episodes = manifest.held_out_episodes(source)
    if episodes is None and mixture is not None:
        episodes = np.flatnonzero(in_split(source, mixture.validation_fraction, "validation")).tolist()
    if episodes is not None:
        return Selection(source, episodes, "held out")
    return Selection(source, range(source.episodes), "unseen" if manifest.held_out else "unknown")


def as_configs(data: Datasets) -> list[SourceConfig]:
    datasets = [data] if isinstance(data, Dataset) else data
    if "" in datasets:
        raise InputError("A dataset's path is empty: give its folder or its hub id.")
    return [as_config(dataset) for dataset in datasets]


def revealing(source: Source, target: str) -> Source:
    """Gives the source with something that it withheld from training, such as `wrists`, to serve as ground truth."""
    return source.revealing(target)
