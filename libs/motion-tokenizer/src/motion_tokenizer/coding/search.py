"""The compiled encoder: it rounds and parses together, for few tokens within the budget.

Rounding a coefficient the other way, or ending early, adds error but often saves a token. A Viterbi search
over the vocabulary's prefix tree weighs the two. Coefficients are orthonormal, so the error of the result is
known exactly without decoding it. Inner loops cast indices to unsigned, which spares numba's test for
negative ones.
"""

import numpy as np
from numpy import uint64

from motion_tokenizer.coding.alphabet import (
    AMOUNTS,
    CARRY_UNITS,
    FINENESS,
    FINER_PER_LANE,
    FIRST_CARRY,
    FIRST_FINER,
    LANES,
    MAX_CARRY,
    MAX_DIGIT,
    MAX_VALUE,
)
from motion_tokenizer.coding.jit import compiled
from motion_tokenizer.coding.quantiser import Layout
from motion_tokenizer.coding.vocabulary import Spellings, Trie

# The step shrinks until plain rounding takes at most this share of each budget; the search spends the rest.
MAX_ROUNDING_SHARE = 0.85
# A squared step of error costs one token, which is about the slope of a uniform quantiser's rate-distortion
# curve. It costs more once rounding has taken the TIGHT share, so that the first search nearly always fits,
# and down to MIN_DISCOUNT times that in a group with more to spare, so that all use a like share.
TIGHT = 0.6
MIN_DISCOUNT = 0.4
ATTEMPTS = 200

# A search state is one integer, its cost above its node, so that `min` needs no branch.
NODE = (1 << 20) - 1
ONE_TOKEN = 1 << 32
NEVER = 1 << 61
# Pruning, in tokens: the dearest other rounding tried, and how far a state may trail the best.
MAX_DETOUR = 0.4
MAX_LAG = 3 * ONE_TOKEN // 2
MAX_STATES = 64

# One symbol of the rounded row. Errors are in squared steps, over and above that of rounding.
SLOT = np.dtype(
    [
        ("nearest", "u1"),
        ("other", "u1"),  # the symbol if rounded the other way
        ("group", "u2"),
        ("node", "u4"),  # the last token of the cheapest parse of the symbols before this one
        ("other_error", "f8"),
        ("dropped_error", "f8"),  # if the sequence ends before this symbol
    ]
)
# One budget group.
ACCOUNT = np.dtype(
    [
        ("fineness", "f8"),
        ("share", "f8"),  # of the budget, per squared step
        ("rounded", "f8"),  # the share that plain rounding takes
        ("added", "f8"),  # the squared steps that the search adds
        ("price", "f8"),  # in tokens, per squared step
    ]
)
# Zeros kept after the last non-zero coefficient, since the best last token may end in some.
TRAILING_ZEROS = 3


def encode(
    rows: np.ndarray, layout: Layout, trie: Trie, spellings: Spellings
) -> tuple[np.ndarray, np.ndarray, int]:
    """Flat ids, each row's bounds in them, and the first row that is out of range, or -1."""
    room = rows.shape[1] * (len(CARRY_UNITS) + 1) + LANES + 1
    ids, bounds = np.empty(len(rows) * room, np.int32), np.zeros(len(rows) + 1, np.int64)
    accounts, slots = np.empty(len(layout.shares), ACCOUNT), np.empty(room, SLOT)
    states = np.empty((2, 2 * MAX_STATES), np.int64)
    tables = layout.lanes, layout.groups, layout.shares, *trie, *spellings
    return ids, bounds, _encode(rows, *tables, accounts, slots, states, ids, bounds)


@compiled
def _encode(
    rows: np.ndarray,
    lanes: np.ndarray,
    groups: np.ndarray,
    shares: np.ndarray,
    children: np.ndarray,
    node_ids: np.ndarray,
    first_inner: int,
    symbols: np.ndarray,
    starts: np.ndarray,
    accounts: np.ndarray,
    slots: np.ndarray,
    states: np.ndarray,
    ids: np.ndarray,
    bounds: np.ndarray,
) -> int:
    """Give each lane the coarsest step at which rounding fits, then parse until the result fits too."""
    for row in range(len(rows)):
        length, worst = np.int64(0), 0.0
        for lane in range(LANES):
            for level in range(len(FINENESS)):
                share = _round(rows[row], lane, FINENESS[level], lanes, groups, shares, accounts)
                if share <= MAX_ROUNDING_SHARE:
                    break
            else:
                return row
            worst = max(worst, share)
            if level:
                slot, length = slots[length], length + 1
                slot["nearest"] = slot["other"] = FIRST_FINER + lane * FINER_PER_LANE + level - 1
                slot["group"], slot["other_error"], slot["dropped_error"] = 0, np.inf, 0.0
        length = _spell(rows[row], groups, accounts, slots, length)
        if length < 0:
            return row
        for account in accounts:
            discount = max(MIN_DISCOUNT, account["rounded"] / (worst + 1e-9))
            account["price"] = max(1.0, worst / TIGHT) ** 2 * discount
        for _ in range(ATTEMPTS):
            end = _parse(slots, length, accounts, children, len(node_ids), first_inner, states)
            count = _settle(slots, length, end, accounts, node_ids, symbols, starts, ids[bounds[row] :])
            if count >= 0:
                break
        else:
            return row
        bounds[row + 1] = bounds[row] + count
    return -1


