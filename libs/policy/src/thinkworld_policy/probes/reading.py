"""Runs the prompts of plain samples, a few at a time."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from thinkworld_episodes import InputError, Sample
from thinkworld_policy.backbones.attention import KVCache
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.batch import Example, Turn, collate_prompts, to_device

BATCH = 4


class Chunk(NamedTuple):
    places: range
    samples: list[Sample]
    examples: list[Example]
    context: KVCache


def read_chunks(
    model: ThinkWorld, samples: Sequence[Sample], batch: int, targets: Collection[str] = ()
) -> Iterator[Chunk]:
    if batch < 1:
        raise InputError(f"The batch is {batch}: give 1 or more.")
    for first in range(0, len(samples), batch):
        places = range(first, min(first + batch, len(samples)))
        own = [samples[place] for place in places]
        for place, sample in zip(places, own, strict=True):
            if sample.answer is not None:
                raise InputError(f"Sample {place} is a question, which has no motion: leave it out.")
            if "future" in targets and sample.future is None:
                raise InputError(f"Sample {place} has no future frame to compare with: leave it out.")
        examples = [model.processor.example(sample, 0, targets) for sample in own]
        prompts = collate_prompts([e.prompt for e in examples], [e.pixels for e in examples])
        yield Chunk(places, own, examples, model.prefill(to_device(prompts, model.device)))


def turn_of(model: ThinkWorld, cod: Sequence[int] | None) -> Turn:
    """The CoD between its tags, then the future queries. With None, the queries alone."""
    vocabulary, queries = model.processor.vocabulary, range(-1, -1 - model.manifest.future_queries, -1)
    if cod is None:
        return Turn(queries)
    return Turn([vocabulary.think, *(vocabulary.motions[i] for i in cod), vocabulary.end_think, *queries])
