"""Tokens as strings of symbols, in the flat tables that the compiled loops read."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

Token = tuple[int, ...]
MAX_VOCAB_SIZE = 16384


class Spellings(NamedTuple):
    """Token `t` is `symbols[starts[t]:starts[t + 1]]`."""

    symbols: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, tokens: Sequence[Sequence[int]]) -> "Spellings":
        return cls(np.fromiter(chain.from_iterable(tokens), np.uint8), np.cumsum([0, *map(len, tokens)]))


class Trie(NamedTuple):
    """`children[node, symbol]` is the next node, or 0; `ids[node]` is the token that ends there, or -1."""

    children: np.ndarray
    ids: np.ndarray

    @classmethod
    def of(cls, tokens: Sequence[Sequence[int]], alphabet_size: int) -> "Trie":
        edges: dict[tuple[int, int], int] = {}
        ends = {}
        for index, token in enumerate(tokens):
            node = 0
            for symbol in token:
                node = edges.setdefault((node, symbol), len(edges) + 1)
            if node:
                ends[node] = index
        children = np.zeros((len(edges) + 1, alphabet_size), np.uint32)
        children[tuple(np.array(list(edges)).T)] = list(edges.values())
        ids = np.full(len(children), -1, np.int32)
        ids[list(ends)] = list(ends.values())
        return cls(children, ids)
