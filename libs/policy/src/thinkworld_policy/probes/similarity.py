"""The paper's Table 2: how much the imagined future depends on the CoD."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkworld_episodes import Sample
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.probes.cods import Cods, cods_for
from thinkworld_policy.probes.imagining import CONDITIONS, Target, conditions_of, imagine
from thinkworld_policy.probes.prefilling import BATCH


class Similarities(NamedTuple):
    """For each of `CONDITIONS`, one value for each sample. It is NaN where the sample lacks that condition.

    Compare two conditions by their differences, which are NaN wherever either is.
    """

    all: dict[str, NDArray[np.float64]]
    """The cosine of imagined and observed features, as a mean over all patches."""
    moving: dict[str, NDArray[np.float64]]
    """Likewise over the quarter of the patches that changed most."""
    unchanged: dict[str, NDArray[np.bool_]]
    """Whether another condition's CoD equals the generated one, as a CoD too short to shuffle does."""


def similarities(
    model: ThinkWorld,
    samples: Sequence[Sample],
    *,
    cods: Sequence[Cods] | None = None,
    target: Target = None,
    seed: int = 0,
    batch: int = BATCH,
) -> Similarities:
    """Compares imagined with observed features under each of `CONDITIONS`.

    A malformed CoD is closed where it broke off, and is scored too.

    Args:
        model: With its future head.
        samples: Each needs a future frame.
        cods: `write_cods` of these samples. By default they are sampled with `seed`.
        target: The model's `DinoTarget`, or a `CachedTarget`. By default it is loaded anew.
        batch: How many samples run at once.
    """
    cods = cods_for(model, samples, cods, seed, batch)
    whole, moving = ({name: np.full(len(samples), np.nan) for name in CONDITIONS} for _ in range(2))
    unchanged = {name: np.zeros(len(samples), dtype=bool) for name in CONDITIONS}
    for index, imagined in enumerate(imagine(model, samples, cods, target, batch)):
        for name in imagined.maps:
            whole[name][index], moving[name][index] = imagined.cosines(name)
        for name, cod in conditions_of(cods[index]).items():
            unchanged[name][index] = name != "generated" and cod is not None and cod == cods[index].generated
    return Similarities(whole, moving, unchanged)
