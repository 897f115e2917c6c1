"""The public tokenizer: checks its input, cuts it into blocks and hands those to a codec."""

import math
import os
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from motion_tokenizer.budget import DEFAULT_TOLERANCE, ErrorBudget, Kind
from motion_tokenizer.checks import Refused, as_numbers, check_finite, check_shape, flatten_ids
from motion_tokenizer.coding import alphabet
from motion_tokenizer.coding.codec import BudgetCodec
from motion_tokenizer.coding.fast_codec import FastCodec
from motion_tokenizer.coding.vocabulary import DEFAULT_VOCAB_SIZE
from motion_tokenizer.errors import InputError
from motion_tokenizer.fitting.fit import fit_codec

# Numbers per block: the working arrays stay in the CPU's cache, whatever the size of the batch.
BLOCK = 1 << 15


class MotionTokenizer:
    """Turns windows [steps, channels] into token ids and back. Get one from `fit`, `default` or `from_pretrained`.

    Example:
        >>> tokenizer = MotionTokenizer.fit(windows, tolerance=0.003, kind="wrist")
        >>> decoded = tokenizer.decode(tokenizer.encode(windows), steps=15, channels=6)
    """

    def __init__(self, codec: BudgetCodec | FastCodec) -> None:
        self._codec = codec

    @classmethod
    def fit(
        cls,
        windows: Iterable[ArrayLike],
        tolerance: float | Sequence[float] = DEFAULT_TOLERANCE,
        rotation_tolerance: float | None = None,
        vocab_size: int = DEFAULT_VOCAB_SIZE,
        *,
        kind: Kind | None = None,
    ) -> "MotionTokenizer":
        """Fit a vocabulary that holds every window within an error budget. The result is deterministic.

        Args:
            windows: [steps, channels] arrays, of any mix of shapes.
            tolerance: The most RMS error of one window. For wrist deltas it is the path error in metres. For
                values it is in their own units: one number, or one for each channel.
            rotation_tolerance: The same for a wrist's rotation, in radians; by default 2.25 times `tolerance`.
            vocab_size: The number of token ids, from 83 to 16,384.
            kind: "wrist" for `wrist_deltas`, or "values" for joints and any other chunk. Left out, 6 or 12
                channels with one tolerance are coded as wrist deltas and held to `tolerance` as values too, and
                anything else is values.

        Raises:
            InputError: If the windows or the settings are unusable, or `kind` is left out for 6 or 12 channels
                that are too large to be wrist deltas.
        """
        return cls(fit_codec(windows, tolerance, rotation_tolerance, vocab_size, kind))

    @classmethod
    def from_pretrained(
        cls, name: str | os.PathLike[str], *, revision: str | None = None
    ) -> "MotionTokenizer":
        """Open a saved tokenizer, ours or FAST's. Only JSON is read, and no code is run.

        Args:
            name: A folder or a Hugging Face hub id.
            revision: A branch, tag or commit on the hub.
        """
        from motion_tokenizer.storage import files

        return cls(files.load(name, revision))

    @classmethod
    def default(cls) -> "MotionTokenizer":
        """Open the shipped vocabulary: 2,048 tokens for wrist deltas at 3 mm. The README lists its data."""
        return cls.from_pretrained(Path(__file__).parent / "default")

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write `motion_tokenizer.json` into `folder`, whole or not at all."""
        from motion_tokenizer.storage import files

        files.save(self._codec, Path(folder).expanduser())

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""
        return self._codec.vocab_size

    @property
    def budget(self) -> ErrorBudget | None:
        """The error that no encoded window exceeds; None for a FAST vocabulary, which promises none."""
        return self._codec.quantiser.budget if isinstance(self._codec, BudgetCodec) else None

    @property
    def digits(self) -> range:
        """The ids that each give one coefficient a value, in rising order of it. A FAST vocabulary has none.

        A model that starts their embeddings out smooth need not learn each value apart from its neighbours.
        """
        return range(alphabet.FIRST_CARRY if self.budget else 0)

    def encode(self, batch: ArrayLike) -> list[list[int]]:
        """Turn windows into token ids, within the budget.

        Args:
            batch: [n, steps, channels], in the units that were fitted. As in FAST, a lone [steps, channels] is a
                batch of one.

        Returns:
            n lists of ids, of varying length.

        Raises:
            InputError: If a window holds NaN, or is too large to hold within the budget.
        """
        windows = as_numbers(batch, "the batch")
        if windows.ndim == 2:
            windows = windows[None]
        if windows.ndim != 3:
            raise ValueError(f"the batch has shape {windows.shape}; give [n, steps, channels]")
        steps, channels = self._shape(windows.shape[1], windows.shape[2])
        stride = 1 + BLOCK // (steps * channels)
        sequences: list[list[int]] = []
        for first in range(0, len(windows), stride):
            block = windows[first : first + stride]
            try:
                check_finite(block)
                ids, bounds = self._codec.encode(block)
            except Refused as refusal:
                raise InputError(f"window {first + refusal.index} {refusal.reason}") from None
            flat = ids.tolist()
            sequences += [flat[start:end] for start, end in pairwise(bounds.tolist())]
        return sequences

    __call__ = encode

    def decode(
        self,
        ids: Iterable[Sequence[int]],
        *,
        steps: int | None = None,
        channels: int | None = None,
        time_horizon: int | None = None,
        action_dim: int | None = None,
    ) -> np.ndarray:
        """Turn sequences of ids back into windows.

        Args:
            ids: n sequences, each of which `is_valid`.
            steps: The length of a window.
            channels: Its width.
            time_horizon: FAST's name for `steps`.
            action_dim: FAST's name for `channels`.

        Returns:
            Float64 [n, steps, channels], in the units that were encoded.
        """
        if steps is None:
            steps = self._codec.shape[0] if time_horizon is None else time_horizon
        if channels is None:
            channels = self._codec.shape[1] if action_dim is None else action_dim
        steps, channels = self._shape(steps, channels)
        stride = 1 + BLOCK // (steps * channels)
        sequences = _as_list(ids)
        windows = np.empty((len(sequences), steps, channels))
        for first in range(0, len(sequences), stride):
            try:
                flat, bounds = flatten_ids(sequences[first : first + stride], self._codec.vocab_size)
                self._codec.decode(flat, bounds, windows[first : first + stride])
            except Refused as refusal:
                raise ValueError(f"sequence {first + refusal.index} {refusal.reason}") from None
        return windows

    def is_valid(self, ids: Sequence[int], *, steps: int, channels: int) -> bool:
        """Return whether `decode` accepts this one sequence as a [steps, channels] window."""
        size = math.prod(self._shape(steps, channels))
        try:
            return not self._codec.problem(flatten_ids([ids], self.vocab_size)[0], size)
        except Refused:
            return False

    def allowed_next(self, ids: Sequence[int], *, steps: int, channels: int) -> np.ndarray:
        """Find the tokens that may follow a prefix, for constrained sampling. A sampler may stop wherever `is_valid`.

        Args:
            ids: The prefix, which may be empty.
            steps: The length of the window being sampled.
            channels: Its width.

        Returns:
            A bool [vocab_size] mask.
        """
        size = math.prod(self._shape(steps, channels))
        try:
            prefix = flatten_ids([ids], self.vocab_size)[0]
        except Refused as refusal:
            raise ValueError(f"the prefix {refusal.reason}") from None
        if problem := self._codec.problem(prefix, size, finished=False):
            raise ValueError(f"the prefix {problem}")
        return self._codec.allowed_next(prefix, size)

    # LeRobot's pi0-FAST decodes by hand, from these three attributes of FAST's processor.

    @property
    def scale(self) -> float:
        return self._fast().scale

    @property
    def min_token(self) -> int:
        return self._fast().min_token

    @property
    def bpe_tokenizer(self) -> SimpleNamespace:
        return SimpleNamespace(decode=self._fast().text)

    def _fast(self) -> FastCodec:
        if not isinstance(self._codec, FastCodec):
            raise AttributeError("only a FAST vocabulary has this attribute; call decode instead")
        return self._codec

    def __repr__(self) -> str:
        return f"MotionTokenizer(vocab_size={self.vocab_size}, budget={self.budget})"

    def _shape(self, steps: int | None, channels: int | None) -> tuple[int, int]:
        steps, channels = check_shape(steps, channels)
        self._codec.check_channels(channels)
        return steps, channels


def _as_list(ids: Any) -> list[Any]:
    try:
        return list(ids.tolist() if hasattr(ids, "tolist") else ids)
    except TypeError:
        raise ValueError(f"ids are a {type(ids).__name__}; give a list of sequences of ids") from None
