"""Runs the prompts of plain samples, a few at a time."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from thinkworld_episodes import InputError, Sample
from thinkworld_policy.backbones.attention import KVCache
from thinkworld_policy.model.vla import ThinkWorld
from thinkworld_policy.processing.batch import (
    Example,
    Turns,
    assistant_turn,
    collate_prompts,
    collate_turns,
    to_device,
)

BATCH = 4


class Prefilled(NamedTuple):
    """A few samples, with their indices among all and the KV cache of their prompts."""

    indices: range
    samples: list[Sample]
    examples: list[Example]
    cache: KVCache


def prefill_batches(
    model: ThinkWorld, samples: Sequence[Sample], batch: int, targets: Collection[str] = ()
) -> Iterator[Prefilled]:
    """Prefills `batch` samples at a time. Their examples hold the `targets`, as in `Processor.example`."""
    if batch < 1:
        raise InputError(f"The batch is {batch}: give 1 or more.")
    for first in range(0, len(samples), batch):
        indices = range(first, min(first + batch, len(samples)))
        chosen = [samples[index] for index in indices]
        for index, sample in zip(indices, chosen, strict=True):
            if sample.answer is not None:
                raise InputError(f"Sample {index} is a question, which has no motion: leave it out.")
            if "future" in targets and sample.future is None:
                raise InputError(f"Sample {index} has no future frame to compare with: leave it out.")
        examples = [model.processor.example(sample, 0, targets) for sample in chosen]
        prompts = collate_prompts([e.prompt for e in examples], [e.pixels for e in examples])
        yield Prefilled(indices, chosen, examples, model.prefill(to_device(prompts, model.device)))


def imagining_turns(model: ThinkWorld, cods: Sequence[Sequence[int] | None]) -> Turns:
    """For each prompt, the turn that imagines after its CoD, on the model's device. No token is supervised."""
    vocabulary, queries = model.processor.vocabulary, model.manifest.future_queries
    turns = [assistant_turn(vocabulary, cod, queries, supervised=False) for cod in cods]
    return to_device(collate_turns(turns), model.device)
