"""The paper's Figures 7 and 12: imagined and observed features as colours."""

from collections.abc import Sequence
from typing import NamedTuple

from future_imagination import pca_colors
from thinkworld_episodes import Image, Sample
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.probes.cods import Cods, cods_for
from thinkworld_policy.probes.imagining import Target, imagine
from thinkworld_policy.probes.prefilling import BATCH


class FeatureColors(NamedTuple):
    """One sample's maps, one pixel per patch. They share a projection, so equal colours are equal features."""

    observed: Image
    imagined: dict[str, Image]
    """For those of `CONDITIONS` that the sample has."""


def feature_colors(
    model: ThinkWorld,
    samples: Sequence[Sample],
    *,
    cods: Sequence[Cods] | None = None,
    target: Target = None,
    seed: int = 0,
    batch: int = BATCH,
) -> list[FeatureColors]:
    """Colours each sample's observed and imagined features by their first three principal components.

    Args:
        model: With its future head.
        samples: Each needs a future frame.
        cods: `write_cods` of these samples. By default they are sampled with `seed`.
        target: The model's `DinoTarget`, or a `CachedTarget`. By default it is loaded anew.
        batch: How many samples run at once.
    """
    results = []
    for imagined in imagine(model, samples, cods_for(model, samples, cods, seed, batch), target, batch):
        observed, *maps = (
            colors.numpy() for colors in pca_colors(imagined.observed, *imagined.maps.values())
        )
        results.append(FeatureColors(observed, dict(zip(imagined.maps, maps, strict=True))))
    return results
