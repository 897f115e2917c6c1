"""A run's sources, and what is fitted on them before training."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from pydantic import PositiveFloat, PositiveInt

from motion_tokenizer import MotionTokenizer
from thinkworld_episodes import InputError, Mixture, MixtureConfig, Source, SourceConfig, wrist_paths
from thinkworld_policy import motion_of
from thinkworld_trainer.engine import Settings, Split


class DataConfig(Settings):
    sources: tuple[SourceConfig, ...] = ()
    mixture: MixtureConfig = MixtureConfig()


class TokenizerConfig(Settings):
    """The motion tokenizer is fitted on the training split, unless `pretrained` names a folder or hub id."""

    pretrained: str | None = None
    vocab_size: PositiveInt = 2048
    tolerance: PositiveFloat = 0.003
    """RMS error of the wrist's path, in metres."""
    rotation_tolerance: PositiveFloat | None = None
    """In radians; by default the tokenizer's own."""
    windows: PositiveInt = 200_000


@dataclass(frozen=True)
class Data:
    sources: Sequence[Source]
    config: MixtureConfig

    def only(self, names: Sequence[str] | None) -> "Data":
        """Keeps the named sources. None keeps all. A dry run may have no sources, and then any name passes."""
        if names is None or not self.sources:
            return self
        known = [source.name for source in self.sources]
        if unknown := set(names) - set(known):
            raise InputError(
                f"The recipe draws from a source {min(unknown)}, but has only {', '.join(known)}: name those."
            )
        return Data([source for source in self.sources if source.name in names], self.config)

    def offers(self, target: str) -> bool:
        return any(target in source.targets for source in self.sources)

    def instructions(self) -> Iterator[str]:
        """Yields the instructions of up to 2,000 episodes of each source, evenly spread."""
        for source in self.sources:
            for episode in range(0, source.episodes, 1 + source.episodes // 2000):
                yield from source.instructions(episode)

    def mixture(
        self,
        needs: Collection[str],
        seed: int,
        split: Split = "train",
        load_future: bool = True,
        **changes: object,
    ) -> Mixture:
        config = self.config.model_copy(update=changes)
        return Mixture(
            self.sources, config, seed=seed, needs=set(needs), split=split, load_future=load_future
        )

    def motion_tokenizer(self, config: TokenizerConfig, seed: int) -> MotionTokenizer:
        if config.pretrained:
            return MotionTokenizer.from_pretrained(config.pretrained)
        windows = [
            motion_of(path)
            for path in wrist_paths(self.sources, self.config, count=config.windows, seed=seed)
        ]
        if not windows:
            return MotionTokenizer.default()
        return MotionTokenizer.fit(
            windows, config.tolerance, config.rotation_tolerance, config.vocab_size, kind="wrist"
        )
