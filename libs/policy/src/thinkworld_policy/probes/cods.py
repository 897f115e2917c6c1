"""The CoD that a model writes for each sample, and those that the analyses substitute for it."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from thinkworld_episodes import Embodiment, InputError, Sample
from thinkworld_policy.model.generation import cod_of, generate
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.probes.prefilling import BATCH, Prefilled, prefill_batches
from thinkworld_policy.processing.processor import motion_of

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Cods:
    """One sample's CoDs, as the motion tokenizer's ids. A model that was never taught CoDs has none."""

    embodiment: Embodiment | None = None
    generated: Tokens | None = None
    """The motion tokens that it wrote, up to the first token of another kind."""
    well_formed: bool = False
    """Whether `</think>` followed them, and they decode."""
    state: NDArray[np.float32] | None = None
    """The last hidden state of the `</think>` after them."""
    motion: NDArray[np.floating] | None = None
    """The measured wrist deltas, where the sample has them."""
    true: Tokens | None = None
    shuffled: Tokens | None = None
    """`generated` in another order, unless it has fewer than two different tokens."""
    donor: Tokens | None = None
    """What was generated for another sample of this embodiment, if there is one."""
    donor_shares_episode: bool = False
    """True only where no other episode had a sample of this embodiment."""


@torch.no_grad()
def write_cods(
    model: ThinkWorld,
    samples: Sequence[Sample],
    *,
    episodes: Sequence[Hashable] | None = None,
    seed: int = 0,
    batch: int = BATCH,
    max_tokens: int = 256,
) -> list[Cods]:
    """Samples a CoD for each sample at temperature 1, as RL does, and prepares the CoDs to compare it with.

    Args:
        model: One that writes no CoD gives empty `Cods`.
        samples: Robot or human samples, not questions.
        episodes: Each sample's episode, so that its donor comes from another one.
        seed: A CoD depends on it and on its sample's index, not on `batch`.
        batch: How many samples run at once.
        max_tokens: A CoD that has not closed by then is malformed.

    Returns:
        The CoDs of each sample, which every analysis takes as `cods`.
    """
    episodes = range(len(samples)) if episodes is None else episodes
    if len(episodes) != len(samples):
        raise InputError(f"There are {len(episodes)} episodes for {len(samples)} samples: name one for each.")
    if seed < 0 or max_tokens < 1:
        raise InputError(f"The seed is {seed} and max_tokens {max_tokens}: give at least 0 and 1.")
    if not model.manifest.thinks:
        return [Cods()] * len(samples)
    batches = prefill_batches(model, samples, batch)
    written = [cods for prefilled in batches for cods in _write(model, prefilled, seed, max_tokens)]
    return _with_donors(written, episodes, np.random.default_rng(seed))


def cods_for(
    model: ThinkWorld, samples: Sequence[Sample], cods: Sequence[Cods] | None, seed: int, batch: int
) -> Sequence[Cods]:
    """Returns the caller's CoDs, or samples new ones if there are none."""
    if cods is None:
        return write_cods(model, samples, seed=seed, batch=batch)
    if len(cods) != len(samples):
        raise InputError(
            f"There are {len(cods)} CoDs for {len(samples)} samples: pass those of these samples."
        )
    return cods


def require_thinking(model: ThinkWorld) -> None:
    if not model.manifest.thinks:
        raise InputError("This model writes no CoD: use one whose VLM SFT had wrist poses.")


def _write(model: ThinkWorld, prefilled: Prefilled, seed: int, max_tokens: int) -> Iterator[Cods]:
    vocabulary, tokenizer = model.processor.vocabulary, model.processor.motion_tokenizer
    rngs = [np.random.default_rng([seed, 1 + index]) for index in prefilled.indices]
    uniforms = torch.from_numpy(np.stack([rng.random((1, max_tokens), dtype=np.float32) for rng in rngs]))
    generation = generate(model, prefilled.cache, uniforms.to(model.device))
    closing = torch.full_like(generation.tokens[..., :1], vocabulary.end_think)
    hidden, _ = model.extend(generation.cache, closing, torch.ones_like(closing, dtype=torch.bool))
    states = hidden[:, 0, 0].float().cpu().numpy()
    tokens, lengths = generation.tokens[:, 0].tolist(), generation.mask[:, 0].sum(-1).tolist()
    for row, sample in enumerate(prefilled.samples):
        sampled = tokens[row][: lengths[row]]
        generated = tuple(token - vocabulary.motions.start for token in sampled[:-1])
        motion = None if sample.wrists is None else motion_of(sample.wrists)
        yield Cods(
            embodiment=sample.embodiment,
            generated=generated,
            well_formed=cod_of(model, sampled, prefilled.examples[row].window) is not None,
            state=states[row],
            motion=motion,
            true=None if motion is None else tuple(tokenizer.encode(motion[None])[0]),
            shuffled=_shuffle(generated, rngs[row]),
        )


def _shuffle(tokens: Tokens, rng: np.random.Generator) -> Tokens:
    """Reorders the tokens, never into the same order. By chance, half of all two-token CoDs would keep theirs."""
    shuffled = tokens
    while shuffled == tokens and len(set(tokens)) > 1:
        shuffled = tuple(rng.permutation(tokens).tolist())
    return shuffled


def _with_donors(written: list[Cods], episodes: Sequence[Hashable], rng: np.random.Generator) -> list[Cods]:
    """Gives each sample the CoD of a random other one of its embodiment, from another episode if there is one."""
    by_embodiment: dict[Embodiment | None, dict[Hashable, list[int]]] = {}
    for index, cods in enumerate(written):
        by_embodiment.setdefault(cods.embodiment, {}).setdefault(episodes[index], []).append(index)
    for by_episode in by_embodiment.values():
        ring = [index for group in by_episode.values() for index in group]
        if len(ring) < 2:
            continue
        one_episode, end = len(by_episode) == 1, 0
        groups = [[index] for index in ring] if one_episode else list(by_episode.values())
        # Each group is one stretch of the ring, and its donors are drawn from the rest, starting at its end.
        for group in groups:
            end += len(group)
            for index in group:
                donor = written[ring[(end + rng.integers(len(ring) - len(group))) % len(ring)]]
                written[index] = replace(
                    written[index], donor=donor.generated, donor_shares_episode=one_episode
                )
    return written
