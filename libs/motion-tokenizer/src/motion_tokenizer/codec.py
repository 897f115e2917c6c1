"""Our own format: budgeted DCT coefficients, spelt with a fitted vocabulary.

A codec's ids travel flat: sequence i is `ids[bounds[i]:bounds[i + 1]]`. `size` is steps times channels.
The compiled modules are imported where they are used, so that numba loads only when something is coded.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from motion_tokenizer import alphabet
from motion_tokenizer.checks import Refused
from motion_tokenizer.quantiser import Quantiser
from motion_tokenizer.vocabulary import Spellings, Token, Trie


class BudgetCodec:
    shape: tuple[int | None, int | None] = None, None

    def __init__(self, quantiser: Quantiser, merged: Sequence[Token]) -> None:
        """The single symbols take the first ids, so anything can be spelt; `merged` takes the rest."""
        self.quantiser = quantiser
        self.merged = list(merged)
        self.tokens = [bytes([symbol]) for symbol in range(alphabet.SIZE)] + self.merged
        self.vocab_size = len(self.tokens)
        self._spellings = symbols, starts = Spellings.of(self.tokens)
        is_digit = symbols < alphabet.FIRST_CARRY
        self._advance = np.add.reduceat(is_digit, starts[:-1], dtype=np.int64)
        # A token that ends on a carry has begun one more coefficient than it has finished.
        self._reach = self._advance + ~is_digit[starts[1:] - 1]

    def __reduce__(self) -> tuple[type, tuple]:
        return BudgetCodec, (self.quantiser, self.merged)

    @cached_property
    def _trie(self) -> Trie:
        return Trie.of(self.tokens, alphabet.SIZE)

    def check_channels(self, channels: int) -> None:
        self.quantiser.budget.check_channels(channels)

    def encode(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.encode_rows(self.quantiser.analyse(windows), windows.shape[2])

    def encode_rows(self, rows: np.ndarray, channels: int) -> tuple[np.ndarray, np.ndarray]:
        from motion_tokenizer import search

        _, groups, shares = self.quantiser.layout(rows.shape[1] // channels, channels)
        ids, bounds, failed = search.encode(rows, groups, shares, self._trie, self._spellings)
        if failed >= 0:
            raise Refused(
                failed, "is too large to hold within the tolerance; check its units, or fit with a larger one"
            )
        return ids[: bounds[-1]], bounds

    def decode(self, ids: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
        from motion_tokenizer.expand import expand

        step_sizes = self.quantiser.layout(*out.shape[1:]).step_sizes
        rows = np.zeros((len(out), len(step_sizes)))
        failed = expand(ids, bounds, *self._spellings, step_sizes, rows)
        if failed >= 0:
            raise Refused(failed, self.problem(ids[bounds[failed] : bounds[failed + 1]], rows.shape[1]))
        self.quantiser.synthesise(rows, out)

    def problem(self, ids: np.ndarray, size: int, *, finished: bool = True) -> str:
        """Why the sequence, or if not `finished` any that begins so, cannot be decoded; "" if it can."""
        needed = self._advance[ids[:-1]].sum() + self._reach[ids[-1]] if len(ids) else 0
        if needed > size:
            return f"holds {needed} coefficients but the window has {size}; check steps and channels"
        return ""

    def allowed_next(self, ids: np.ndarray, size: int) -> np.ndarray:
        return self._reach <= size - self._advance[ids].sum()
