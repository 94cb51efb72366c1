"""What the Tile compiler gives each configuration, as read from its cubins."""

import numpy as np

from ...gemm.gpu import REGISTERS_PER_SM, SMEM_PER_SM, SMEM_RESERVED_PER_BLOCK
from ...gemm.problem import Family
from ..base import BANDED, Array, Columns, Hardware

_MAX_STAGES = 10


def block_rows(c: Columns) -> Array:
    return c["tile_m"] // c["cluster_m"]


def worker_warps(c: Columns) -> Array:
    # Two warpgroups each own 64 rows. With the loading warpgroup, they leave no registers for a second block.
    return np.where((block_rows(c) >= 128) & (c["occupancy"] == 1), 8, 4)


def accumulators(c: Columns) -> Array:
    return block_rows(c) * c["tile_n"] // (32 * worker_warps(c))


def _stage_bytes(c: Columns) -> Array:
    return (block_rows(c) + c["tile_n"]) * c["tile_k"] * 2


def stages(c: Columns) -> Array:
    """As many as fit in the block's share of an SM, beside a buffer for the output."""
    room = (
        SMEM_PER_SM // c["occupancy"]
        - SMEM_RESERVED_PER_BLOCK
        - 2 * block_rows(c) * np.minimum(c["tile_n"], 64)
    )
    return np.minimum(room // _stage_bytes(c), _MAX_STAGES)


def hardware(c: Columns, _: Family) -> Hardware:
    ones, threads = np.ones_like(c["tile_m"]), 32 * worker_warps(c) + 128
    never, always = ones == 0, ones == 1
    return Hardware(
        **{name: c[name] for name in ("tile_n", "tile_k", "cluster_m")},
        **dict.fromkeys(("cluster_n", "cluster_k", "split_k", "swizzle"), ones),
        **dict.fromkeys(("persistent", "overlapped_epilogue", "stream_k", "early_b", "lean_start"), never),
        half_lines=never,
        bounded_grid=never,
        pads=never,
        **dict.fromkeys(("staged_epilogue", "early_launch", "reads_in_place", "tma_loads"), always),
        **dict.fromkeys(("load_bytes", "store_bytes"), 16 * ones),
        tile_m=block_rows(c),
        stages=stages(c),
        swap_ab=c["swap_ab"] != 0,
        smem_bytes=stages(c) * _stage_bytes(c) + 2 * block_rows(c) * np.minimum(c["tile_n"], 64),
        threads=threads,
        registers=REGISTERS_PER_SM // (threads * c["occupancy"]) // 8 * 8,
        accumulators=accumulators(c),
        raster=BANDED * ones,
    )
