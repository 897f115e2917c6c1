"""The settings that `policies.py --tune` tries for each peer. Both environments import this file."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Settings:
    """How a peer is built and trained."""

    policy: Literal["act", "diffusion"]
    chunk: int = 4
    """Actions predicted at a time. On a real dataset it is always the length that is scored."""
    width: int = 128
    """Of ACT's transformer, or of the first of the U-Net's two levels."""
    decoder_layers: int = 1
    dropout: float = 0.0
    vae: bool = False
    prediction: Literal["sample", "epsilon"] = "sample"
    draws: int = 4
    """Diffusion's noise draws for each observation, which share one pass through the ResNet."""

    side: int = 64
    """Images are resized so that their longer side has this many pixels."""
    stages: int = 4
    """How many of the ResNet's four stages are kept. Fewer are faster, and give a finer feature map."""
    frozen: int = 0
    """How many of those are frozen. Their features are computed once for each frame."""
    augment: bool = False
    """Random shifts and colour gains, which need a ResNet with nothing frozen."""
    recolor: bool = False
    """Gives each frame one change of colour."""
    color_noise: float = 0.0
    """Adds to the frozen features what recolouring did to another frame's, as `tiny` does."""
    patch_dropout: float = 0.0
    relative: bool = True
    """Predicts position targets less the current state, for the channels for which ours does."""

    batch: int = 16
    rate: float = 1e-3
    backbone_rate: float = 2e-4
    weight_decay: float = 0.01
    muon: bool = False
    """Our optimizer, for the matrices outside the ResNet."""
    average: bool = False
    """Keeps a moving average of the weights, on LeRobot's default schedule."""


@dataclass(frozen=True)
class Inference:
    """How a trained peer acts."""

    executed: float = 0.5
    """The share of a chunk that is executed before the next."""
    denoising_steps: int = 5
    """Of DDIM."""


def _variants(whole: Settings) -> dict[str, Settings]:
    """The choices that both peers have, from training the whole ResNet to training none of it."""
    short = replace(whole, stages=3, dropout=0.0)
    frozen = replace(short, frozen=3, side=96, batch=32, patch_dropout=0.1)
    muon = replace(short, muon=True, rate=2e-3, backbone_rate=5e-4)
    recolored = replace(frozen, muon=True, rate=2e-3, recolor=True)
    return {
        "whole": whole,
        "short": short,
        "short-augmented": replace(short, augment=True),
        "short-muon": muon,
        "short-recolored": replace(muon, recolor=True),
        "half-frozen": replace(muon, frozen=2),
        "half-frozen-recolored": replace(muon, frozen=2, recolor=True),
        "frozen": frozen,
        "frozen-muon": replace(frozen, muon=True, rate=2e-3),
        "frozen-recolored": recolored,
        "frozen-fast": replace(recolored, rate=6e-3, weight_decay=0.1),
        "frozen-noised": replace(recolored, recolor=False, color_noise=1.2),
        "half-frozen-noised": replace(muon, frozen=2, color_noise=1.2, rate=6e-3, weight_decay=0.1),
        "frozen-wide": replace(recolored, width=2 * whole.width),
        "half-frozen-fast": replace(muon, frozen=2, recolor=True, rate=6e-3, weight_decay=0.1),
        "frozen-small": replace(frozen, muon=True, rate=2e-3, side=64),
        "frozen-deep": replace(frozen, stages=4, frozen=4, side=128),
        "frozen-long": replace(frozen, chunk=8),
    }


_ACT = _variants(Settings("act", dropout=0.1))
_DIFFUSION = _variants(Settings("diffusion", width=64, average=True))
CANDIDATES = {
    "act": _ACT | {"frozen-narrow": replace(_ACT["frozen-muon"], width=64, decoder_layers=3)},
    "diffusion": _DIFFUSION | {"short-epsilon": replace(_DIFFUSION["short"], prediction="epsilon")},
}
REAL_CANDIDATES = {
    "whole": replace(_ACT["whole"], side=96),
    "short-augmented": replace(_ACT["short-augmented"], side=96),
    "frozen": _ACT["frozen"],
    "frozen-muon": _ACT["frozen-muon"],
    "frozen-recolored": _ACT["frozen-recolored"],
    "frozen-fast": _ACT["frozen-fast"],
    "frozen-small": replace(_ACT["frozen-small"], dropout=0.1, average=True),
    "frozen-vae": replace(_ACT["frozen"], vae=True, dropout=0.1),
    "frozen-absolute": replace(_ACT["frozen"], relative=False),
}
"""ACT's, on a real dataset."""

_EXECUTED = {"half": Inference(), "quarter": Inference(executed=0.25), "all": Inference(executed=1.0)}
INFERENCE = {
    "act": _EXECUTED,
    "diffusion": _EXECUTED | {f"half-{steps}-steps": Inference(denoising_steps=steps) for steps in (2, 10)},
}
"""Tried on the best candidate's weights."""

UNTUNED = "whole", "half"
"""The candidate and the inference of a peer until `--tune` has chosen."""
