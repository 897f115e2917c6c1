"""Fits new data to a checkpoint's contract with its robots, for fine-tuning and evaluation."""

from collections.abc import Sequence

from thinkworld_episodes import MixtureConfig, Source, training_statistics
from thinkworld_policy.checkpoint.manifest import Manifest


def adopt(
    manifest: Manifest, sources: Sequence[Source], mixture_config: MixtureConfig
) -> tuple[Manifest, list[Source], MixtureConfig]:
    """Returns the manifest, the sources and the mixture's settings with which to go on from a checkpoint."""
    config = mixture_config.model_copy(
        update={"history_frames": manifest.prompt.history_frames, "max_side": manifest.max_side}
    )
    embodiments = {source.embodiment.name: source.embodiment for source in sources} | manifest.embodiments
    statistics = training_statistics(sources, config) | manifest.statistics
    adopted = manifest.model_copy(update={"embodiments": embodiments, "statistics": statistics})
    return adopted, list(sources), config
