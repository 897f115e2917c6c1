"""Re-expresses the wrist motion of a person, or of another robot, as more data of one robot."""

from collections.abc import Sequence

from thinkworld_episodes.config import MixtureConfig
from thinkworld_episodes.source import Source


def retarget_sources(sources: Sequence[Source], config: MixtureConfig) -> list[Source]:
    """Re-expresses each source that has `retarget` as more data of a robot among the others.

    Args:
        sources: From `open_sources`.
        config: Its `validation_fraction` keeps the robot's held-out episodes out of the fit.

    Returns:
        The sources in the same order. Those without `retarget` are unchanged.

    Raises:
        InputError: If there is no such robot, or a source has no window that the robot can follow.
    """
    # It needs the readers' packages, which a robot that only runs a policy need not have.
    from thinkworld_episodes.retargeting.sources import retarget

    return [
        retarget(source, sources, config) if source.config.retarget and not source.is_retargeted else source
        for source in sources
    ]
