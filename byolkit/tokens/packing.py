"""Sequence packing: laying texts end to end in rows, so that almost nothing is padding."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

# Attention costs more in wider rows. At about this width it has doubled a token's cost.
_WIDTH_THAT_DOUBLES_COST = 1500
_WIDTHS_TRIED = 12
_WIDTH_FOR_SHORT_TEXTS = 64  # tried however short the texts are, since wider rows fill up better
_NARROWEST_FIXED_WIDTH = 128


class Placement(NamedTuple):
    """Where texts lie in a grid of tokens with the shape (rows, width)."""

    rows: int
    width: int
    starts: list[int]  # each text's first position in the flattened grid


def one_per_row(lengths: Sequence[int], width: int) -> Placement:
    """Ordinary padding."""
    return Placement(len(lengths), width, [row * width for row in range(len(lengths))])


def pack(lengths: Sequence[int], max_width: int) -> Placement:
    """The cheapest of several best-fit packings, from as narrow as the longest text upwards."""
    longest = max(lengths)
    widest = min(max_width, max(2 * longest, _WIDTH_FOR_SHORT_TEXTS))
    spare = max(0, widest - longest)
    capacities = {longest + spare * i // _WIDTHS_TRIED for i in range(_WIDTHS_TRIED + 1)}
    order = _longest_first(lengths)
    return min((_best_fit(lengths, order, width) for width in sorted(capacities)), key=_cost)


def pack_in_few_shapes(lengths: Sequence[int], max_width: int) -> Placement:
    """A packing for devices that plan their kernels anew for each shape.

    The width is a power of two, and the rows are one of four counts between two powers.
    """
    longest = max(lengths)
    width = round_width(max(longest, _NARROWEST_FIXED_WIDTH), max(longest, max_width))
    tight = _best_fit(lengths, _longest_first(lengths), width)
    unit = 2 ** max(0, tight.rows.bit_length() - 3)
    places = (divmod(start, tight.width) for start in tight.starts)
    starts = [row * width + column for row, column in places]
    return Placement(math.ceil(tight.rows / unit) * unit, width, starts)


def round_width(length: int, limit: int) -> int:
    """The length rounded up to a power of two, but at most `limit`."""
    return min(1 << (length - 1).bit_length(), limit)


def _cost(placement: Placement) -> int:
    return placement.rows * placement.width * (_WIDTH_THAT_DOUBLES_COST + placement.width)


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda text: -lengths[text])


def _best_fit(lengths: Sequence[int], order: Sequence[int], capacity: int) -> Placement:
    """Each text goes into the fullest row that has room for it, or else opens a new one."""
    room: list[tuple[int, int]] = []  # each row's free tokens and its number, the fullest first
    places = [(0, 0)] * len(lengths)
    for text in order:
        fitting = bisect.bisect_left(room, (lengths[text], 0))
        free, row = room.pop(fitting) if fitting < len(room) else (capacity, len(room))
        places[text] = row, capacity - free
        bisect.insort(room, (free - lengths[text], row))
    width = capacity - room[0][0]
    return Placement(len(room), width, [row * width + column for row, column in places])
