"""Whether RL learned motion from pictures: how far sampled CoDs stray from paths that training never saw."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from motion_tokenizer import path_errors
from thinkworld_episodes import Mixture, Sample
from thinkworld_policy import ThinkWorld, TooLongError, collate, load_model, motion_of, to_device
from thinkworld_policy.checkpoint.folders import locate
from thinkworld_policy.checkpoint.storage import load_manifest
from thinkworld_policy.model.generation import cods_of, generate
from thinkworld_trainer.data import Data, with_wrists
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
            ("", list(map(with_wrists, videos))),
            ("labelled_", data.only(config.replay_sources).sources),
        ]
    }
    if not held_out[""]:
        return {}
    measures: dict[str, Measure] = {}
    trained = load_manifest(locate(after))
    for when, checkpoint in {"before": before, "after": after}.items():
        model = load_model(checkpoint).to(machine.device)
        # `before` may be an `init` that knew other data.
        model.adopt(trained.embodiments, trained.statistics)
        model.bf16 = machine.bf16_for(model)
        for prefix, mixture in held_out.items():
            sampled, still = _errors(model, mixture, config.max_cod_tokens, machine.config.micro_batch)
            if sampled.values:
                measures |= {f"{prefix}{when}": sampled, f"{prefix}no_motion": still}
    return measures


def _errors(model: ThinkWorld, mixture: Mixture, max_tokens: int, at_once: int) -> tuple[Measure, Measure]:
    """Of the model's CoDs, and of predicting no motion."""
    sampled, still, rng = Measure([], []), Measure([], []), np.random.default_rng(0)
    windows = _windows(model, mixture)
    while chunk := list(islice(windows, at_once)):
        samples = [sample for _, sample in chunk]
        uniforms = torch.from_numpy(rng.random((len(samples), _CANDIDATES, max_tokens), np.float32))
        for (episode, sample), decoded in zip(chunk, _motions(model, samples, uniforms), strict=True):
            assert sample.wrists is not None
            true = motion_of(sample.wrists)
            errors = path_errors(np.broadcast_to(true, decoded.shape), decoded)[0]
            sampled.values.append(float(errors.clip(max=_LARGEST_ERROR).mean()))
            still.values.append(float(path_errors(true, 0 * true)[0]))
            sampled.groups.append(episode)
    return sampled, still._replace(groups=sampled.groups)


def _windows(model: ThinkWorld, mixture: Mixture) -> Iterator[tuple[str, Sample]]:
    """With their episodes' names, and without those too long for the model."""
    for place in range(min(_WINDOWS, mixture.windows)):
        (source, episode, _), sample = mixture.locate(place), mixture[place]
        with suppress(TooLongError):
            model.processor.prompt(sample.observation, sample.embodiment)
            yield f"{source.name}/{episode}", sample


def _motions(
    model: ThinkWorld, samples: Sequence[Sample], uniforms: Tensor
) -> Iterator[NDArray[np.floating]]:
    """`[candidates, steps, channels]` for each sample. A malformed CoD moves nothing."""
    batch = to_device(collate([model.processor.example(s, 0, targets=()) for s in samples], 0), model.device)
    with torch.no_grad():
        generation = generate(model, model.prefill(batch.prompts), uniforms.to(model.device))
    for cods, (steps, channels) in zip(cods_of(model, generation, batch.windows), batch.windows, strict=True):
        decoded = np.zeros((len(cods), steps, channels))
        if formed := [cod for cod in cods if cod is not None]:
            motions = model.processor.motion_tokenizer.decode(formed, steps=steps, channels=channels)
            decoded[[cod is not None for cod in cods]] = motions
        yield decoded
