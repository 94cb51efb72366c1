"""Enumerates the valid configurations, as columns."""

import numpy as np

from ...gemm.problem import Family
from ..base import Array, Columns, take
from ..columns import cross
from .resources import block_rows
from .validity import CLUSTERS, OCCUPANCIES, TILE_K, TILE_M, TILE_N, valid


def kernels(family: Family) -> Columns:
    axes = {"tile_n": TILE_N, "tile_k": TILE_K, "cluster_m": CLUSTERS, "occupancy": OCCUPANCIES}
    space = cross({"tile_m": np.array(TILE_M)}, axes | {"swap_ab": (0, 1)})
    return take(space, valid(space, family))


def promising(c: Columns, _: Family) -> Array:
    rows, tile_n = block_rows(c), c["tile_n"]
    return (
        # A narrow tile has little work per stage, and makes up for it with depth in K.
        (c["tile_k"] == np.where(rows + tile_n <= 128, 128, 64))
        & ((c["swap_ab"] != 0) == (tile_n < 64))
        & (rows <= np.where(tile_n < 64, 64 + 64 * (c["occupancy"] == 1), 128))
        & ((c["cluster_m"] == 1) | (rows * tile_n >= 128 * 128))
    )
