"""Measures whether RL learned motion from video: how far sampled CoDs stray from paths that training never saw."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from motion_tokenizer import path_errors
from thinkworld_episodes import Mixture, MixtureConfig, Sample, Source
from thinkworld_evaluation.hardware import Hardware
from thinkworld_evaluation.intervals import Measure
from thinkworld_evaluation.sources import named, revealing
from thinkworld_policy import ThinkWorld, TooLongError, collate, load_model, motion_of, to_device
from thinkworld_policy.checkpoint.folders import locate
from thinkworld_policy.checkpoint.storage import load_manifest
from thinkworld_policy.model.generation import cods_of, generate

_WINDOWS, _CANDIDATES = 768, 4
_LARGEST_ERROR = 1.0
"""Metres. One stray token can decode to kilometres, and would decide the mean alone."""


def measure_path_error(
    before: str | Path,
    after: str | Path,
    sources: Sequence[Source],
    mixture: MixtureConfig,
    rl: Mapping[str, Any],
    hardware: Hardware,
    backbone: Any = None,
) -> dict[str, Measure]:
    """Measures the path error of two checkpoints on held-out episodes, in metres.

    `rl` is the recipe's table. The result is empty unless one of RL's sources withholds its wrist poses.
    Otherwise it has `before`, `after` and `no_motion`, and the same with `labelled_` for the replay's sources.
    """
    videos = [source for source in named(sources, rl["sources"]) if "wrists" in source.config.withhold]
    held_out = {
        prefix: Mixture(own, mixture, seed=0, needs={"wrists"}, split="validation", load_future=False)
        for prefix, own in [
            ("", [revealing(source, "wrists") for source in videos]),
            ("labelled_", named(sources, rl["replay_sources"])),
        ]
    }
    if not held_out[""]:
        return {}
    measures: dict[str, Measure] = {}
    trained = load_manifest(locate(after))
    for when, checkpoint in {"before": before, "after": after}.items():
        model = load_model(checkpoint, backbone=backbone).to(hardware.device)
        # `before` may be an `init` that knew other data.
        model.manifest = model.manifest.model_copy(
            update={"embodiments": trained.embodiments, "statistics": trained.statistics}
        )
        model.bf16 = hardware.bf16_for(model)
        for prefix, windows in held_out.items():
            sampled, still = _errors(model, windows, rl["max_cod_tokens"], hardware.micro_batch)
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
    for index in range(min(_WINDOWS, mixture.windows)):
        (source, episode, _), sample = mixture.locate(index), mixture[index]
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
