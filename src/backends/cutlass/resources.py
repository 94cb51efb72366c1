"""Shared memory and registers of a kernel, without compiling it."""

import numpy as np

from ...gemm.gpu import MAX_SMEM_PER_BLOCK
from ...gemm.problem import Family
from ..base import Array, Columns, Hardware
from .config import ALONG_M, COOPERATIVE, PINGPONG, PLAIN, STREAM_K, TMA

WARPGROUP_THREADS = 128
_STREAM_K_ACCUMULATORS = 176
_BARRIER_PAIR_BYTES = 16  # a pipeline stage has a "full" and an "empty" barrier


def _round_up(value: Array, step: Array | int) -> Array:
    return -(-value // step) * step


def accumulators(c: Columns, family: Family) -> Array:
    # Without fast_accum, fp8 products go into a second set, which is added to the first in full precision.
    sets = 1 + family.promotes_sums
    # The cooperative schedule shares a tile between two warpgroups. The others give it to one.
    return sets * c["tile_m"] * c["tile_n"] // (WARPGROUP_THREADS * (1 + (c["schedule"] == COOPERATIVE)))


def spills(c: Columns, family: Family) -> Array:
    # Stream-K's sum of partial tiles needs registers beside the accumulators.
    return (c["tile_scheduler"] == STREAM_K) & (accumulators(c, family) > _STREAM_K_ACCUMULATORS)


def stage_bytes(c: Columns, family: Family) -> Array:
    return (c["tile_m"] + c["tile_n"]) * c["tile_k"] * family.in_bytes


def smem_bytes(c: Columns, family: Family) -> Array:
    """sizeof the kernel's SharedStorage, member by member."""
    staged, plain = c["epilogue_schedule"] == TMA, c["schedule"] == PLAIN
    # The TMA epilogue stores through two buffers of one sub-tile, aligned to their swizzle pattern.
    sub_m, sub_n = np.where(c["schedule"] == COOPERATIVE, 128, 64), np.gcd(c["tile_n"], 32)
    sub_tiles = c["tile_m"] // sub_m * (c["tile_n"] // sub_n)
    out_bytes = family.out_bytes
    row_bytes = np.minimum(np.where(c["swap_ab"], sub_m, sub_n) * out_bytes, 128)
    alignment = np.where(staged, np.maximum(8 * row_bytes, 128), 128)
    # Empty members still take a byte, and so a whole unit of alignment.
    epilogue = staged * np.minimum(sub_tiles, 2) * sub_m * sub_n * out_bytes + alignment
    mainloop = c["stages"] * stage_bytes(c, family)
    load_stages = np.where(staged, np.minimum(sub_tiles, 4), 1)
    order_barriers = np.select([plain, c["schedule"] == PINGPONG], [0, 3], 1)
    barriers = (c["stages"] + load_stages + order_barriers) * _BARRIER_PAIR_BYTES
    # A plain block runs one tile, so its epilogue reuses the mainloop's memory.
    tensors = np.where(plain, np.maximum(mainloop, epilogue), mainloop + epilogue)
    scheduler = np.where(plain, 0, 16)
    return _round_up(tensors, alignment) + _round_up(barriers + scheduler, alignment)


def max_stages(c: Columns, family: Family, smem_limit: int = MAX_SMEM_PER_BLOCK) -> Array:
    stages = smem_limit // stage_bytes(c, family)
    while (over := (smem_bytes(c | {"stages": stages}, family) > smem_limit) & (stages > 0)).any():
        stages = stages - over
    return stages


def hardware(c: Columns, family: Family) -> Hardware:
    persistent, never = c["schedule"] != PLAIN, np.zeros(len(c["tile_m"]), dtype=bool)
    return Hardware(
        tile_m=c["tile_m"],
        tile_n=c["tile_n"],
        tile_k=c["tile_k"],
        cluster_m=c["cluster_m"],
        cluster_n=c["cluster_n"],
        stages=c["stages"],
        swap_ab=c["swap_ab"] != 0,
        smem_bytes=smem_bytes(c, family),
        # A producer warpgroup, and one or two consumers.
        threads=WARPGROUP_THREADS * (2 + persistent),
        # Persistent kernels launch with the whole register file, and move it to the consumers.
        registers=np.where(persistent, 168, accumulators(c, family) + 26),
        accumulators=accumulators(c, family),
        persistent=persistent,
        overlapped_epilogue=c["schedule"] == PINGPONG,
        staged_epilogue=c["epilogue_schedule"] == TMA,
        stream_k=c["tile_scheduler"] == STREAM_K,
        split_k=c["split_k"],
        # A plain grid has M on its x axis, which the GPU steps along first.
        raster=np.where(persistent, c["raster"], ALONG_M),
        swizzle=c["swizzle"],
        early_launch=c["early_launch"] != 0,
        cluster_k=np.ones_like(c["tile_m"]),
        early_b=never,
        reads_in_place=~never,
        pads=never,
        bounded_grid=persistent,
        tma_loads=~never,
        load_bytes=np.full_like(c["tile_m"], 16),
        store_bytes=np.full_like(c["tile_m"], 16),
        lean_start=never,
        half_lines=never,
    )
