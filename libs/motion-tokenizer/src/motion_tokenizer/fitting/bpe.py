"""Byte-pair encoding in rounds, with pairs counted on what the real encoder writes.

Each round encodes the corpus, then keeps the most used of the present tokens and of their neighbouring
pairs. Unlike classic BPE this drops tokens that were only stepping stones, and it lets the encoder's
rounding and the vocabulary adapt to each other.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import count, islice, product

import numpy as np

from motion_tokenizer.coding import alphabet
from motion_tokenizer.coding.codec import BudgetCodec
from motion_tokenizer.coding.quantiser import Quantiser
from motion_tokenizer.coding.vocabulary import MAX_TOKEN_SYMBOLS, Token
from motion_tokenizer.fitting.corpus import Rows

# The share of the vocabulary that each round may fill: it grows, then settles.
SCHEDULE = (*np.geomspace(0.03, 1, 10), 1, 1, 1, 1, 1)
NUMBERS_PER_CALL = 1 << 18
# How much of a token's score is the mean use of all the tokens that differ from it only in signs.
SIGN_POOLING = 0.7
_WITHOUT_SIGN = bytes(
    alphabet.AMOUNTS.tolist().index(-amount) if amount < 0 else symbol
    for symbol, amount in enumerate(alphabet.AMOUNTS)
).ljust(256)
_SIGNLESS = bytes(np.flatnonzero(alphabet.AMOUNTS == 0).tolist())


def learn_tokens(quantiser: Quantiser, corpus: list[Rows], vocab_size: int) -> list[Token]:
    """The tokens of two or more symbols that bring the vocabulary to exactly `vocab_size`."""
    wanted = vocab_size - alphabet.SIZE
    merged: list[Token] = []
    for share in SCHEDULE:
        uses = _count(BudgetCodec(quantiser, merged), corpus, wanted)
        merged = _rank(uses)[: int(wanted * share)]
    known = set(merged)
    spare = islice((token for token in _small_strings() if token not in known), wanted - len(known))
    return sorted([*merged, *spare])


def _count(codec: BudgetCodec, corpus: list[Rows], candidates: int) -> Counter[Token]:
    """How often each merged token is used, and each of the commonest pairs would be."""
    singles, neighbours = np.zeros(codec.vocab_size, np.int64), []
    for values, channels in corpus:
        for rows in np.array_split(values, min(len(values), 1 + values.size // NUMBERS_PER_CALL)):
            ids, bounds = codec.encode_rows(rows, channels)
            singles += np.bincount(ids, minlength=codec.vocab_size)
            inside = np.ones(len(ids) + 1, bool)
            inside[bounds] = False
            neighbours.append((ids[:-1] * codec.vocab_size + ids[1:])[inside[1:-1]])
    pairs, times = np.unique(np.concatenate(neighbours), return_counts=True)
    commonest = np.argsort(-times, kind="stable")[:candidates]

    uses = Counter(dict(zip(codec.merged, singles[alphabet.SIZE :].tolist(), strict=True)))
    for pair, pair_uses in zip(pairs[commonest].tolist(), times[commonest].tolist(), strict=True):
        token = codec.tokens[pair // codec.vocab_size] + codec.tokens[pair % codec.vocab_size]
        if len(token) <= MAX_TOKEN_SYMBOLS:
            uses[token] += pair_uses
    return uses


def _rank(uses: Counter[Token]) -> list[Token]:
    """Best first. Pooling mirror images steadies the counts of rare tokens, where the cut falls."""
    pooled: Counter[Token] = Counter()
    for token, times in uses.items():
        pooled[token.translate(_WITHOUT_SIGN)] += times

    def score(token: Token) -> float:
        mean = pooled[token.translate(_WITHOUT_SIGN)] / 2 ** len(token.translate(None, _SIGNLESS))
        return SIGN_POOLING * mean + (1 - SIGN_POOLING) * uses[token]

    return sorted(uses, key=score, reverse=True)


def _small_strings() -> Iterator[Token]:
    """Short strings of the digits -2 to 2, to fill a vocabulary that the data is too plain to fill."""
    for length in count(2):
        yield from map(bytes, product(range(alphabet.MAX_DIGIT - 2, alphabet.MAX_DIGIT + 3), repeat=length))
