"""Laying texts end to end in rows, so that almost nothing is padding."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

# Attention costs more in wider rows. At this width it has doubled a token's cost, about.
_WIDTH_THAT_DOUBLES_COST = 1500
_WIDTHS_TRIED = 12
_NARROWEST_FIXED_WIDTH = 128


class Placement(NamedTuple):
    rows: int
    width: int
    starts: list[int]  # of each text, counted through all rows


def one_per_row(lengths: Sequence[int], width: int) -> Placement:
    return Placement(len(lengths), width, [row * width for row in range(len(lengths))])


def pack(lengths: Sequence[int], max_width: int) -> Placement:
    """The cheapest of several best-fit packings, from as narrow as the longest text upwards."""
    longest = max(lengths)
    widest = max(longest, min(max_width, max(2 * longest, 64)))
    capacities = {
        longest + (widest - longest) * i // _WIDTHS_TRIED for i in range(_WIDTHS_TRIED + 1)
    }
    longest_first = sorted(range(len(lengths)), key=lambda text: -lengths[text])
    placements = [_best_fit(lengths, longest_first, capacity) for capacity in sorted(capacities)]
    return min(placements, key=lambda p: p.rows * p.width * (_WIDTH_THAT_DOUBLES_COST + p.width))


def pack_in_few_shapes(lengths: Sequence[int], max_width: int) -> Placement:
    """For devices that plan their kernels for each shape. The width is a power of two, and the
    rows are one of four counts between two powers."""
    width = round_width(max(*lengths, _NARROWEST_FIXED_WIDTH), max(*lengths, max_width))
    longest_first = sorted(range(len(lengths)), key=lambda text: -lengths[text])
    rows, used, starts = _best_fit(lengths, longest_first, width)
    unit = 1 << max(0, rows.bit_length() - 3)
    return Placement(-(-rows // unit) * unit, width, [s // used * width + s % used for s in starts])


def round_width(length: int, limit: int) -> int:
    return min(1 << (length - 1).bit_length(), limit)


def _best_fit(lengths: Sequence[int], order: Sequence[int], capacity: int) -> Placement:
    room: list[tuple[int, int]] = []  # free tokens and row, the fullest row first
    places = [(0, 0)] * len(lengths)
    for text in order:
        fitting = bisect.bisect_left(room, (lengths[text], 0))
        free, row = room.pop(fitting) if fitting < len(room) else (capacity, len(room))
        places[text] = row, capacity - free
        bisect.insort(room, (free - lengths[text], row))
    width = capacity - room[0][0]
    return Placement(len(room), width, [row * width + column for row, column in places])
