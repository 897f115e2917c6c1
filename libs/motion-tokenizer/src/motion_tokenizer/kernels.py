"""The compiled loops between coefficients, in quantiser steps, and token ids."""

import numpy as np

from motion_tokenizer.alphabet import (
    AMOUNTS,
    CARRY_UNITS,
    FINENESS,
    FIRST_CARRY,
    FIRST_FINER,
    MAX_CARRY,
    MAX_DIGIT,
    MAX_VALUE,
)
from motion_tokenizer.jit import compiled

# A squared quantiser step of error is worth this many tokens.
PRICE = 1.0
MARGIN = 0.85
SLACK = 0.0
BEAM = 64
SYMBOLS_PER_COEFFICIENT = len(CARRY_UNITS) + 2


@compiled
def expand(ids: np.ndarray, symbols: np.ndarray, starts: np.ndarray, out: np.ndarray) -> bool:
    """Add one sequence's coefficients to `out`; False if they do not fit."""
    position, step = 0, 1.0
    for token in ids:
        for index in range(starts[token], starts[token + 1]):
            symbol = symbols[index]
            if position == len(out):
                return False
            if symbol >= FIRST_FINER:
                step = 1 / FINENESS[symbol - FIRST_FINER + 1]
            out[position] += AMOUNTS[symbol] * step
            position += symbol < FIRST_CARRY
    return True


@compiled
def expand_all(
    ids: np.ndarray, bounds: np.ndarray, symbols: np.ndarray, starts: np.ndarray, out: np.ndarray
) -> int:
    """Expand every sequence into its row; the index of the first that does not fit, or -1."""
    for row in range(len(out)):
        if not expand(ids[bounds[row] : bounds[row + 1]], symbols, starts, out[row]):
            return row
    return -1


@compiled
def _spell(values: np.ndarray, level: int, prices: np.ndarray, choices: np.ndarray, costs: np.ndarray) -> int:
    """Write the symbol string of plain rounding, and what departing from it would cost.

    `choices[j]` is the nearest symbol and the runner-up. `costs[j]` is the price of taking the runner-up,
    and of stopping before j. Returns the string's length.
    """
    length, channel = 0, 0
    if level:
        choices[0, 0] = choices[0, 1] = FIRST_FINER + level - 1
        costs[0, 0], costs[0, 1] = np.inf, 0.0
        length = 1
    for index in range(len(values)):
        rest, price = values[index] * FINENESS[level], prices[channel]
        channel = channel + 1 if channel + 1 < len(prices) else 0
        whole = np.rint(rest)
        if abs(whole) > MAX_DIGIT:
            for place in range(len(CARRY_UNITS) - 1, -1, -1):
                times = int(np.rint(whole / CARRY_UNITS[place]))
                if times:
                    symbol = FIRST_CARRY + 2 * MAX_CARRY * place + MAX_CARRY + times - (times > 0)
                    left = rest - AMOUNTS[symbol]
                    choices[length, 0] = choices[length, 1] = symbol
                    costs[length, 0], costs[length, 1] = np.inf, price * (rest * rest - left * left)
                    rest, whole, length = left, whole - AMOUNTS[symbol], length + 1
        miss = rest - whole
        other = whole + (1.0 if miss > 0 else -1.0)
        choices[length, 0] = int(whole) + MAX_DIGIT
        choices[length, 1] = int(min(max(other, -MAX_DIGIT), MAX_DIGIT)) + MAX_DIGIT
        costs[length, 0] = price * (1 - 2 * abs(miss))
        costs[length, 1] = price * (rest * rest - miss * miss)
        length += 1
    costs[length, 1] = 0.0
    for index in range(length - 1, -1, -1):
        costs[index, 1] += costs[index + 1, 1]
    return length


