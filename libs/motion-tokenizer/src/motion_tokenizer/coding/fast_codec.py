"""FAST's format, id for id: rounded DCT coefficients as characters, under a byte-level BPE."""

import codecs
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from motion_tokenizer.checks import Refused, flatten_ids
from motion_tokenizer.coding.codec import imported
from motion_tokenizer.coding.vocabulary import Spellings

if TYPE_CHECKING:
    from motion_tokenizer.coding.fast_encoder import Encoder

# Byte-level BPE files write the printable Latin-1 bytes as themselves and the others from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
# More characters than any window holds.
_NEVER = 1 << 30


class FastCodec:
    def __init__(
        self,
        scale: float,
        min_token: int,
        tokens: Sequence[str],
        merges: Sequence[tuple[int, int, int]],
        shape: tuple[int | None, int | None],
    ) -> None:
        """`tokens` are in id order; `merges` are (left, right, merged) ids, in the order that they apply."""
        self.scale, self.min_token, self.tokens, self.merges = scale, min_token, tokens, merges
        self.shape = shape
        self.vocab_size = len(tokens)
        # FAST's `fit` also adds raw characters. Its encoder never writes those; its decoder reads them as is.
        self._written = [
            bytes(map(_BYTES.__getitem__, t)) if _BYTES.keys() >= set(t) else b"" for t in tokens
        ]
        self._bytes = [
            written or token.encode() for written, token in zip(self._written, tokens, strict=True)
        ]
        self._spellings = Spellings.of(self._bytes)
        self._reaches: dict[bytes, np.ndarray] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return FastCodec, (self.scale, self.min_token, self.tokens, self.merges, self.shape)

    @cached_property
    def _encoder(self) -> "Encoder":
        from motion_tokenizer.coding.fast_encoder import Encoder

        return Encoder(self._written, self.merges)

    def check_channels(self, channels: int) -> None:
        """FAST takes any width."""

    def encode(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # FAST's very operations, in the input's precision, so that ties round alike. `fftpack` runs the same
        # transform as `scipy.fft` without its dispatch, which would take most of the time of one window.
        scaled = imported("scipy.fftpack").dct(windows, axis=1, norm="ortho") * self.scale
        rows = np.ascontiguousarray(scaled, np.float64).reshape(len(windows), -1)
        ids, bounds, failed = self._encoder.encode(rows, self.min_token)
        if failed >= 0:
            fate = "clamp" if np.rint(rows[failed].min()) < self.min_token else "lose"
            raise Refused(
                failed,
                f"has a coefficient outside this FAST vocabulary, which FAST would {fate}; "
                "normalise actions to [-1, 1] or use MotionTokenizer.fit",
            )
        return ids[: bounds[-1]], bounds

    def decode(self, ids: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
        rows, expand = out.reshape(len(out), -1), imported("motion_tokenizer.coding.expand").expand_utf8
        text = np.empty(4 * rows.shape[1] + 1, np.uint8)
        failed = expand(ids, bounds, *self._spellings, self.min_token, self.scale, text, rows)
        if failed >= 0:
            raise Refused(failed, self.problem(ids[bounds[failed] : bounds[failed + 1]], rows.shape[1]))
        out[:] = imported("scipy.fftpack").idct(out, axis=1, norm="ortho", overwrite_x=True)

    def problem(self, ids: np.ndarray, size: int, *, finished: bool = True) -> str:
        count, pending = self._read(ids)
        if count == _NEVER or (pending and finished):
            return "splits a FAST coefficient's bytes wrongly; sample under allowed_next"
        if count + bool(pending) > size or (finished and count < size):
            count += bool(pending)
            return f"holds {count} coefficients but the window has {size}; check steps and channels"
        return ""

    def allowed_next(self, ids: np.ndarray, size: int) -> np.ndarray:
        count, pending = self._read(ids)
        if pending not in self._reaches:
            if len(self._reaches) > 256:
                self._reaches.clear()
            self._reaches[pending] = np.array([self._reach(pending + token) for token in self._bytes])
        return self._reaches[pending] <= size - count

    def text(self, ids: Sequence[int]) -> str:
        """The characters of one sequence, with broken ones replaced, as FAST's inner tokenizer gives them."""
        try:
            flat, _ = flatten_ids([ids], self.vocab_size)
        except Refused as refusal:
            raise ValueError(f"the sequence {refusal.reason}") from None
        return self._join(flat).decode(errors="replace")

    def _join(self, ids: np.ndarray) -> bytes:
        return b"".join(map(self._bytes.__getitem__, ids.tolist()))

    def _read(self, ids: np.ndarray) -> tuple[int, bytes]:
        return _characters(self._join(ids))

    def _reach(self, data: bytes) -> int:
        """How many characters `data` begins, provided that this vocabulary can finish the last."""
        count, pending = _characters(data)
        if not pending:
            return count
        return count + 1 if any(self._reach(pending + byte) == 1 for byte in self._continuations) else _NEVER

    @cached_property
    def _continuations(self) -> list[bytes]:
        return [token for token in self._bytes if len(token) == 1 and token[0] >> 6 == 2]


def _characters(data: bytes) -> tuple[int, bytes]:
    """The number of whole UTF-8 characters, and the bytes of an unfinished one."""
    try:
        text, used = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return _NEVER, b""
    return len(text), data[used:]
