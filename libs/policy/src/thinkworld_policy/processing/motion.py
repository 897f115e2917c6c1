"""Fits the motion tokenizer to the wrist paths of a corpus."""

from pydantic import PositiveFloat, PositiveInt

from motion_tokenizer import MotionTokenizer
from thinkworld_episodes import wrist_paths
from thinkworld_episodes.config import Settings
from thinkworld_episodes.sampling.corpus import Corpus
from thinkworld_policy.processing.processor import motion_of


class TokenizerConfig(Settings):
    """The motion tokenizer is fitted on the training split, unless `pretrained` names a folder or hub id."""

    pretrained: str | None = None
    vocab_size: PositiveInt = 2048
    tolerance: PositiveFloat = 0.003
    """RMS error of the wrist's path, in metres."""
    rotation_tolerance: PositiveFloat | None = None
    """In radians; by default the tokenizer's own."""
    windows: PositiveInt = 200_000


def motion_tokenizer_for(corpus: Corpus, config: TokenizerConfig, seed: int) -> MotionTokenizer:
    """Returns the tokenizer that `config` describes, or the default one if the corpus has no wrist poses."""
    if config.pretrained:
        return MotionTokenizer.from_pretrained(config.pretrained)
    paths = wrist_paths(corpus.sources, corpus.config, count=config.windows, seed=seed)
    if not (windows := [motion_of(path) for path in paths]):
        return MotionTokenizer.default()
    return MotionTokenizer.fit(
        windows, config.tolerance, config.rotation_tolerance, config.vocab_size, kind="wrist"
    )
