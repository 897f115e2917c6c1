"""The wrist path that a generated CoD decodes to, and how far it is from the measured one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from motion_tokenizer import path_errors
from thinkworld_episodes import Sample
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.probes.cods import Cods, cods_for, require_thinking
from thinkworld_policy.probes.prefilling import BATCH

_LARGEST_ERROR = 1.0
"""Metres. One stray token can decode to kilometres, and would decide a mean alone."""


class DecodedPaths(NamedTuple):
    """One entry for each sample. A path is `[steps + 1, hands, 3]`, in metres from where each wrist starts."""

    decoded: list[NDArray[np.float64] | None]
    """None where the CoD is malformed."""
    true: list[NDArray[np.float64] | None]
    """None where the sample has no wrist poses."""
    error: NDArray[np.float64]
    """`path_error`, in which a malformed CoD moves nothing. NaN where `true` is None."""
    no_motion: NDArray[np.float64]
    """The error of predicting that nothing moves. NaN where `true` is None."""


def decode_cods(
    model: ThinkWorld, cods: Sequence[Sequence[int] | None], window: tuple[int, int]
) -> NDArray[np.float64]:
    """Decodes CoDs to wrist deltas. A malformed one moves nothing.

    Args:
        model: Whose motion tokenizer decodes.
        cods: The motion tokenizer's ids, or None for a malformed CoD.
        window: The steps and channels to decode to.

    Returns:
        `[len(cods), steps, channels]`, in metres and radians.
    """
    steps, channels = window
    deltas = np.zeros((len(cods), steps, channels))
    if well_formed := [cod for cod in cods if cod is not None]:
        decoded = model.processor.motion_tokenizer.decode(well_formed, steps=steps, channels=channels)
        deltas[[cod is not None for cod in cods]] = decoded
    return deltas


def path_error(true: NDArray[np.floating], predicted: NDArray[np.floating]) -> NDArray[np.floating]:
    """The RMS distance between a true wrist path and predicted ones, in metres, and at most 1.

    Args:
        true: Wrist deltas `[steps, channels]`.
        predicted: `[..., steps, channels]`.

    Returns:
        `[...]`.
    """
    return np.minimum(path_errors(np.broadcast_to(true, predicted.shape), predicted)[0], _LARGEST_ERROR)


def decoded_paths(
    model: ThinkWorld,
    samples: Sequence[Sample],
    *,
    cods: Sequence[Cods] | None = None,
    seed: int = 0,
    batch: int = BATCH,
) -> DecodedPaths:
    """Decodes each sample's generated CoD, and compares its path with the measured one.

    Args:
        model: One that writes CoDs.
        samples: Those without wrist poses get a decoded path and no error.
        cods: `write_cods` of these samples. By default they are sampled with `seed`.
        batch: How many samples run at once.
    """
    require_thinking(model)
    paths = DecodedPaths([], [], np.full(len(samples), np.nan), np.full(len(samples), np.nan))
    for index, written in enumerate(cods_for(model, samples, cods, seed, batch)):
        assert written.embodiment is not None
        window = written.embodiment.steps, 6 * written.embodiment.hands
        (deltas,) = decode_cods(model, [written.generated if written.well_formed else None], window)
        paths.decoded.append(_path(deltas) if written.well_formed else None)
        paths.true.append(None if written.motion is None else _path(written.motion))
        if written.motion is not None:
            paths.error[index] = path_error(written.motion, deltas)
            paths.no_motion[index] = path_error(written.motion, np.zeros_like(written.motion))
    return paths


def _path(deltas: NDArray[np.floating]) -> NDArray[np.float64]:
    moves = deltas.reshape(len(deltas), -1, 6)[..., :3]
    return np.cumsum(np.concatenate([np.zeros_like(moves[:1]), moves]), axis=0, dtype=np.float64)
