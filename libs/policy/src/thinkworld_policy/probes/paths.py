"""The wrist path that a generated CoD decodes to, beside the measured one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from motion_tokenizer import path_errors
from thinkworld_episodes import Sample
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.probes.cods import Cods, cods_for, require_thinking
from thinkworld_policy.probes.reading import BATCH


class DecodedPaths(NamedTuple):
    """A path is `[steps + 1, hands, 3]`, in metres from where each wrist starts."""

    decoded: list[NDArray[np.float64] | None]
    """None where the CoD is malformed."""
    true: list[NDArray[np.float64] | None]
    """None where the sample has no wrist poses."""
    error: NDArray[np.float64]
    """The RMS distance between the two, or NaN where either is missing."""
    no_motion: NDArray[np.float64]
    """The error of predicting that nothing moves, or NaN where `true` is missing."""


def decoded_paths(
    model: ThinkWorld,
    samples: Sequence[Sample],
    *,
    cods: Sequence[Cods] | None = None,
    seed: int = 0,
    batch: int = BATCH,
) -> DecodedPaths:
    require_thinking(model)
    paths = DecodedPaths([], [], np.full(len(samples), np.nan), np.full(len(samples), np.nan))
    for place, own in enumerate(cods_for(model, samples, cods, seed, batch)):
        decoded = None
        if own.well_formed and own.embodiment and own.generated is not None:
            (decoded,) = model.processor.motion_tokenizer.decode(
                [own.generated], steps=own.embodiment.steps, channels=6 * own.embodiment.hands
            )
        paths.decoded.append(_path(decoded))
        paths.true.append(_path(own.motion))
        if own.motion is not None:
            paths.no_motion[place] = path_errors(own.motion, np.zeros_like(own.motion))[0]
            if decoded is not None:
                paths.error[place] = path_errors(own.motion, decoded)[0]
    return paths


def _path(deltas: NDArray[np.floating] | None) -> NDArray[np.float64] | None:
    if deltas is None:
        return None
    moves = deltas.reshape(len(deltas), -1, 6)[..., :3]
    return np.cumsum(np.concatenate([np.zeros_like(moves[:1]), moves]), axis=0, dtype=np.float64)
