"""Makes each step's micro-batches. They depend on the seed and the step alone, so any step can be resumed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from thinkworld_episodes import Mixture
from thinkworld_episodes.sampling.windows import Split
from thinkworld_policy.processing.augmentation import AugmentationConfig
from thinkworld_policy.processing.batch import Batch, Example, collate
from thinkworld_policy.processing.micro_batches import MemoryLimit, group_examples
from thinkworld_policy.processing.processor import Processor, TooLongError

_ATTEMPTS = 50
EVERY_STEP = range(2**32)


@dataclass(frozen=True)
class Stream:
    """One kind of batch that training draws at each of `steps`."""

    mixture: Mixture
    batch: int
    seed: int
    targets: Collection[str]
    steps: range = EVERY_STEP
    augmentation: AugmentationConfig | None = None
    imagine_actions: bool = True
    """Whether samples that have actions take the future loss too."""
    name: str = "main"


@dataclass
class StepBatches:
    """One rank's part of a step: the micro-batches of each stream, by its name."""

    streams: dict[str, list[Batch]] = field(default_factory=dict)
    dropped: int = 0
    """Samples that were too long, and that others replaced."""

    def __len__(self) -> int:
        return sum(map(len, self.streams.values()))

    def pin_memory(self) -> "StepBatches":
        """Called by torch's `DataLoader`, in a thread of its own."""
        pinned = {name: [batch.pin_memory() for batch in batches] for name, batches in self.streams.items()}
        return StepBatches(pinned, self.dropped)


@dataclass(frozen=True)
class BatchMaker:
    """Gives one rank's micro-batches for any step. It holds no weights, so it travels cheaply to loader processes."""

    streams: Mapping[Split, Sequence[Stream]]
    processor: Processor
    action_width: int
    micro_batch: int | MemoryLimit
    rank: int = 0
    world_size: int = 1

    def __call__(self, split: Split, step: int) -> StepBatches:
        made = StepBatches()
        for stream in self.streams[split]:
            if step in stream.steps:
                first = step * stream.batch + stream.batch * self.rank // self.world_size
                stop = step * stream.batch + stream.batch * (self.rank + 1) // self.world_size
                examples = [self.example(stream, index, made) for index in range(first, stop)]
                made.streams[stream.name] = self.micro_batches(examples)
        return made

    def micro_batches(self, examples: Sequence[Example]) -> list[Batch]:
        """Splits and collates one rank's examples of a step."""
        return [collate(group, self.action_width) for group in group_examples(examples, self.micro_batch)]

    def example(self, stream: Stream, index: int, made: StepBatches) -> Example:
        """Prepares the stream's `index`-th sample. One that is too long is replaced, and counted in `made`."""
        for attempt in range(_ATTEMPTS):
            # Replacements come from far beyond any step of the run.
            position = index + (index * _ATTEMPTS + attempt) * 7919 + 2**40 if attempt else index
            sample, targets = stream.mixture[position], set(stream.targets)
            if sample.actions is not None and not stream.imagine_actions:
                targets.discard("future")
            try:
                return self.processor.example(
                    sample, stream.seed << 64 | position, targets, stream.augmentation
                )
            except TooLongError as error:
                made.dropped += 1
                cause = error
        raise TooLongError(f"{_ATTEMPTS} samples in a row were too long. {cause}")

    def too_long(self, stream: Stream) -> list[str]:
        """Names the stream's sources of which no sample fits the model, judged by `_ATTEMPTS` of each."""
        names = []
        for source in stream.mixture.sources:
            alone = Mixture([source], stream.mixture.config, seed=stream.seed, needs=source.targets)
            try:
                self.example(Stream(alone, 1, stream.seed, stream.targets), 0, StepBatches())
            except TooLongError:
                names.append(source.name)
        return names