@compiled
def _round(
    values: np.ndarray,
    lane: int,
    fineness: float,
    lanes: np.ndarray,
    groups: np.ndarray,
    shares: np.ndarray,
    accounts: np.ndarray,
) -> float:
    """Open one lane's accounts at this fineness; returns the largest share of a budget that rounding takes."""
    for channel in range(len(groups)):
        if lanes[channel] == lane:
            account = accounts[groups[channel]]
            account["fineness"], account["rounded"] = fineness, 0
            account["share"] = shares[groups[channel]] / (fineness * fineness)
    worst = 0.0
    for channel in range(len(groups)):
        if lanes[channel] == lane:
            total, account, entry = 0.0, accounts[groups[channel]], channel
            while entry < len(values):
                value = values[uint64(entry)] * fineness
                total += (value - np.rint(value)) ** 2
                entry += len(groups)
            account["rounded"] += total * account["share"]
            worst = max(worst, account["rounded"] if total < np.inf else np.inf)  # NaN, too, fits no level
    return worst


@compiled
def _spell(
    values: np.ndarray, groups: np.ndarray, accounts: np.ndarray, slots: np.ndarray, length: int
) -> int:
    """Fill the slots after the first `length`; returns the new length, or -1 for too large a coefficient."""
    finest, last, channel = 1.0, len(values), 0
    for account in accounts:
        finest = max(finest, account["fineness"])
    while last and abs(values[uint64(last - 1)]) * finest <= 0.5:
        last -= 1
    for value in values[: last + TRAILING_ZEROS]:
        group = groups[uint64(channel)]
        rest = value * accounts[uint64(group)]["fineness"]
        channel = channel + 1 if channel + 1 < len(groups) else 0
        whole = np.rint(rest)
        if not abs(whole) <= MAX_DIGIT:
            if not abs(whole) <= MAX_VALUE:
                return -1
            for place in range(len(CARRY_UNITS) - 1, -1, -1):
                if 2 * abs(whole) > CARRY_UNITS[place]:
                    times = int(np.rint(whole / CARRY_UNITS[place]))
                    symbol = FIRST_CARRY + (2 * place + 1) * MAX_CARRY + times - (times > 0)
                    left, slot = rest - AMOUNTS[symbol], slots[length]
                    slot["nearest"] = slot["other"] = symbol
                    slot["group"], slot["other_error"] = group, np.inf
                    slot["dropped_error"] = rest * rest - left * left
                    rest, whole, length = left, whole - AMOUNTS[symbol], length + 1
        miss, digit, slot = rest - whole, int(whole), slots[uint64(length)]
        slot["nearest"], slot["group"] = digit + MAX_DIGIT, group
        slot["other"] = min(max(digit + (1 if miss > 0 else -1), -MAX_DIGIT), MAX_DIGIT) + MAX_DIGIT
        # A zero is never rounded away from zero, so that no token makes a prefix's error grow.
        slot["other_error"] = 1 - 2 * abs(miss) if digit else np.inf
        slot["dropped_error"] = rest * rest - miss * miss
        length += 1
    return length


@compiled
def _parse(
    slots: np.ndarray,
    length: int,
    accounts: np.ndarray,
    children: np.ndarray,
    token_nodes: int,
    first_inner: int,
    states: np.ndarray,
) -> int:
    """Leave in each slot the last token of the cheapest parse up to it, and return the best place to end."""
    root = first_inner + children.shape[1] - 1
    cheapest, live = 0, 0
    end, cost_at_end, gained_since = 0, 0, 0.0
    for index in range(length):
        slot, old, new = slots[index], index & 1, 1 - (index & 1)
        price = accounts[slot["group"]]["price"]
        states[old, uint64(live)] = cheapest + ONE_TOKEN + root
        limit, cheapest, kept = cheapest + MAX_LAG, NEVER, 0
        symbol, extra = slot["nearest"], 0
        for _ in range(2 if slot["other_error"] * price < MAX_DETOUR else 1):
            for entry in range(live + 1):
                state = states[old, uint64(entry)]
                node = np.int64(children[symbol, uint64((state & NODE) - first_inner)])
                state = (state & ~NODE) + extra + node
                cheapest = min(cheapest, state if uint64(node - 1) < uint64(token_nodes - 1) else NEVER)
                states[new, uint64(kept)] = state
                kept += (node >= first_inner) & (state < limit)
            symbol, extra = slot["other"], int(min(slot["other_error"] * price, 1) * ONE_TOKEN) & ~NODE
        live = min(kept, MAX_STATES - 1)
        slots[index + 1]["node"] = cheapest & NODE
        cheapest &= ~NODE
        gained_since += slot["dropped_error"] * price
        if cheapest - cost_at_end < gained_since * ONE_TOKEN:
            end, cost_at_end, gained_since = index + 1, cheapest, 0.0
    return end


@compiled
def _settle(
    slots: np.ndarray,
    length: int,
    end: int,
    accounts: np.ndarray,
    node_ids: np.ndarray,
    symbols: np.ndarray,
    starts: np.ndarray,
    out: np.ndarray,
) -> int:
    """Write the parse and return its length; if it overspends a budget, raise that price and return -1."""
    for account in accounts:
        account["added"] = 0
    for slot in slots[end:length]:
        accounts[slot["group"]]["added"] += slot["dropped_error"]
    count = 0
    while end:
        token = node_ids[slots[end]["node"]]
        out[count], count = token, count + 1
        for index in range(starts[token + 1] - 1, starts[token] - 1, -1):
            end -= 1
            slot = slots[uint64(end)]
            if symbols[uint64(index)] != slot["nearest"]:
                accounts[slot["group"]]["added"] += slot["other_error"]
    for index in range(count // 2):
        out[index], out[count - 1 - index] = out[count - 1 - index], out[index]
    for account in accounts:
        if account["rounded"] + account["added"] * account["share"] > 1:
            account["price"] *= 2
            count = -1
    return count
