"""Tokens as strings of symbols, in the flat tables that the compiled loops read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Token = bytes
DEFAULT_VOCAB_SIZE = 2048
# Together these keep a trie's nodes within the 20 bits that the search gives them.
MAX_VOCAB_SIZE = 16384
MAX_TOKEN_SYMBOLS = 48


class Spellings(NamedTuple):
    """Token `t` is `symbols[starts[t]:starts[t + 1]]`."""

    symbols: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, tokens: Sequence[Token]) -> "Spellings":
        return cls(np.frombuffer(bytearray().join(tokens), np.uint8), np.cumsum([0, *map(len, tokens)]))


class Trie(NamedTuple):
    """A prefix tree, numbered so that one comparison tells what a node is.

    Node 0 is "no such string". Then come the tokens that nothing extends, the tokens that something
    does, and the strings that are only prefixes, with the root last. `ids` covers node 0 and the tokens;
    `children[symbol, node - first_inner]` covers the nodes that have children. The symbol comes first so
    that the few common symbols' entries lie together in the CPU's cache.
    """

    children: np.ndarray
    ids: np.ndarray
    first_inner: int

    @classmethod
    def of(cls, tokens: Sequence[Token], alphabet_size: int) -> "Trie":
        ids = {token: index for index, token in enumerate(tokens) if token}
        inner: dict[Token, None] = {}
        for token in ids:
            while token and (token := token[:-1]) not in inner:
                inner[token] = None
        leaves = [token for token in ids if token not in inner]
        prefixes = [prefix for prefix in inner if prefix and prefix not in ids]
        order = [*leaves, *(token for token in ids if token in inner), *prefixes]
        columns = {string: column for column, string in enumerate([*order[len(leaves) :], b""])}
        children = np.zeros((alphabet_size, len(columns)), np.uint32)
        edges = [string[-1] for string in order], [columns[string[:-1]] for string in order]
        children[edges] = np.arange(1, len(order) + 1)
        return cls(children, np.array([-1, *map(ids.get, order[: len(ids)])], np.int32), len(leaves) + 1)
