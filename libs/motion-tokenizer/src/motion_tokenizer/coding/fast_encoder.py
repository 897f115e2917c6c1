"""Compiled: FAST's BPE in about linear time.

A list of tokens is what BPE makes of its text exactly when no merge would have crossed the border between
any two neighbours. So the encoder takes the longest token that keeps its border, and backs up when none does.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy import uint64

from motion_tokenizer.coding.jit import compiled
from motion_tokenizer.coding.vocabulary import Token, Trie

# One token: the merge that makes it (rank 0 for a byte), and the longest other token that it begins with.
ORIGIN = np.dtype([("rank", "u2"), ("left", "u2"), ("right", "u2"), ("shorter", "i2"), ("length", "i4")])
AFTER_ALL_MERGES = 1 << 16

OTHER, LETTER, NUMBER, SPACE = range(4)
# Surrogates start here, and FAST fails on them. With its published files that is a coefficient of 5,494.
FIRST_UNWRITABLE = 0xD800
_BLANK, _QUOTE, _S, _T, _M, _D, _R, _V, _L, _E = b" 'stmdrvle"


class Encoder:
    def __init__(self, tokens: Sequence[Token], merges: Sequence[tuple[int, int, int]]) -> None:
        # Padded, because rows a power of two apart would evict each other from the CPU's cache.
        ranks = np.zeros((len(tokens), len(tokens) + 32), np.uint16)
        origins = np.zeros(len(tokens), ORIGIN)
        # BPE never writes a token whose own text it would merge some other way.
        writable = [token if len(token) == 1 else b"" for token in tokens]
        for rank, (left, right, merged) in enumerate(merges, 1):
            origins[merged] = rank, left, right, 0, 0
            if writable[left] and writable[right] and _border_holds(left, right, origins, ranks):
                writable[merged] = tokens[merged]
            ranks[left, right] = rank
        trie = Trie.of(writable, 256)
        origins["length"] = list(map(len, tokens))
        origins["shorter"] = [_longest(np.frombuffer(bytearray(t[:-1]), np.uint8), *trie) for t in tokens]
        self._tables = (_character_classes(), *trie, origins, ranks)

    def encode(self, rows: np.ndarray, offset: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Rows of scaled coefficients to flat ids, each row's bounds, and the first unwritable row, or -1."""
        room = 3 * rows.shape[1] + 1
        ids, bounds = np.empty(len(rows) * room, np.int32), np.zeros(len(rows) + 1, np.int64)
        scratch = np.empty(rows.shape[1], np.uint16), np.empty(room, np.uint8), np.empty(room, np.bool_)
        return ids, bounds, _encode(rows, offset, *self._tables, *scratch, ids, bounds)


@compiled
def _encode(
    rows: np.ndarray,
    offset: int,
    classes: np.ndarray,
    children: np.ndarray,
    node_ids: np.ndarray,
    first_inner: int,
    origins: np.ndarray,
    ranks: np.ndarray,
    codes: np.ndarray,
    text: np.ndarray,
    dead_ends: np.ndarray,
    ids: np.ndarray,
    bounds: np.ndarray,
) -> int:
    count = 0
    for row in range(len(rows)):
        for index in range(len(codes)):
            code = np.rint(rows[row, index]) - offset
            if not 0 <= code < FIRST_UNWRITABLE:
                return row
            codes[index] = code
        start = 0
        while start < len(codes):
            end = _word_end(codes, start, classes)
            length = _write_utf8(codes[start:end], text)
            start, first, position = end, count, 0
            for index in range(length + 1):
                dead_ends[index] = False
            token = _longest(text[:length], children, node_ids, first_inner)
            while position < length:
                if token < 0:
                    if count == first:
                        return row
                    dead_ends[position], count = True, count - 1
                    position, token = position - origins[ids[count]]["length"], origins[ids[count]]["shorter"]
                    continue
                after = position + origins[token]["length"]
                if dead_ends[after] or not (
                    count == first or _border_holds(np.int64(ids[count - 1]), token, origins, ranks)
                ):
                    token = origins[token]["shorter"]
                else:
                    ids[count], count, position = token, count + 1, after
                    token = _longest(text[position:length], children, node_ids, first_inner)
        bounds[row + 1] = count
    return -1


@compiled
def _longest(text: np.ndarray, children: np.ndarray, node_ids: np.ndarray, first_inner: int) -> int:
    """The longest token that `text` begins with, or -1."""
    found, node = np.int64(0), np.int64(first_inner + children.shape[1] - 1)
    for byte in text:
        node = np.int64(children[byte, uint64(node - first_inner)])
        if 0 < node < len(node_ids):
            found = node
        if node < first_inner:
            break
    return int(node_ids[found])


@compiled
def _border_holds(left: int, right: int, origins: np.ndarray, ranks: np.ndarray) -> bool:
    """Undo the two tokens' merges, latest first: did the parts that meet ever have an earlier one?"""
    limit = AFTER_ALL_MERGES
    while not 0 < ranks[uint64(left), uint64(right)] < limit:
        before, after = origins[uint64(left)], origins[uint64(right)]
        if before["rank"] > after["rank"]:
            limit, left = before["rank"], before["right"]
        elif after["rank"]:
            # Of two equal merges the leftmost applies first, which here is the one across the border.
            limit, right = after["rank"] + 1, after["left"]
        else:
            return True
    return False


@cache
def _character_classes() -> np.ndarray:
    by_category = {"L": LETTER, "N": NUMBER, "Z": SPACE}
    classes = [by_category.get(unicodedata.category(chr(code))[0], OTHER) for code in range(FIRST_UNWRITABLE)]
    table = np.array(classes, np.uint8)
    table[[*range(0x09, 0x0E), 0x85]] = SPACE
    # Letters of Unicode 16, which `tokenizers` knows and older Pythons do not.
    table[[0x1C89, 0x1C8A, 0xA7CB, 0xA7CC, 0xA7CD, 0xA7DA, 0xA7DB, 0xA7DC]] = LETTER
    return table


@compiled
def _word_end(codes: np.ndarray, start: int, classes: np.ndarray) -> int:
    r"""Where the word that begins at `start` ends, by the GPT-2 pattern that FAST's BPE inherits.

    's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
    """
    first = codes[start]
    second = codes[start + 1] if start + 1 < len(codes) else 0
    if first == _QUOTE:
        third = codes[start + 2] if start + 2 < len(codes) else 0
        if second in (_S, _T, _M, _D):
            return start + 2
        if (second in (_R, _V) and third == _E) or (second == _L and third == _L):
            return start + 3
    end = start + 1
    kind = classes[second if first == _BLANK and end < len(codes) else first]
    while end < len(codes) and classes[codes[uint64(end)]] == kind:
        end += 1
    # A run of white space leaves its last character to the next word.
    return end - 1 if kind == SPACE and start + 1 < end < len(codes) else end


@compiled
def _write_utf8(codes: np.ndarray, text: np.ndarray) -> int:
    """Write the characters' bytes and return how many there are."""
    length = 0
    for code in codes:
        if code < 0x80:
            text[uint64(length)] = code
            length += 1
            continue
        if code < 0x800:
            text[uint64(length)] = 0xC0 | code >> 6
        else:
            text[uint64(length)] = 0xE0 | code >> 12
            length += 1
            text[uint64(length)] = 0x80 | (code >> 6 & 0x3F)
        text[uint64(length + 1)] = 0x80 | (code & 0x3F)
        length += 2
    return length
