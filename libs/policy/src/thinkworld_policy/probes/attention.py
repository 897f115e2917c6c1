"""The paper's Figures 8 and 13: where in the pictures the CoD and the future tokens look."""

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
from thinkworld_policy.probes.reading import read_chunks, turn_of
from thinkworld_policy.processing.batch import collate_turns, to_device

_LAST_LAYERS = 4


class AttentionMaps(NamedTuple):
    """One sample's. Each map is `[rows, columns]` over a picture's tokens, and is a share of all attention.

    The keys are in the prompt's order: `history 0` and so on, then the cameras. Qwen3-VL sees two history
    frames as one picture.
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
    """`layers` are indices as in a list, by default the last four. A model with no CoD gets the empty one."""
    _ = model.future_head  # Without it there are no queries to embed.
    every = range(len(model.backbone.language.layers))
    layers = every[-_LAST_LAYERS:] if layers is None else layers
    if len(layers) == 0 or not all(-len(every) <= layer < len(every) for layer in layers):
        raise InputError(f"The layers are {list(layers)}: name some of this model's 0 to {every[-1]}.")
    chosen = tuple(sorted({every[layer] for layer in layers}))
    cods = cods_for(model, samples, cods, seed, batch=1)
    results, queries, cell = [], model.manifest.future_queries, model.processor.chat.cell
    for (place,), (sample,), (example,), context in read_chunks(model, samples, batch=1):
        weights = _weights(model, context, cods[place].generated or (), chosen)
        names = [name for name in sample.embodiment.cameras if name in sample.observation.images]
        names[:0] = (f"history {i}" for i in range(len(example.prompt.pictures) - len(names)))
        cod, future = (
            {
                name: row[span.start : span.stop].view(picture.size[0] // cell, -1).numpy()
                for name, picture, span in zip(
                    names, example.prompt.pictures, example.prompt.spans, strict=True
                )
            }
            for row in (weights[:-queries].mean(0), weights[-queries:].mean(0))
        )
        results.append(AttentionMaps(cod, future, chosen))
    return results


def _weights(model: ThinkWorld, context: KVCache, cod: Sequence[int], layers: Sequence[int]) -> Tensor:
    """`[turn's tokens, all tokens]` of one prompt, as a mean over layers and heads."""
    turns = to_device(collate_turns([turn_of(model, cod)]), model.device)
    queries: list[Tensor] = []
    with model.autocast():
        _, context = model.backbone.extend(context, model.embed(turns.ids), turns.mask, queries)
    allowed = turn_mask(context.visible, turns.ids.shape[-1])
    each = [attention_weights(queries[layer], context.keys[layer], allowed)[0].mean(0) for layer in layers]
    return torch.stack(each).mean(0).cpu()
