"""Our own format: budgeted DCT coefficients, spelt with a fitted vocabulary.

A codec's ids travel flat: sequence i is `ids[bounds[i]:bounds[i + 1]]`. `size` is steps times channels.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from importlib import import_module

import numpy as np

from motion_tokenizer.checks import Refused
from motion_tokenizer.coding import alphabet
from motion_tokenizer.coding.quantiser import MARGIN, Quantiser
from motion_tokenizer.coding.vocabulary import Spellings, Token, Trie

# numba and scipy load only when something is first coded. An import statement would cost a microsecond a call.
imported = cache(import_module)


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
        rows = self.quantiser.analyse(windows)
        ids, bounds = self.encode_rows(rows, windows.shape[2])
        if (limit := self.quantiser.budget.value_tolerance) is None:
            return ids, bounds
        # A delta's error is at most twice its path's, so a strictness of about 4 holds any window.
        units = self.quantiser.budget.units(windows.shape[2])
        enough = 4 * float(np.mean(np.square(units / limit)))
        for strictness in (enough**0.5, enough):
            decoded = np.empty(windows.shape)
            self.decode(ids, bounds, decoded)
            over = np.square(decoded - windows).mean(axis=(1, 2)) > MARGIN * limit**2
            if not over.any():
                break
            try:
                finer = self.encode_rows(rows[over], windows.shape[2], strictness)
            except Refused as refusal:
                raise Refused(int(np.flatnonzero(over)[refusal.index]), refusal.reason) from None
            ids, bounds = _replace_sequences((ids, bounds), over, finer)
        return ids, bounds

    def encode_rows(
        self, rows: np.ndarray, channels: int, strictness: float = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Encode coefficients with a squared error of at most the budget's over `strictness`."""
        layout = self.quantiser.layout(rows.shape[1] // channels, channels)
        if strictness != 1:
            layout = layout._replace(shares=strictness * layout.shares)
        ids, bounds, failed = imported("motion_tokenizer.coding.search").encode(
            rows, layout, self._trie, self._spellings
        )
        if failed >= 0:
            raise Refused(
                failed, "is too large to hold within the tolerance; check its units, or fit with a larger one"
            )
        return ids[: bounds[-1]], bounds

    def decode(self, ids: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
        layout = self.quantiser.layout(*out.shape[1:])
        rows = np.zeros((len(out), len(layout.lanes)))
        failed = imported("motion_tokenizer.coding.expand").expand(
            ids, bounds, *self._spellings, layout.step_sizes, layout.lanes, rows
        )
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


def _replace_sequences(
    old: tuple[np.ndarray, np.ndarray], which: np.ndarray, new: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Put the `new` sequences in the place of the `old` ones where the mask `which` is true."""
    (old_ids, old_bounds), (new_ids, new_bounds) = old, new
    starts, lengths = old_bounds[:-1].copy(), np.diff(old_bounds)
    starts[which], lengths[which] = len(old_ids) + new_bounds[:-1], np.diff(new_bounds)
    bounds = np.concatenate([[0], lengths.cumsum()])
    sources = np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], lengths)
    return np.concatenate([old_ids, new_ids])[sources], bounds
