"""Sampling CoDs and imagining where they lead. All the candidates for a prompt share one pass over it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from thinkworld_policy.backbones.attention import KVCache
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.batch import Turns, assistant_turn


class Generation(NamedTuple):
    """`K` sampled candidates for each of `B` prompts."""

    tokens: Tensor
    """`[B, K, T]`: what was sampled after `<think>`, up to and including the first token that is not motion."""
    mask: Tensor
    """`[B, K, T]`: false on padding."""
    log_probs: Tensor
    """`[B, K, T]`: of each sampled token."""
    cache: KVCache
    """It holds `<think>` and all but the last of each candidate's tokens, so `</think>` can be appended."""


@dataclass(frozen=True)
class Thoughts:
    """Sampled CoDs with their imagined futures. The first three fields are as in `Generation`."""

    tokens: Tensor
    mask: Tensor
    log_probs: Tensor
    cods: list[list[list[int] | None]]
    """For each prompt and candidate the motion tokenizer's ids, or None if the CoD is malformed."""
    imagined: Tensor
    """`[B, K, patches, features]`."""


@torch.no_grad()
def generate(model: ThinkWorld, cache: KVCache, uniforms: Tensor) -> Generation:
    """Samples CoDs at temperature 1 from the whole vocabulary.

    Args:
        model: The model.
        cache: `model.prefill` of `B` prompts.
        uniforms: `[B, K, most tokens]`, a number in [0, 1) for each token to be drawn. Passing the randomness in
            keeps a candidate independent of which prompts share its batch.
    """
    vocabulary = model.processor.vocabulary
    token = torch.full(uniforms.shape[:2], vocabulary.think, device=uniforms.device)
    alive = torch.ones_like(token, dtype=torch.bool)
    steps = []
    for draw in uniforms.unbind(-1):
        hidden, cache = model.extend(cache, token[..., None], alive[..., None])
        scores = model.next_log_probs(hidden[:, :, 0])
        cumulative = scores.exp().cumsum(-1)
        chosen = torch.searchsorted(cumulative, draw[..., None] * cumulative[..., -1:], right=True)
        chosen = chosen.clamp(max=scores.shape[-1] - 1)
        token = chosen[..., 0]
        steps.append((token * alive, alive, scores.gather(-1, chosen)[..., 0] * alive))
        alive = alive & (token >= vocabulary.motions.start) & (token < vocabulary.motions.stop)
        if not alive.any():
            break
    tokens, mask, log_probs = (torch.stack(column, dim=-1) for column in zip(*steps, strict=True))
    return Generation(tokens, mask, log_probs, cache)


@torch.no_grad()
def think(
    model: ThinkWorld,
    cache: KVCache,
    windows: Sequence[tuple[int, int]],
    uniforms: Tensor,
    scorer: tuple[ThinkWorld, KVCache] | None = None,
) -> Thoughts:
    """Samples CoDs, and imagines the future after each. A malformed one is closed where it broke off.

    Args:
        model: The model.
        cache: `model.prefill` of `B` prompts.
        windows: For each prompt, the steps and channels that its CoD must decode to, as `batch.windows`.
        uniforms: As for `generate`.
        scorer: Another model with its own cache of the prompts, which then does the imagining.
    """
    generation, vocabulary = generate(model, cache, uniforms), model.processor.vocabulary
    opening, *closing = assistant_turn(vocabulary, (), model.manifest.future_queries).ids
    ids = generation.tokens.new_tensor(closing).expand(*uniforms.shape[:2], -1)
    mask = torch.ones_like(ids, dtype=torch.bool)
    if scorer is not None:  # Its cache holds the prompts alone.
        ids = torch.cat([F.pad(generation.tokens[..., :-1], (1, 0), value=opening), ids], dim=-1)
        mask = torch.cat([generation.mask, mask], dim=-1)
    imaginer, prefix = scorer or (model, generation.cache)
    imagined = imaginer.forward_suffix(prefix, Turns(ids, mask, torch.zeros_like(mask))).imagined
    assert imagined is not None
    cods = cods_of(model, generation, windows)
    return Thoughts(*generation[:3], cods, imagined.unflatten(0, uniforms.shape[:2]))


def score(model: ThinkWorld, cache: KVCache, tokens: Tensor, mask: Tensor) -> Tensor:
    """Computes the log-probabilities `[B, K, T]` of `Generation.tokens` under `model`, with gradients."""
    # A turn's last token predicts nothing, so only those before it are run:
    #   ids          <think>  m  m  </think>
    #   run          x        x  x  .
    #   supervised   .        x  x  x
    ids = F.pad(tokens, (1, 0), value=model.processor.vocabulary.think)
    turns = Turns(ids, F.pad(mask, (0, 1)), supervised=F.pad(mask, (1, 0)))
    return model.forward_suffix(cache, turns).log_probs[..., 1:]


def cods_of(
    model: ThinkWorld, generation: Generation, windows: Sequence[tuple[int, int]]
) -> list[list[list[int] | None]]:
    """Applies `cod_of` to each prompt's candidates."""
    groups = zip(generation.tokens.tolist(), generation.mask.sum(-1).tolist(), windows, strict=True)
    return [
        [cod_of(model, tokens[:length], window) for tokens, length in zip(group, lengths, strict=True)]
        for group, lengths, window in groups
    ]


def cod_of(model: ThinkWorld, tokens: list[int], window: tuple[int, int]) -> list[int] | None:
    """The motion tokenizer's ids in sampled tokens, or None unless they end in `</think>` and decode."""
    processor = model.processor
    *motion, last = tokens
    if last != processor.vocabulary.end_think:
        return None
    cod = [token - processor.vocabulary.motions.start for token in motion]
    return cod if processor.motion_tokenizer.is_valid(cod, steps=window[0], channels=window[1]) else None
