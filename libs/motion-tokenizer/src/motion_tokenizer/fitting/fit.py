"""Settles the budget and the quantiser for some windows, then has a vocabulary learnt."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from motion_tokenizer.budget import RADIANS_PER_METRE, WRIST_CHANNELS, ErrorBudget, Kind
from motion_tokenizer.checks import Refused
from motion_tokenizer.coding import alphabet
from motion_tokenizer.coding.codec import BudgetCodec
from motion_tokenizer.coding.quantiser import Quantiser
from motion_tokenizer.coding.vocabulary import MAX_VOCAB_SIZE
from motion_tokenizer.errors import InputError
from motion_tokenizer.fitting.bpe import learn_tokens
from motion_tokenizer.fitting.corpus import Sample, build_corpus, sample_by_shape

# In `ErrorBudget.units`. Most robot motion fits the budget at this step without a finer symbol.
STEP = 1.15
# No wrist moves or turns this far in a typical step, whereas joint positions are nearly always this large.
MAX_TYPICAL_METRES, MAX_TYPICAL_RADIANS = 0.25, 1.0


def fit_codec(
    windows: Iterable[ArrayLike],
    tolerance: float | Sequence[float],
    rotation_tolerance: float | None,
    vocab_size: int,
    kind: Kind | None,
) -> BudgetCodec:
    if not isinstance(vocab_size, int | np.integer) or not alphabet.SIZE <= vocab_size <= MAX_VOCAB_SIZE:
        raise InputError(f"vocab_size is {vocab_size!r}; choose from {alphabet.SIZE} to {MAX_VOCAB_SIZE}")
    samples = sample_by_shape(windows)
    budget = _budget(samples, tolerance, rotation_tolerance, kind)
    quantiser = Quantiser(budget, STEP, _centres(samples) if budget.kind == "values" else {})
    try:
        return BudgetCodec(
            quantiser, learn_tokens(quantiser, build_corpus(samples, quantiser, vocab_size), vocab_size)
        )
    except Refused as refusal:
        raise InputError(f"a window {refusal.reason}") from None


def _budget(samples: list[Sample], tolerance: Any, rotation: Any, kind: Kind | None) -> ErrorBudget:
    try:
        limit = tuple(map(float, tolerance)) if np.ndim(tolerance) else float(tolerance)
        rotation = None if rotation is None else float(rotation)
    except (TypeError, ValueError):
        raise InputError(f"tolerances are {tolerance!r} and {rotation!r}; give numbers") from None
    value_tolerance = None
    if kind is None:
        kind = _guess_kind(samples, limit, rotation)
        if kind == "wrist" and rotation is None and isinstance(limit, float):
            _check_wrist_sized(samples)
            # Small joint motions and joint deltas look just like wrist deltas, so both readings must hold.
            value_tolerance = limit
    if kind == "wrist" and rotation is None and isinstance(limit, float):
        rotation = limit * RADIANS_PER_METRE
    budget = ErrorBudget(kind, limit, rotation, value_tolerance)
    for sample in samples:
        budget.check_channels(sample.windows.shape[2])
    return budget


def _guess_kind(samples: list[Sample], limit: float | tuple[float, ...], rotation: float | None) -> Kind:
    widths = {sample.windows.shape[2] for sample in samples}
    wrist_widths = widths.intersection(WRIST_CHANNELS)
    if wrist_widths and wrist_widths != widths:
        raise InputError(
            f"windows have {sorted(widths)} channels, so only some can be wrist deltas; "
            "pass kind='values' (--values), or leave the others out"
        )
    return "wrist" if rotation is not None or (wrist_widths and isinstance(limit, float)) else "values"


def _check_wrist_sized(samples: list[Sample]) -> None:
    for windows, _ in samples:
        steps = windows[:: 1 + len(windows) // 1000].reshape(-1, 2, 3)
        metres, radians = np.median(np.linalg.norm(steps, axis=-1), axis=0)
        if metres > MAX_TYPICAL_METRES or radians > MAX_TYPICAL_RADIANS:
            raise InputError(
                f"as wrist deltas, these {windows.shape[2]} channels would move {metres:.2g} m and turn "
                f"{radians:.2g} rad in a typical step; pass kind='values' (--values) for joints or other "
                "values, or kind='wrist' (--wrist) if they are wrist deltas"
            )


def _centres(samples: list[Sample]) -> dict[int, tuple[float, ...]]:
    """Per channel count, the median value of each channel: joints rest far from zero."""
    means: dict[int, list[np.ndarray]] = {}
    for windows, _ in samples:
        means.setdefault(windows.shape[2], []).append(windows.mean(axis=1))
    return {width: tuple(np.median(np.concatenate(rows), axis=0).tolist()) for width, rows in means.items()}
