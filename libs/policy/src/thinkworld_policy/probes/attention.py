"""The paper's Figures 8 and 13: where in the images the CoD and the future tokens look."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkworld_episodes import InputError, Sample
from thinkworld_policy.backbones.attention import KVCache, attention_weights, turn_mask
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.probes.cods import Cods, cods_for
from thinkworld_policy.probes.prefilling import imagining_turns, prefill_batches

_LAST_LAYERS = 4


class AttentionMaps(NamedTuple):
    """One sample's attention. Each map is `[rows, columns]` over an image's tokens, and is a share of all attention.

    The keys are in the prompt's order: `history 0` and so on, then the cameras. Qwen3-VL sees two history
    frames as one image.
    """

    cod: dict[str, NDArray[np.float32]]
    """The mean over layers, heads and the tokens from `<think>` to `</think>`."""
    future: dict[str, NDArray[np.float32]]
    """Likewise over the future queries."""
    layers: tuple[int, ...]
    """Counted from 0."""


@torch.no_grad()
def attention_maps(
    model: ThinkWorld,
    samples: Sequence[Sample],
    *,
    layers: Sequence[int] | None = None,
    cods: Sequence[Cods] | None = None,
    seed: int = 0,
) -> list[AttentionMaps]:
    """Measures how much the CoD's tokens and the future queries attend to each visual token.

    Args:
        model: With its future head. One that writes no CoD is given the empty one.
        samples: They run one at a time.
        layers: The layers to average, as indices into a list. By default the last four.
        cods: `write_cods` of these samples. By default they are sampled with `seed`.

    Returns:
        The maps of each sample.
    """
    _ = model.future_head  # Without it there are no queries to embed.
    every = range(len(model.backbone.language.layers))
    layers = every[-_LAST_LAYERS:] if layers is None else layers
    if len(layers) == 0 or not all(-len(every) <= layer < len(every) for layer in layers):
        raise InputError(f"The layers are {list(layers)}: name some of this model's 0 to {every[-1]}.")
    chosen = tuple(sorted({every[layer] for layer in layers}))
    cods = cods_for(model, samples, cods, seed, batch=1)
    results, queries, chat = [], model.manifest.future_queries, model.processor.chat
    for (index,), (sample,), (example,), cache in prefill_batches(model, samples, batch=1):
        weights, prompt = _weights(model, cache, cods[index].generated or (), chosen), example.prompt
        cameras = [name for name in sample.embodiment.cameras if name in sample.observation.images]
        history = [f"history {i}" for i in range(len(prompt.images) - len(cameras))]
        from_cod, from_future = weights[:-queries].mean(0), weights[-queries:].mean(0)
        maps = AttentionMaps({}, {}, chosen)
        for name, image, span in zip(history + cameras, prompt.images, prompt.spans, strict=True):
            maps.cod[name] = from_cod[span.start : span.stop].view(chat.token_rows(image), -1).numpy()
            maps.future[name] = from_future[span.start : span.stop].view(chat.token_rows(image), -1).numpy()
        results.append(maps)
    return results


def _weights(model: ThinkWorld, cache: KVCache, cod: Sequence[int], layers: Sequence[int]) -> Tensor:
    """The attention `[turn's tokens, all tokens]` after one prompt, as a mean over layers and heads."""
    turns = imagining_turns(model, [cod])
    queries: list[Tensor] = []
    with model.autocast():
        _, cache = model.backbone.extend(cache, model.embed(turns.ids), turns.mask, queries)
    allowed = turn_mask(cache.visible, turns.ids.shape[-1])
    each = [attention_weights(queries[layer], cache.keys[layer], allowed)[0].mean(0) for layer in layers]
    return torch.stack(each).mean(0).cpu()
