"""The DCT, arranged so that distance between coefficients is the error that the budget counts."""

from functools import lru_cache

import numpy as np

from motion_tokenizer.budget import Kind


@lru_cache(maxsize=128)
def transforms(kind: Kind, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The [steps, steps] matrices from a channel to its coefficients, and back.

    Wrist deltas are judged by their running sum, where the cosines are no longer orthogonal.
    Gram-Schmidt from the lowest frequency up mends that: the first k coefficients still span the first k
    cosines, and give the closest path that those can draw. Coefficients are RMS amplitudes, so a motion
    has about the same ones at any frame rate.
    """
    # Written out, since importing scipy.fft would cost more than every other import together.
    cosines = np.cos(np.pi / steps * np.outer(np.arange(steps) + 0.5, np.arange(steps)))
    judged = np.tri(steps) if kind == "wrist" else np.eye(steps)
    orthonormal, triangle = np.linalg.qr(judged @ cosines)
    orthonormal *= np.sign(np.diag(triangle))
    analysis = orthonormal.T @ judged / np.sqrt(steps)
    synthesis = np.linalg.solve(judged, orthonormal) * np.sqrt(steps)
    # BLAS multiplies small column-major matrices a fifth sooner.
    return np.asfortranarray(analysis), np.asfortranarray(synthesis)
