"""Divides M into cells, and joins the cells into buckets."""

from collections.abc import Sequence

import numpy as np

from ...backends.base import Array
from .table import Bucket

# A new bucket must save about this share of one cell's time, so that the model's noise makes none.
_EDGE_COST = 0.02


def cell_end(m: int) -> int:
    """The last M of m's cell. Times step where tiles end, so cells are multiples of 8, 16 to an octave."""
    octave = 1 << (m - 1).bit_length()
    step = octave if m <= 8 else max(octave // 32, 8)
    return m + -m % step


def cell_ends(largest_m: int) -> list[int]:
    ends = [1]
    while ends[-1] < largest_m:
        ends.append(cell_end(ends[-1] + 1))
    return ends


def join_cells(ends: Sequence[int], us: Array) -> tuple[Bucket, ...]:
    """The cheapest path through `us`, which is (cell, kernel) and has a finite time in each row."""
    totals = np.log(us)
    for cell in range(1, len(ends)):
        totals[cell] += np.minimum(totals[cell - 1], totals[cell - 1].min() + _EDGE_COST)
    column, max_m, buckets = int(totals[-1].argmin()), None, []
    for cell in reversed(range(len(ends) - 1)):
        if totals[cell, column] > totals[cell].min() + _EDGE_COST:
            buckets.append(Bucket(ends[cell] + 1, max_m, column))
            column, max_m = int(totals[cell].argmin()), ends[cell]
    return (Bucket(1, max_m, column), *reversed(buckets))
