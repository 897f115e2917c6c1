"""The batches of each step. They depend on the seed and the step alone, so any step can be resumed."""

import signal
from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass, field

from torch.utils.data import DataLoader, Dataset

from thinkworld_episodes import InputError, Mixture
from thinkworld_policy import AugmentationConfig, Batch, Example, Processor, TooLongError, collate
from thinkworld_trainer.faults import STOP_SIGNALS
from thinkworld_trainer.machine import Machine

_ATTEMPTS = 50


@dataclass(frozen=True)
class Stream:
    """One kind of batch that a stage draws at each of `steps`."""

    mixture: Mixture
    batch: int
    steps: range
    seed: int
    targets: Collection[str]
    augmentation: AugmentationConfig | None = None
    imagine_actions: bool = True
    """Whether samples that have actions take the future loss too."""
    name: str = "main"


@dataclass
class StepData:
    """One rank's share of a step: the micro-batches of each stream, by name."""

    batches: dict[str, list[Batch]] = field(default_factory=dict)
    dropped: int = 0
    """Over-length samples that others replaced."""


@dataclass(frozen=True)
class Steps(Dataset[StepData | Exception]):
    streams: Sequence[Stream]
    processor: Processor
    action_width: int
    machine: Machine

    def __getitem__(self, step: int) -> StepData | Exception:
        data, size = StepData(), self.machine.config.micro_batch
        rank, ranks = self.machine.rank, self.machine.ranks
        try:
            for stream in self.streams:
                if step in stream.steps:
                    first, stop = (step * stream.batch + stream.batch * r // ranks for r in (rank, rank + 1))
                    examples = [self.example(stream, index, data) for index in range(first, stop)]
                    # Like lengths together: attention then pads little, and the tower sees few sizes at a time.
                    examples.sort(key=lambda example: -len(example.prompt.ids))
                    data.batches[stream.name] = [
                        collate(examples[i : i + size], self.action_width)
                        for i in range(0, stop - first, size)
                    ]
        except (ValueError, OSError) as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.
        return data

    def load(self, steps: range, workers: int = 0) -> Generator[StepData, None, None]:
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            collate_fn=_as_is,
            worker_init_fn=_ignore_stop,
        )
        for data in loader:
            if isinstance(data, Exception):
                raise data
            yield data

    def example(self, stream: Stream, index: int, data: StepData) -> Example:
        for attempt in range(_ATTEMPTS):
            # Replacements come from far beyond any step of the run.
            place = index + (attempt and ((index * _ATTEMPTS + attempt) * 7919 + 2**40))
            sample, targets = stream.mixture[place], set(stream.targets)
            if sample.actions is not None and not stream.imagine_actions:
                targets.discard("future")
            try:
                return self.processor.example(sample, stream.seed << 64 | place, targets, stream.augmentation)
            except TooLongError as error:
                data.dropped += 1
                cause = error
        raise InputError(f"{_ATTEMPTS} samples in a row were too long. {cause}")


def _as_is(data: object) -> object:
    return data


def _ignore_stop(worker: int) -> None:
    """Ctrl-C and schedulers signal the workers too, and the main process needs them until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
