"""Imagined features under each CoD condition, beside the observed ones."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from future_imagination import DinoTarget, feature_metrics
from thinkworld_episodes import InputError, Sample
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.probes.cods import Cods, Tokens
from thinkworld_policy.probes.prefilling import imagining_turns, prefill_batches
from thinkworld_policy.processing.batch import Frame

CONDITIONS = ("generated", "true", "shuffled", "empty", "donor", "absent", "copy")
"""`empty` is `<think></think>`, `absent` has no tags either, and `copy` is the current frame's features."""

Target = DinoTarget | Callable[[Sequence[Frame]], Tensor] | None
"""The model's DINO, or a cache in front of it. With None it is loaded anew."""


class Imagined(NamedTuple):
    """One sample's `[patches, features]` maps."""

    observed: Tensor
    maps: dict[str, Tensor]
    """For those of `CONDITIONS` that the sample has."""

    def cosines(self, condition: str) -> tuple[float, float]:
        """The mean cosine with the observed features on all patches, and on the quarter that changed most."""
        whole, moving = feature_metrics(
            self.maps[condition][None], self.observed[None], self.maps["copy"][None]
        )
        return float(whole), float(moving)


def conditions_of(cods: Cods) -> dict[str, Tokens | None]:
    """The CoD under each condition that the sample has. None is no CoD and no tags."""
    present = {name: getattr(cods, name) for name in ("generated", "true", "shuffled", "donor")}
    return {name: cod for name, cod in present.items() if cod is not None} | {"empty": (), "absent": None}


@torch.no_grad()
def imagine(
    model: ThinkWorld, samples: Sequence[Sample], cods: Sequence[Cods], target: Target, batch: int
) -> Iterator[Imagined]:
    """Imagines each sample's future under each of its conditions, which share one pass over its prompt."""
    _ = model.future_head  # Refuses a model without one before any work is done.
    encode = _encoder(model, target)
    for prefilled in prefill_batches(model, samples, batch, {"future", "current"}):
        observed = encode([example.future for example in prefilled.examples if example.future]).cpu()
        maps = {"copy": encode([example.current for example in prefilled.examples if example.current]).cpu()}
        conditions = [conditions_of(cods[index]) for index in prefilled.indices]
        for name in set().union(*conditions):
            turns = imagining_turns(model, [own.get(name) for own in conditions])
            imagined = model.forward_suffix(prefilled.cache, turns).imagined
            assert imagined is not None
            if not imagined.isfinite().all():
                raise InputError("The model imagined NaN or infinity: its checkpoint is damaged or diverged.")
            maps[name] = imagined.cpu()
        for row, own in enumerate(conditions):
            yield Imagined(observed[row], {n: maps[n][row] for n in CONDITIONS if n in own or n == "copy"})


def _encoder(model: ThinkWorld, target: Target) -> Callable[[Sequence[Frame]], Tensor]:
    if target is not None and not isinstance(target, DinoTarget):
        return target
    dino = DinoTarget(model.manifest.target).to(model.device) if target is None else target
    return lambda frames: dino([frame.pixels for frame in frames])
