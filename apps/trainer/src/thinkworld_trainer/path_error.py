"""Whether RL learned motion from pictures: how far sampled CoDs stray from paths that training never saw."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch

from motion_tokenizer import path_errors
from thinkworld_episodes import Mixture, Sample, Source
from thinkworld_policy import ThinkWorld, collate, load_model, motion_of, think, to_device
from thinkworld_trainer.data import Data
from thinkworld_trainer.intervals import Measure
from thinkworld_trainer.machine import Machine
from thinkworld_trainer.stages.rl import RlConfig

_WINDOWS, _CANDIDATES = 768, 4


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
    places = range(min(_WINDOWS, mixture.windows))
    episodes = [f"{source.name}/{episode}" for source, episode, _ in map(mixture.locate, places)]
    rng, samples = np.random.default_rng(0), map(mixture.__getitem__, places)
    rows: list[tuple[float, float]] = []
    for first in samples:
        batch = list(chain([first], islice(samples, at_once - 1)))
        rows += _batch_errors(model, batch, rng.random((len(batch), _CANDIDATES, max_tokens), np.float32))
    return Measure([sampled for sampled, _ in rows], episodes), Measure(
        [still for _, still in rows], episodes
    )


@torch.no_grad()
def _batch_errors(
    model: ThinkWorld, samples: Sequence[Sample], chance: np.ndarray
) -> list[tuple[float, float]]:
    """Each window's mean error over its candidates, and that of no motion, which is a malformed one's too."""
    examples = [model.processor.example(sample, 0, targets=()) for sample in samples]
    batch = to_device(collate(examples, 0), model.device)
    thoughts = think(
        model, model.read(batch.prompts), batch.windows, torch.from_numpy(chance).to(model.device)
    )
    rows = []
    for sample, cods, (steps, channels) in zip(samples, thoughts.cods, batch.windows, strict=True):
        assert sample.wrists is not None
        decoded = model.processor.motion_tokenizer.decode(
            [*(cod or [] for cod in cods)], steps=steps, channels=channels
        )
        decoded[[cod is None for cod in cods]] = 0
        true = motion_of(sample.wrists)
        errors = path_errors(np.broadcast_to(true, decoded.shape), decoded)[0]
        rows.append((float(errors.mean()), float(path_errors(true, 0 * true)[0])))
    return rows