@compiled
def _parse(
    length: int,
    choices: np.ndarray,
    costs: np.ndarray,
    children: np.ndarray,
    node_ids: np.ndarray,
    links: np.ndarray,
    beam: np.ndarray,
    beam_costs: np.ndarray,
    out: np.ndarray,
) -> int:
    """Viterbi search for the tokens with the least count plus priced error. Returns how many it wrote."""
    here, best_total, best_end, live = 0.0, costs[0, 1], 0, 0
    for index in range(length):
        old, new = index & 1, 1 - (index & 1)
        if here + 1 < best_total:
            beam[old, live, 0], beam[old, live, 1], beam_costs[old, live] = 0, index, here + 1
            live += 1
        if not live:
            break
        limit = min(here + 2 + SLACK, best_total)
        here, kept = np.inf, 0
        for state in range(live - 1, -1, -1):
            start = beam[old, state, 1]
            for choice in range(2):
                cost = beam_costs[old, state] + (costs[index, 0] if choice else 0.0)
                node = children[beam[old, state, 0], choices[index, choice]]
                if node and cost < limit:
                    if node_ids[node] >= 0 and cost < here:
                        here, links[index + 1, 0], links[index + 1, 1] = cost, start, node_ids[node]
                    if kept < BEAM - 1:
                        beam[new, kept, 0], beam[new, kept, 1], beam_costs[new, kept] = node, start, cost
                        kept += 1
        live = kept
        if here + costs[index + 1, 1] < best_total:
            best_total, best_end = here + costs[index + 1, 1], index + 1
    count, index = 0, best_end
    while index:
        count, index = count + 1, links[index, 0]
    for slot in range(count - 1, -1, -1):
        out[slot], best_end = links[best_end, 1], links[best_end, 0]
    return count


@compiled
def encode_all(
    rows: np.ndarray,
    groups: np.ndarray,
    limits: np.ndarray,
    children: np.ndarray,
    node_ids: np.ndarray,
    symbols: np.ndarray,
    starts: np.ndarray,
    ids: np.ndarray,
    bounds: np.ndarray,
) -> int:
    """Encode each row into `ids[bounds[row]:bounds[row + 1]]`; the first row out of range, or -1."""
    size, channels = rows.shape[1], len(groups)
    room = size * SYMBOLS_PER_COEFFICIENT + 1
    choices, costs = np.empty((room, 2), np.uint8), np.empty((room, 2))
    links, beam, beam_costs = (
        np.empty((room, 2), np.uint32),
        np.empty((2, BEAM, 2), np.uint32),
        np.empty((2, BEAM)),
    )
    decoded, prices, spent = np.empty(size), np.empty(channels), np.empty(len(limits))
    for row in range(len(rows)):
        values, out = rows[row], ids[bounds[row] :]
        done = False
        for level in range(len(FINENESS)):
            for index in range(size):
                if not abs(values[index] * FINENESS[level]) < MAX_VALUE:
                    return row
                decoded[index] = np.rint(values[index] * FINENESS[level]) / FINENESS[level]
            if _spend(values, decoded, groups, limits, spent) > MARGIN:
                continue
            prices[:] = PRICE
            for _ in range(12):
                length = _spell(values, level, prices, choices, costs)
                count = _parse(length, choices, costs, children, node_ids, links, beam, beam_costs, out)
                decoded[:] = 0
                expand(out[:count], symbols, starts, decoded)
                done = _spend(values, decoded, groups, limits, spent) <= 1
                if done:
                    break
                for channel in range(channels):
                    if spent[groups[channel]] > 1:
                        prices[channel] *= 2
            if done:
                break
        if not done:
            return row
        bounds[row + 1] = bounds[row] + count
    return -1


@compiled
def _spend(
    values: np.ndarray, decoded: np.ndarray, groups: np.ndarray, limits: np.ndarray, spent: np.ndarray
) -> float:
    """Fill `spent` with the share of each limit that the squared error takes, and return the largest."""
    spent[:] = 0
    worst = 0.0
    for channel in range(len(groups)):
        total = 0.0
        for index in range(channel, len(values), len(groups)):
            total += (values[index] - decoded[index]) ** 2
        spent[groups[channel]] += total / limits[groups[channel]]
        worst = max(worst, spent[groups[channel]])
    return worst
