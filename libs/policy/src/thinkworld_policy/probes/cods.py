"""The CoD that a model writes for each sample, and those that the analyses put in its place."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from thinkworld_episodes import Embodiment, InputError, Sample
from thinkworld_policy.model.generation import cod_of, generate
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.probes.reading import BATCH, Chunk, read_chunks
from thinkworld_policy.processing.processor import motion_of

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Cods:
    """One sample's, as the motion tokenizer's ids. A model that was never taught CoDs has none."""

    embodiment: Embodiment | None = None
    generated: Tokens | None = None
    """The motion tokens that it wrote before anything else."""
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
    """Samples at temperature 1, as RL does. A CoD depends on the seed and its sample's place, not on `batch`.

    `episodes` names each sample's episode, so that its donor comes from another one.
    """
    episodes = range(len(samples)) if episodes is None else episodes
    if len(episodes) != len(samples):
        raise InputError(f"There are {len(episodes)} episodes for {len(samples)} samples: name one for each.")
    if seed < 0 or max_tokens < 1:
        raise InputError(f"The seed is {seed} and max_tokens {max_tokens}: give at least 0 and 1.")
    if not model.manifest.thinks:
        return [Cods()] * len(samples)
    chunks = read_chunks(model, samples, batch)
    written = [cods for chunk in chunks for cods in _write(model, chunk, seed, max_tokens)]
    return _with_donors(written, episodes, np.random.default_rng(seed))


def cods_for(
    model: ThinkWorld, samples: Sequence[Sample], cods: Sequence[Cods] | None, seed: int, batch: int
) -> Sequence[Cods]:
    """The caller's CoDs, or else new ones."""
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


def _write(model: ThinkWorld, chunk: Chunk, seed: int, max_tokens: int) -> Iterator[Cods]:
    vocabulary, tokenizer = model.processor.vocabulary, model.processor.motion_tokenizer
    rngs = [np.random.default_rng([seed, 1 + place]) for place in chunk.places]
    uniforms = torch.from_numpy(np.stack([rng.random((1, max_tokens), dtype=np.float32) for rng in rngs]))
    generation = generate(model, chunk.context, uniforms.to(model.device))
    closing = torch.full_like(generation.tokens[..., :1], vocabulary.end_think)
    hidden, _ = model.extend(generation.cache, closing, torch.ones_like(closing, dtype=torch.bool))
    states = hidden[:, 0, 0].float().cpu().numpy()
    tokens, lengths = generation.tokens[:, 0].tolist(), generation.mask[:, 0].sum(-1).tolist()
    for row, sample in enumerate(chunk.samples):
        said = tokens[row][: lengths[row]]
        generated = tuple(token - vocabulary.motions.start for token in said[:-1])
        motion = None if sample.wrists is None else motion_of(sample.wrists)
        yield Cods(
            embodiment=sample.embodiment,
            generated=generated,
            well_formed=cod_of(model, said, chunk.examples[row].window) is not None,
            state=states[row],
            motion=motion,
            true=None if motion is None else tuple(tokenizer.encode(motion[None])[0]),
            shuffled=_shuffle(generated, rngs[row]),
        )


def _shuffle(tokens: Tokens, rng: np.random.Generator) -> Tokens:
    """Never the same order: by chance, half of all two-token CoDs would keep theirs."""
    shuffled = tokens
    while shuffled == tokens and len(set(tokens)) > 1:
        shuffled = tuple(rng.permutation(tokens).tolist())
    return shuffled


def _with_donors(written: list[Cods], episodes: Sequence[Hashable], rng: np.random.Generator) -> list[Cods]:
    bodies: dict[Embodiment | None, dict[Hashable, list[int]]] = {}
    for place, cods in enumerate(written):
        bodies.setdefault(cods.embodiment, {}).setdefault(episodes[place], []).append(place)
    for groups in bodies.values():
        alone = len(groups) == 1
        line, first = [place for group in groups.values() for place in group], 0
        # In this line each episode is one stretch, and a donor is drawn from the rest of the ring.
        for group in ([place] for place in line) if alone else groups.values():
            first += len(group)
            for place in group if len(line) > 1 else ():
                donor = line[(first + rng.integers(len(line) - len(group))) % len(line)]
                written[place] = replace(
                    written[place], donor=written[donor].generated, donor_shares_episode=alone
                )
    return written
