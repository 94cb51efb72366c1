"""Enumerates the valid configurations, as columns."""

import numpy as np

from ...gemm.gpu import MAX_SMEM_PER_BLOCK, SMEM_PER_SM, SMEM_RESERVED_PER_BLOCK
from ...gemm.problem import Family
from ..base import Array, Columns, take
from ..columns import cross, every_depth
from .config import CHOICES, PINGPONG, PLAIN, TMA
from .resources import max_stages
from .validity import CLUSTER_SIDES, PORTABLE_CLUSTER, TILE_K, TILE_M, TILE_N, valid


def kernels(family: Family) -> Columns:
    axes = {
        "tile_n": TILE_N,
        "tile_k": TILE_K,
        "cluster_m": CLUSTER_SIDES,
        "cluster_n": CLUSTER_SIDES,
        "split_k": range(1, PORTABLE_CLUSTER + 1),
        **{name: range(len(values)) for name, values in CHOICES.items()},
        "swap_ab": (0, 1),
        "stages": (2,),
        "early_launch": (0,),
        "early_b": (0,),
    }
    shallow = cross({"tile_m": np.array(TILE_M)}, axes)
    shallow = take(shallow, valid(shallow, family))
    return every_depth(shallow, max_stages(shallow))


def launches(columns: Columns, _: Family) -> Columns:
    return cross(columns, {"early_launch": (0, 1), "early_b": (0, 1)})


def promising(c: Columns, _: Family) -> Array:
    tile_m, tile_n, tile_k, stages = c["tile_m"], c["tile_n"], c["tile_k"], c["stages"]
    area, sharers, plain = tile_m * tile_n, c["cluster_m"] * c["cluster_n"], c["schedule"] == PLAIN
    # With half an SM's memory, the next kernel can start beside this one.
    limits = MAX_SMEM_PER_BLOCK, SMEM_PER_SM // 2 - SMEM_RESERVED_PER_BLOCK
    deep, paired = ((stages == max_stages(c, limit)) & (stages >= 3) for limit in limits)
    return (
        (deep | (paired & plain))
        # A narrow tile has little work per stage, and makes up for it with depth in K.
        & (tile_k == np.where(tile_m + tile_n <= 128, 128, 64))
        & ((tile_n <= 64) | (tile_n % 16 == 0))
        & ((tile_m <= 128) | (tile_n >= 96))
        & (c["swap_ab"] | (tile_n >= 64)).astype(bool)
        # Multicast and persistence pay once a tile is large enough to strain L2.
        & np.select([area <= 64 * 64, area >= 128 * 192], [sharers == 1, sharers == 2], sharers <= 2)
        & (plain | (area >= 128 * np.where(c["schedule"] == PINGPONG, 64, 128)))
        & np.isin(c["split_k"], (1, 2, 4, 8))
        & ((c["epilogue_schedule"] == TMA) == ((c["split_k"] == 1) & (tile_n > 32)))
    )
