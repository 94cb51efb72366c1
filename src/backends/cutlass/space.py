"""Enumerates the valid configurations, as columns."""

from dataclasses import replace

import numpy as np

from ...gemm.gpu import SMEM_PER_SM, SMEM_RESERVED_PER_BLOCK
from ...gemm.problem import Family
from ..base import Array, Columns, take
from ..columns import cross, every_depth
from .config import CHOICES, COOPERATIVE, HEURISTIC, PINGPONG, PLAIN, STREAM_K, TMA, CutlassConfig
from .resources import max_stages
from .validity import CLUSTER_SIDES, SWIZZLES, TILE_K, TILE_M, TILE_N, max_tile_k, valid

SPLITS = (1, 2, 3, 4, 6, 8, 16)


def _keep_valid(columns: Columns, family: Family) -> Columns:
    return take(columns, valid(columns, family))


def kernels(family: Family) -> Columns:
    two_stages = {
        "tile_n": TILE_N,
        "tile_k": TILE_K,
        "cluster_m": CLUSTER_SIDES,
        "cluster_n": CLUSTER_SIDES,
        **{name: range(len(CHOICES[name])) for name in ("schedule", "epilogue_schedule", "tile_scheduler")},
        "swap_ab": (0, 1),
        "stages": (2,),
        "raster": (HEURISTIC,),
        "swizzle": (1,),
        "split_k": (1,),
        "early_launch": (0,),
    }
    shallow = _keep_valid(cross({"tile_m": np.array(TILE_M)}, two_stages), family)
    return _keep_valid(every_depth(shallow, max_stages(shallow, family)), family)


def launches(columns: Columns, family: Family) -> Columns:
    axes = {"raster": range(len(CHOICES["raster"])), "swizzle": SWIZZLES, "split_k": SPLITS}
    return cross(_keep_valid(cross(columns, axes), family), {"early_launch": (0, 1)})


def carry_over(config: CutlassConfig, source: Family, target: Family, _sm_count: int) -> list[CutlassConfig]:
    """A stage keeps its bytes."""
    return [
        replace(config, tile_k=min(config.tile_k * source.in_bytes // target.in_bytes, max_tile_k(target)))
    ]


def promising(c: Columns, family: Family) -> Array:
    tile_m, tile_n, stages = c["tile_m"], c["tile_n"], c["stages"]
    tile_k = c["tile_k"] * family.in_bytes // 2  # in 16-bit values
    blocks = c["cluster_m"] * c["cluster_n"]
    deep = (stages == max_stages(c, family)) & (stages >= 3)
    # With two blocks to an SM, one can start while the other finishes.
    paired = (stages == max_stages(c, family, SMEM_PER_SM // 2 - SMEM_RESERVED_PER_BLOCK)) & (stages >= 3)
    # A narrow tile has little work per stage, and makes up for it with depth in K.
    depth_suits = np.where(
        tile_m + tile_n <= 192, (tile_k == 128) | ((tile_k == 256) & (tile_n <= 32)), tile_k == 64
    )
    # Multicast pays once a tile is wide enough to strain L2.
    cluster_suits = np.select(
        [tile_n <= 32, tile_m * tile_n >= 128 * 160], [blocks == 1, blocks == 2], blocks <= 2
    )
    plain = (c["schedule"] == PLAIN) & (tile_m == 64) & (tile_n <= 128)
    pingpong = (c["schedule"] == PINGPONG) & np.where(
        tile_m == 64, tile_n <= 128, (tile_m == 128) & (tile_n >= 64)
    )
    cooperative = (c["schedule"] == COOPERATIVE) & ((tile_m == 128) | (tile_n >= 96))
    stream_k = c["tile_scheduler"] == STREAM_K
    pipeline_suits = (deep & depth_suits) | (plain & paired & np.isin(tile_k, (64, 128)) & (blocks == 1))
    return (
        (plain | pingpong | cooperative)
        & pipeline_suits
        & cluster_suits
        & ((c["epilogue_schedule"] == TMA) | (plain & (tile_n <= 32) & (tile_k == 128)))
        & (~stream_k | ((tile_m == 128) & np.isin(tile_n, (16, 32, 64, 128)) & (blocks == 1)))
    )
