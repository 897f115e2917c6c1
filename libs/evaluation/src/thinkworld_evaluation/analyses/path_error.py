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

from thinkworld_episodes import Mixture, MixtureConfig, Sample, Source
from thinkworld_episodes.sampling.corpus import Corpus
from thinkworld_evaluation.hardware import Hardware
from thinkworld_evaluation.intervals import Measure
from thinkworld_evaluation.sources import revealing
from thinkworld_policy import ThinkWorld, TooLongError, collate, load_model, motion_of, to_device
from thinkworld_policy.checkpoint.folders import locate
from thinkworld_policy.checkpoint.storage import load_manifest
from thinkworld_policy.model.generation import cods_of, generate
from thinkworld_policy.probes import decode_cods, path_error

_WINDOWS, _CANDIDATES = 768, 4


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
    corpus = Corpus(sources, mixture)
    videos = [own for own in corpus.only(rl["sources"]).sources if "wrists" in own.config.withhold]
    corpora = {
        "": Corpus([revealing(source, "wrists") for source in videos], mixture),
        "labelled_": corpus.only(rl["replay_sources"]),
    }
    held_out = {
        prefix: own.mixture({"wrists"}, 0, "validation", load_future=False) for prefix, own in corpora.items()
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


def _errors(model: ThinkWorld, mixture: Mixture, max_tokens: int, batch: int) -> tuple[Measure, Measure]:
    """Gives each window's mean error over its sampled CoDs, and the error of predicting no motion."""
    sampled, still, episodes = [], [], []
    windows, rng = _windows(model, mixture), np.random.default_rng(0)
    while chunk := list(islice(windows, batch)):
        samples = [sample for _, sample in chunk]
        uniforms = torch.from_numpy(rng.random((len(samples), _CANDIDATES, max_tokens), np.float32))
        for (episode, sample), decoded in zip(chunk, _sample_motions(model, samples, uniforms), strict=True):
            assert sample.wrists is not None
            true = motion_of(sample.wrists)
            sampled.append(float(path_error(true, decoded).mean()))
            still.append(float(path_error(true, np.zeros_like(true))))
            episodes.append(episode)
    return Measure(sampled, episodes), Measure(still, episodes)


def _windows(model: ThinkWorld, mixture: Mixture) -> Iterator[tuple[str, Sample]]:
    """Yields the samples that are not too long for the model, each with a name for its episode."""
    for index in range(min(_WINDOWS, mixture.windows)):
        (source, episode, _), sample = mixture.locate(index), mixture[index]
        with suppress(TooLongError):
            model.processor.prompt(sample.observation, sample.embodiment)
            yield f"{source.name}/{episode}", sample


def _sample_motions(
    model: ThinkWorld, samples: Sequence[Sample], uniforms: Tensor
) -> list[NDArray[np.float64]]:
    """Samples CoDs as RL does, and decodes them to `[candidates, steps, channels]` for each sample."""
    batch = to_device(collate([model.processor.example(s, 0, targets=()) for s in samples], 0), model.device)
    with torch.no_grad():
        generation = generate(model, model.prefill(batch.prompts), uniforms.to(model.device))
    candidates = cods_of(model, generation, batch.windows)
    return [decode_cods(model, cods, window) for cods, window in zip(candidates, batch.windows, strict=True)]
