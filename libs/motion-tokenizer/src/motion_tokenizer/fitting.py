"""Fits the quantiser and the vocabulary."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice, product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from motion_tokenizer import alphabet
from motion_tokenizer.budget import RADIANS_PER_METRE, WRIST_CHANNELS, ErrorBudget, Kind
from motion_tokenizer.checks import Refused
from motion_tokenizer.codec import BudgetCodec
from motion_tokenizer.corpus import Sample, sample_by_shape, vary
from motion_tokenizer.quantiser import Quantiser
from motion_tokenizer.vocabulary import MAX_VOCAB_SIZE, Token

MAX_TOKEN_SYMBOLS = 48


def fit_codec(
    windows: Iterable[ArrayLike],
    tolerance: float | Sequence[float],
    rotation_tolerance: float | None,
    vocab_size: int,
    kind: Kind | None,
) -> BudgetCodec:
    if not isinstance(vocab_size, int | np.integer) or not alphabet.SIZE <= vocab_size <= MAX_VOCAB_SIZE:
        raise ValueError(f"vocab_size is {vocab_size!r}; choose from {alphabet.SIZE} to {MAX_VOCAB_SIZE}")
    samples = sample_by_shape(windows)
    budget = _budget(samples, tolerance, rotation_tolerance, kind)
    quantiser = Quantiser(budget, 1.2, _centres(samples) if budget.kind == "values" else {})
    random = np.random.default_rng(0)
    shares = np.sqrt([sample.seen for sample in samples])
    total = min(12 * vocab_size, 64 * sum(sample.seen for sample in samples))
    corpus = []
    for (kept, _), share in zip(samples, shares / shares.sum(), strict=True):
        channels = kept.shape[2]
        corpus.append((vary(quantiser.analyse(kept), channels, int(total * share) + 1, random), channels))
    try:
        return _learn(quantiser, corpus, vocab_size - alphabet.SIZE)
    except Refused as refusal:
        raise ValueError(f"a window {refusal.reason}") from None


def _budget(samples: list[Sample], tolerance: Any, rotation: float | None, kind: Kind | None) -> ErrorBudget:
    limit = tuple(map(float, tolerance)) if np.ndim(tolerance) else float(tolerance)
    if kind is None:
        wrist_shaped = all(sample.windows.shape[2] in WRIST_CHANNELS for sample in samples)
        kind = "wrist" if wrist_shaped and isinstance(limit, float) else "values"
    if kind == "wrist" and rotation is None and isinstance(limit, float):
        rotation = limit * RADIANS_PER_METRE * 1
    return ErrorBudget(kind, limit, None if rotation is None else float(rotation))


def _centres(samples: list[Sample]) -> dict[int, tuple[float, ...]]:
    means: dict[int, list[np.ndarray]] = {}
    for windows, _ in samples:
        means.setdefault(windows.shape[2], []).append(windows.mean(axis=1))
    return {width: tuple(np.median(np.concatenate(rows), axis=0).tolist()) for width, rows in means.items()}


def _learn(quantiser: Quantiser, corpus: list[tuple[np.ndarray, int]], target: int) -> BudgetCodec:
    """Byte-pair encoding in rounds, with pairs counted on what the real encoder writes."""
    codec = BudgetCodec(quantiser, [])
    rounds, growth = 24, 14
    for turn in range(rounds):
        uses, pairs, pair_uses = _count(codec, corpus)
        size = target * min(1, 0.02 ** (1 - (turn + 1) / growth))
        scores = dict(zip(codec.merged, uses[alphabet.SIZE :].tolist(), strict=True))
        fresh: dict[Token, float] = {}
        for pair, times in zip(pairs[:target].tolist(), pair_uses[:target].tolist(), strict=True):
            token = codec.tokens[pair // codec.vocab_size] + codec.tokens[pair % codec.vocab_size]
            if len(token) <= MAX_TOKEN_SYMBOLS and token not in scores:
                fresh[token] = fresh.get(token, 0) + times * 1
        scores |= fresh
        codec = BudgetCodec(quantiser, sorted(scores, key=lambda token: -scores[token])[: int(size)])
    known = set(codec.merged)
    spare = islice((token for token in _small_strings() if token not in known), target - len(known))
    return BudgetCodec(quantiser, sorted([*known, *spare]))


def _count(codec: BudgetCodec, corpus: list[tuple[np.ndarray, int]]) -> tuple[np.ndarray, ...]:
    """Uses of each token; neighbouring pairs, commonest first; and the uses of those."""
    uses, neighbours = np.zeros(codec.vocab_size, np.int64), []
    for rows, channels in corpus:
        ids, bounds = codec.encode_rows(rows, channels)
        uses += np.bincount(ids, minlength=codec.vocab_size)
        follows = np.ones(len(ids) + 1, bool)
        follows[bounds] = False
        neighbours.append((ids[:-1] * codec.vocab_size + ids[1:])[follows[1:-1]])
    pairs, pair_uses = np.unique(np.concatenate(neighbours), return_counts=True)
    order = np.argsort(-pair_uses, kind="stable")
    return uses, pairs[order], pair_uses[order]


def _small_strings() -> Iterator[Token]:
    """Short strings of small digits, to fill a vocabulary that the data is too plain to fill."""
    for length in count(2):
        yield from product(range(alphabet.MAX_DIGIT - 2, alphabet.MAX_DIGIT + 3), repeat=length)
