"""Shuffling and interleaving as pure functions of a position, so that order needs no state and no table."""

from collections.abc import Sequence

MASK = 2**64 - 1
ROUNDS = 6
WHOLE = 2**48


def scramble(*numbers: int) -> int:
    """Hashes integers to 64 bits with SplitMix64's finaliser."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) & MASK
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & MASK
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & MASK
        state ^= state >> 31
    return state


def shuffled(position: int, count: int, key: int) -> int:
    """What a permutation of `range(count)` chosen by `key` has at `position`.

    A Feistel network permutes the next power of two, and is applied again until the result is in range.
    """
    bits = max(2, (count - 1).bit_length())
    while True:
        low_bits = bits // 2
        for turn in range(ROUNDS):
            high, low = position >> low_bits, position & ((1 << low_bits) - 1)
            mixed = ((key + turn * 0x9E3779B97F4A7C15) ^ (low * 0xBF58476D1CE4E5B9)) & MASK
            mixed = ((mixed ^ (mixed >> 29)) * 0x94D049BB133111EB) & MASK
            low_bits = bits - low_bits
            position = (low << low_bits) | (high ^ (mixed >> (64 - low_bits)))
        if position < count:
            return position


def shuffled_in_groups(turn: int, count: int, key: int, size: int, stride: int) -> int:
    """Endless passes over `range(count)`, each a new permutation of it.

    The `size` turns that follow each multiple of `size` give numbers `stride` apart.
    """
    passes, index = divmod(turn, count)
    key = scramble(key, passes)
    # A pass may begin in the middle of a group; those first turns take what the groups leave over.
    index = (index - (-passes * count) % size) % count
    groups = count // size
    if index < groups * size:
        block, offset = divmod(shuffled(index // size, groups, key), stride)
        index = block * stride * size + offset + index % size * min(stride, groups - block * stride)
    # Turning the whole by a random amount gives each window other neighbours in each pass.
    return (index + key) % count


class Interleaving:
    """Deals positions to sources so that every stretch has close to their weights' proportions.

    The sources are halved again and again, and at each fork a running total decides the side, as in drawing a
    line on pixels. That also tells how many earlier positions went to the same source.
    """

    def __init__(self, weights: Sequence[float], key: int) -> None:
        self._count = len(weights)
        self._forks: dict[tuple[int, int], tuple[int, int]] = {}
        ranges = [(0, len(weights))]
        for first, stop in ranges:
            if stop - first > 1:
                middle = (first + stop) // 2
                share = round(WHOLE * sum(weights[first:middle]) / sum(weights[first:stop]))
                self._forks[first, stop] = share, scramble(key, first, stop) % WHOLE
                ranges += [(first, middle), (middle, stop)]

    def __getitem__(self, position: int) -> tuple[int, int]:
        """The source, and the number of its earlier turns."""
        first, stop = 0, self._count
        while stop - first > 1:
            share, phase = self._forks[first, stop]
            before, remainder = divmod(position * share + phase, WHOLE)
            if remainder + share >= WHOLE:
                position, stop = before, (first + stop) // 2
            else:
                position, first = position - before, (first + stop) // 2
        return first, position
