"""Chooses among opened sources, and reveals what they withheld from training."""

from collections.abc import Sequence
from dataclasses import replace

from thinkworld_episodes import InputError, Source


def named(sources: Sequence[Source], names: Sequence[str] | None) -> list[Source]:
    """Gives the sources with these names, or all of them for None."""
    if names is None:
        return list(sources)
    known = [source.name for source in sources]
    if unknown := sorted(set(names) - set(known)):
        raise InputError(
            f"The recipe draws from a source {unknown[0]}, but has only {', '.join(known)}: name those."
        )
    return [source for source in sources if source.name in names]


def revealing(source: Source, target: str) -> Source:
    """Gives the source with a target that it withheld from training, such as `wrists`, as ground truth."""
    withhold = tuple(name for name in source.config.withhold if name != target)
    return replace(source, config=source.config.model_copy(update={"withhold": withhold}))
