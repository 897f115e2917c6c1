"""Whether RL learned motion from pictures: how far sampled CoDs stray from paths that training never saw."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from motion_tokenizer import path_errors
from thinkworld_episodes import Mixture, Sample, Source
from thinkworld_policy import ThinkWorld, collate, load_model, motion_of, to_device
from thinkworld_policy.thinking import cods_of, speak
from thinkworld_trainer.data import Data
from thinkworld_trainer.intervals import Measure
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.stages.rl import RlConfig

_WINDOWS, _CANDIDATES = 768, 4
_LARGEST_ERROR = 1.0
"""Metres. One stray token can decode to kilometres, and would decide the mean alone."""


def measure_path_error(
    before: str | Path, after: str | Path, data: Data, config: RlConfig, machine: Machine
) -> dict[str, Measure]:
    """In metres, on held-out episodes. Empty unless one of RL's sources has wrist poses that it withholds."""
    videos = [source for source in data.only(config.sources).sources if "wrists" in source.config.withhold]
    held_out = {
        prefix: replace(data, sources=sources).mixture({"wrists"}, 0, "validation", load_future=False)
        for prefix, sources in [
            ("", list(map(_with_wrists, videos))),
            ("labelled_", data.only(config.replay_sources).sources),
        ]
    }
    if not held_out[""]:
        return {}
    measures = {}
    for when, checkpoint in ("before", before), ("after", after):
        model = load_model(checkpoint).to(machine.device)
        model.bf16 = machine.bf16_for(model)
        for prefix, mixture in held_out.items():
            if mixture:
                sampled, still = _errors(model, mixture, config.max_cod_tokens, machine.config.micro_batch)
                measures |= {f"{prefix}{when}": sampled, f"{prefix}no_motion": still}
    return measures


def _with_wrists(source: Source) -> Source:
    kept = tuple(name for name in source.config.withhold if name != "wrists")
    return replace(source, config=source.config.model_copy(update={"withhold": kept}))


def _errors(model: ThinkWorld, mixture: Mixture, max_tokens: int, at_once: int) -> tuple[Measure, Measure]:
    """Of the model's CoDs, and of predicting no motion."""
    places, rng = range(min(_WINDOWS, mixture.windows)), np.random.default_rng(0)
    episodes = [f"{source.name}/{episode}" for source, episode, _ in map(mixture.locate, places)]
    sampled, still = Measure([], episodes), Measure([], episodes)
    for first in places[::at_once]:
        samples = [mixture[place] for place in places[first : first + at_once]]
        chance = torch.from_numpy(rng.random((len(samples), _CANDIDATES, max_tokens), np.float32))
        for sample, decoded in zip(samples, _motions(model, samples, chance), strict=True):
            assert sample.wrists is not None
            true = motion_of(sample.wrists)
            errors = path_errors(np.broadcast_to(true, decoded.shape), decoded)[0]
            sampled.values.append(float(errors.clip(max=_LARGEST_ERROR).mean()))
            still.values.append(float(path_errors(true, 0 * true)[0]))
    return sampled, still


def _motions(model: ThinkWorld, samples: Sequence[Sample], chance: Tensor) -> Iterator[NDArray[np.floating]]:
    """`[candidates, steps, channels]` for each sample. A malformed CoD moves nothing."""
    batch = to_device(collate([model.processor.example(s, 0, targets=()) for s in samples], 0), model.device)
    with torch.no_grad():
        speech = speak(model, model.read(batch.prompts), chance.to(model.device))
    for cods, (steps, channels) in zip(cods_of(model, speech, batch.windows), batch.windows, strict=True):
        decoded = np.zeros((len(cods), steps, channels))
        if formed := [cod for cod in cods if cod is not None]:
            motions = model.processor.motion_tokenizer.decode(formed, steps=steps, channels=channels)
            decoded[[cod is not None for cod in cods]] = motions
        yield decoded
