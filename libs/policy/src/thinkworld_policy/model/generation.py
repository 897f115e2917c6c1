"""Sampling CoDs and imagining where they lead. All the candidates for a prompt share one pass over it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from thinkworld_policy.backbones.attention import KVCache
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.batch import Turns


@dataclass(frozen=True)
class Thoughts:
    tokens: Tensor
    """`[B, K, T]`: what was sampled after `<think>`, up to and including the first token that is not motion."""
    mask: Tensor
    log_probs: Tensor
    cods: list[list[list[int] | None]]
    """For each prompt and candidate the motion tokenizer's ids, or None if the CoD is malformed."""
    imagined: Tensor
    """`[B, K, patches, features]`."""


class Generation(NamedTuple):
    """The first three are as in `Thoughts`."""

    tokens: Tensor
    mask: Tensor
    log_probs: Tensor
    context: KVCache
    """After `<think>` and all but the last of each candidate's tokens, whose place `</think>` takes."""


@torch.no_grad()
def generate(model: ThinkWorld, context: KVCache, uniforms: Tensor) -> Generation:
    """Samples at temperature 1 from the whole vocabulary.

    `uniforms [B, K, most tokens]` holds one uniform number for each token to be drawn, so that a candidate does
    not depend on which prompts share its batch.
    """
    vocabulary = model.processor.vocabulary
    token = torch.full(uniforms.shape[:2], vocabulary.think, device=uniforms.device)
    alive = torch.ones_like(token, dtype=torch.bool)
    steps = []
    for draw in uniforms.unbind(-1):
        hidden, context = model.extend(context, token[..., None], alive[..., None])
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
    return Generation(tokens, mask, log_probs, context)


@torch.no_grad()
def think(
    model: ThinkWorld,
    context: KVCache,
    windows: Sequence[tuple[int, int]],
    uniforms: Tensor,
    scorer: tuple[ThinkWorld, KVCache] | None = None,
) -> Thoughts:
    """Samples CoDs as `generate` does, and imagines the future after each.

    A `scorer` is another model with its own reading of the prompts, which then does the imagining.
    """
    generation, vocabulary = generate(model, context, uniforms), model.processor.vocabulary
    closing = [vocabulary.end_think, *range(-1, -1 - model.manifest.future_queries, -1)]
    ids = generation.tokens.new_tensor(closing).expand(*uniforms.shape[:2], -1)
    mask = torch.ones_like(ids, dtype=torch.bool)
    if scorer is not None:
        ids = torch.cat([F.pad(generation.tokens[..., :-1], (1, 0), value=vocabulary.think), ids], dim=-1)
        mask = torch.cat([generation.mask, mask], dim=-1)
    imaginer, heard = scorer or (model, generation.context)
    imagined = imaginer.forward_suffix(heard, Turns(ids, mask, torch.zeros_like(mask))).imagined
    assert imagined is not None
    return Thoughts(
        *generation[:3], cods_of(model, generation, windows), imagined.unflatten(0, uniforms.shape[:2])
    )


def cods_of(
    model: ThinkWorld, generation: Generation, windows: Sequence[tuple[int, int]]
) -> list[list[list[int] | None]]:
    """`cod_of` for each prompt and candidate."""
    groups = zip(generation.tokens.tolist(), generation.mask.sum(-1).tolist(), windows, strict=True)
    return [
        [cod_of(model, said[:length], window) for said, length in zip(group, lengths, strict=True)]
        for group, lengths, window in groups
    ]


def score(model: ThinkWorld, context: KVCache, tokens: Tensor, mask: Tensor) -> Tensor:
    """The log-probabilities `[B, K, T]` of sampled tokens, under the same distribution that `think` uses."""
    ids = F.pad(tokens, (1, 0), value=model.processor.vocabulary.think)
    # A turn's last token predicts nothing, so only those before it are run.
    turns = Turns(ids, F.pad(mask, (0, 1)), supervised=F.pad(mask, (1, 0)))
    return model.forward_suffix(context, turns).log_probs[..., 1:]


def cod_of(model: ThinkWorld, said: list[int], window: tuple[int, int]) -> list[int] | None:
    """The motion tokenizer's ids in what was sampled, or None unless it is closed and decodes."""
    processor = model.processor
    *motion, last = said
    cod = [token - processor.vocabulary.motions.start for token in motion]
    closed = last == processor.vocabulary.end_think
    return (
        cod
        if closed and processor.motion_tokenizer.is_valid(cod, steps=window[0], channels=window[1])
        else None
    )
