"""Opened sources together with the way that they are mixed."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from thinkworld_episodes.config import MixtureConfig, Settings, SourceConfig
from thinkworld_episodes.errors import InputError
from thinkworld_episodes.sampling.mixture import Mixture
from thinkworld_episodes.sampling.windows import Split
from thinkworld_episodes.source import Source


class CorpusConfig(Settings):
    """A recipe's `[data]` table."""

    sources: tuple[SourceConfig, ...] = ()
    mixture: MixtureConfig = MixtureConfig()


@dataclass(frozen=True)
class Corpus:
    sources: Sequence[Source]
    config: MixtureConfig

    def only(self, names: Sequence[str] | None) -> "Corpus":
        """Keeps the named sources. None keeps all. A corpus with no sources accepts any name."""
        if names is None or not self.sources:
            return self
        known = [source.name for source in self.sources]
        if unknown := set(names) - set(known):
            raise InputError(
                f"The recipe draws from a source {min(unknown)}, but has only {', '.join(known)}: name those."
            )
        return Corpus([source for source in self.sources if source.name in names], self.config)

    @property
    def awaiting_labels(self) -> list[str]:
        """The names of the sources whose actions are to come from the model's own CoDs."""
        return [source.name for source in self.sources if source.awaits_labels]

    def offers(self, target: str) -> bool:
        """Whether any source can feed a target, such as `actions`."""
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
        share: float = 1,
        **changes: object,
    ) -> Mixture:
        """Returns the `Mixture` of these sources, with `changes` made to its settings."""
        config = self.config.model_copy(update=changes)
        return Mixture(
            self.sources,
            config,
            seed=seed,
            needs=set(needs),
            split=split,
            load_future=load_future,
            share=share,
        )
