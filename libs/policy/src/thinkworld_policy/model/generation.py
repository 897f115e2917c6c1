"""Sampling CoDs and imagining where they lead. All the candidates for a prompt share one pass over it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from action_expert import Graphed
from thinkworld_policy.backbones.attention import KVCache
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.batch import Turns, assistant_turn

_GPU_ROOM, _CPU_ROOM = 64, 8
"""The cache grows by this many tokens of each turn at a time. On a GPU, each size is one CUDA graph."""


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
    scorer_log_probs: Tensor | None = None
    """`[B, K, T]`: of each sampled token under the scorer, if there is one."""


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
    groups, room = token.shape[1], _GPU_ROOM if token.is_cuda else _CPU_ROOM
    used, turns, steps = cache.visible.shape[2], torch.arange(groups, device=token.device), []
    # Within one autocast, the weights are rounded once for all the steps.
    with model.autocast():
        for index, draw in enumerate(uniforms.unbind(-1)):
            if index % room == 0:
                cache = cache.resized(used + groups * min(room, uniforms.shape[2] - index), groups)
                step = _decoding_step(model, cache)
            scores = step(token, alive, used + turns)
            cache.next_position.add_(alive)
            used += groups
            cumulative = scores.exp().cumsum(-1)
            chosen = torch.searchsorted(cumulative, draw[..., None] * cumulative[..., -1:], right=True)
            chosen = chosen.clamp(max=scores.shape[-1] - 1)
            token = chosen[..., 0]
            steps.append((token * alive, alive, scores.gather(-1, chosen)[..., 0] * alive))
            alive = alive & (token >= vocabulary.motions.start) & (token < vocabulary.motions.stop)
            if not alive.any():
                break
    tokens, mask, log_probs = (torch.stack(column, dim=-1) for column in zip(*steps, strict=True))
    return Generation(tokens, mask, log_probs, cache.resized(used, groups))


def decode(model: ThinkWorld, cache: KVCache, token: Tensor, alive: Tensor, slots: Tensor) -> Tensor:
    """`Backbone.decode` from ids `[B, K]` to the next token's log-probabilities `[B, K, vocabulary]`."""
    return model.next_log_probs(
        model.backbone.decode(cache, model.backbone.language.embed_tokens(token), alive, slots)
    )


def _decoding_step(model: ThinkWorld, cache: KVCache) -> Callable[..., Tensor]:
    step = partial(decode, model, cache)
    return Graphed(step, model.device) if model.device.type == "cuda" else step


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
    if scorer is None:
        output, log_probs = (
            model.forward_suffix(generation.cache, Turns.of(ids, mask, torch.zeros_like(mask))),
            None,
        )
    else:  # Its cache holds the prompts alone, so it reads the CoDs too, and scores them on the way.
        ids = torch.cat([F.pad(generation.tokens[..., :-1], (1, 0), value=opening), ids], dim=-1)
        supervised = F.pad(generation.mask, (1, len(closing) - 1))
        turns = Turns.of(ids, torch.cat([generation.mask, mask], dim=-1), supervised)
        output = scorer[0].forward_suffix(
            scorer[1], replace(turns, labels=generation.tokens[generation.mask])
        )
        log_probs = output.log_probs[..., 1 : 1 + generation.tokens.shape[2]]
    assert output.imagined is not None
    cods = cods_of(model, generation, windows)
    return Thoughts(*generation[:3], cods, output.imagined.unflatten(0, uniforms.shape[:2]), log_probs)


def score(model: ThinkWorld, cache: KVCache, tokens: Tensor, mask: Tensor) -> Tensor:
    """Computes the log-probabilities `[B, K, T]` of `Generation.tokens` under `model`, with gradients."""
    return model.forward_suffix(cache, scoring_turns(model, tokens, mask)).log_probs[..., 1:]


def scoring_turns(model: ThinkWorld, tokens: Tensor, mask: Tensor) -> Turns:
    """The turns `[B, K, 1 + T]` that `score` teacher-forces."""
    # A turn's last token predicts nothing, so only those before it are run:
    #   ids          <think>  m  m  </think>
    #   run          x        x  x  .
    #   supervised   .        x  x  x
    ids = F.pad(tokens, (1, 0), value=model.processor.vocabulary.think)
    return Turns.of(ids, F.pad(mask, (0, 1)), supervised=F.pad(mask, (1, 0)))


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
