"""Threads, registers and the layout of shared memory. The source is given these, and derives none itself."""

from functools import lru_cache

import numpy as np

from ...gemm.dtype import ONE_GROUP
from ...gemm.gpu import MAX_SMEM_PER_BLOCK
from ...gemm.problem import Family
from ..base import BANDED, Array, Columns, Hardware
from .config import FORM, PINGPONG, PLAIN, TMA, CudaConfig

MAX_STAGES = 16
MOST_EXPERTS = 512
_BARRIER_BYTES = 8 * (2 * MAX_STAGES + 1)
_RESIDUAL_BARRIER_BYTES = 8 * 18
_FRAGMENT_BYTES = 512  # 16 x 8 accumulators
# Parts of K up to this size get memory of their own, which saves a barrier across the cluster.
_SMALL_PARTS_BYTES = 16 * 1024
# By the number of consumer warpgroups. Two can take the producer's registers, and need to above 128
# accumulators. With three, ptxas refuses a wgmma that is wider than their even share.
MAX_ACCUMULATORS = np.array([0, 208, 208, 96])
_OVERLAPPED_REGISTERS = np.array([0, 204, 204, 100])  # for sums and scales, beside a busy loader
_ACCUMULATORS_IN_EVEN_SHARE = 128
SPARE_REGISTERS = 4  # beside the most accumulators
_EXPONENTIAL_ACTIVATIONS = ("gelu", "silu", "clamped")
_LEAST_LOADER_REGISTERS, _BUSY_LOADER_REGISTERS = 24, 40


def consumers(c: Columns) -> Array:
    # A warpgroup owns 64 rows, or 128 of a tile of 256. In pingpong, two take turns at whole tiles.
    return np.where((c["schedule"] == PINGPONG) | (c["tile_m"] >= 256), 2, np.maximum(c["tile_m"] // 64, 1))


def accumulators(c: Columns) -> Array:
    return c["tile_m"] * c["tile_n"] // (128 * np.where(c["schedule"] == PINGPONG, 1, consumers(c)))


def partials(c: Columns, family: Family) -> Array:
    """Sets of sums for one box of K, which fp8 needs without fast_accum. A narrow tile has one per box."""
    boxes = c["tile_k"] // 128
    return np.where(boxes * c["tile_n"] <= 128, boxes, 1) * family.promotes_sums


def overlapped_pieces(c: Columns, family: Family) -> Array:
    """The pieces of tile_n that take turns in two sets of partial sums, or 0 if there is only one set."""
    if family.scaling != "block" or family.has_residual:
        return np.zeros_like(c["tile_n"])
    one_set = c["tile_n"] // 2
    room = _OVERLAPPED_REGISTERS[consumers(c)] - 8 * family.gather
    room = room - accumulators(c) - 2 * fusion_registers(c, family)
    # A narrower wgmma would wait for shared memory.
    halves = (c["tile_n"] >= 160) & (c["tile_n"] % 16 == 0)
    # A narrow tile waits for memory, and gains more by freeing its stages at once.
    narrow = (c["tile_n"] < 64) | (partials(c, family) > 1)
    return np.select([narrow, 2 * one_set <= room, halves & (one_set <= room)], [0, 1, 2])


def all_sums(c: Columns, family: Family) -> Array:
    sets = 1 + (overlapped_pieces(c, family) == 1)
    return accumulators(c) + sets * partials(c, family) * c["tile_n"] // 2


def tiles_of_a_and_b(c: Columns) -> tuple[Array, Array]:
    """The tile's sides along the problem's M and N."""
    return np.where(c["swap_ab"], c["tile_n"], c["tile_m"]), np.where(c["swap_ab"], c["tile_m"], c["tile_n"])


def scale_span(c: Columns, family: Family) -> Array:
    """The columns of B that lie in one block of scales, wherever the tile starts."""
    return np.gcd(tiles_of_a_and_b(c)[1] // family.fusion.columns_per_output, 128)


def rows_in_registers(c: Columns, family: Family) -> Array:
    return (strips(c, family)[0] > 0) & (family.in_bytes == 4) | family.unpacks_b


def copiers(c: Columns, family: Family) -> Array:
    """The loader's threads that copy what TMA cannot."""
    of_scales = 32 * (family.unpacks_b or family.scaling == "block")
    return np.maximum(np.where(tiles_of_a_and_b(c)[0] > 32, 128, 32) * family.gather, of_scales)


def teams(c: Columns, family: Family) -> Array:
    """The warps that take turns at the copies, if one warp's threads are enough for a stage."""
    return np.where((tiles_of_a_and_b(c)[0] > 32) & (family.scaling == "block"), 3, 1)


def loader_registers(c: Columns, family: Family) -> Array:
    """What the loader keeps, if it gives the rest to two consumers."""
    busy = family.grouped or family.unpacks_b or family.scaling == "block"
    # Strips and parts of K need a few more than the least, which all but the fullest consumers can spare.
    wants = (c["stream_k"] != 0) | (family.layout != "TN")
    room = MAX_ACCUMULATORS[2] - (_BUSY_LOADER_REGISTERS - _LEAST_LOADER_REGISTERS) // 2
    gets = wants & (all_sums(c, family) + fusion_registers(c, family) <= room)
    return np.where(busy | gets, 56 if family.gather else _BUSY_LOADER_REGISTERS, _LEAST_LOADER_REGISTERS)


def fusion_registers(c: Columns, family: Family) -> Array:
    """What a thread holds beside its sums: through the mainloop, or of C in the epilogue."""
    rows, columns = 4 * accumulators(c) // c["tile_n"], -(-c["tile_n"] // 64)
    bias = np.where(c["swap_ab"], rows, columns * family.out_bytes // 2) * family.has_bias
    scales = rows + 2 * columns if family.scaling == "row" else 2 * bool(family.scaling)
    if family.scaling == "block":
        scales = np.where(c["swap_ab"], 4, 1 + c["tile_n"] // np.maximum(scale_span(c, family), 1))
    residual = np.where(c["epilogue_schedule"] == TMA, 8, 24) * family.has_residual
    operand = (48 if family.unpacks_b else 32) * rows_in_registers(c, family)
    return (
        bias * (1 + c["any_alignment"])
        + scales
        + residual
        + operand
        + rows * bool(family.fusion.side_outputs)
    )


def registers(c: Columns, family: Family) -> Array:
    """About what ptxas uses if nothing limits it."""
    used = all_sums(c, family) + fusion_registers(c, family) + 26
    if family.unpacks_b:  # it unpacks into a set of 16 for each box and block of rows, up to four
        sets = c["tile_k"] // 64 * 2 * accumulators(c) // c["tile_n"]
        used = used + 16 * (np.minimum(sets, 4) - 3)
    return used


def strips(c: Columns, family: Family) -> tuple[Array, Array]:
    """For the operands along tile_m and tile_n: 0 if K is contiguous, else the width of TMA's loads."""
    a, b = (c["copy_a"] == 0) & (family.layout[0] == "N"), family.layout[1] == "T"
    return 128 // family.in_bytes * np.where(c["swap_ab"], b, a), np.gcd(c["tile_n"], 64) * np.where(
        c["swap_ab"], a, b
    )


def stage_bytes(c: Columns, family: Family) -> Array:
    row_bits = 4 if family.unpacks_b else 8 * family.in_bytes
    return (c["tile_m"] * row_bits // 8 + c["tile_n"] * family.in_bytes) * c["tile_k"]


def stage_scale_bytes(c: Columns, family: Family) -> Array:
    of_a, of_b = tiles_of_a_and_b(c)
    if family.scaling == "block":
        return c["tile_k"] // 128 * (4 * of_a + 16 * -(-of_b // np.maximum(4 * scale_span(c, family), 1)))
    if not family.group_size:
        return 0 * of_b
    groups = 1 if family.group_size == ONE_GROUP else np.maximum(c["tile_k"] // family.group_size, 1)
    return groups * of_b * ((2 if family.b_dtype == "int4" else 1) + family.zero_points)


def layout(c: Columns, family: Family) -> Columns:
    groups, stages = consumers(c), c["stages"] * stage_bytes(c, family)
    staged, split = c["epilogue_schedule"] == TMA, c["split_k"] > 1
    sums, pieces = all_sums(c, family), overlapped_pieces(c, family)
    crowded = (sums > _ACCUMULATORS_IN_EVEN_SHARE) | (
        sums + fusion_registers(c, family) > _ACCUMULATORS_IN_EVEN_SHARE + SPARE_REGISTERS
    )
    # A residual waits in the epilogue's buffers, each with a barrier, while the stages are still in use.
    fetches = staged & family.has_residual
    barrier_bytes, apart = (
        _BARRIER_BYTES + fetches * _RESIDUAL_BARRIER_BYTES,
        fetches | (c["schedule"] != PLAIN),
    )
    # After the barriers come the stages' scales, and a table of the experts or of a norm's factors.
    scale_bytes = stage_scale_bytes(c, family)
    table_bytes = 8 * (MOST_EXPERTS + 1) * family.grouped + 4 * c["tile_n"] * (family.scaling == "rms")
    scales_at = barrier_bytes + -barrier_bytes % 16 * (scale_bytes > 0)
    table_at = scales_at + c["stages"] * scale_bytes
    tail_bytes = table_at + table_bytes

    # The staged epilogue has a buffer for every chunk of 64 x 64 that there is room for. A plain block has
    # finished with its stages by then, and reuses them.
    gated = family.fusion.is_gated
    stored = c["tile_n"] >> gated * (c["swap_ab"] == 0)
    buffer_bytes = groups * np.clip(stored, 1, 64) * 128 >> gated * (c["swap_ab"] != 0)
    chunks = 2 * accumulators(c) // c["tile_n"] * -(-stored // 64)
    room = np.where(apart, MAX_SMEM_PER_BLOCK - tail_bytes - stages, stages)
    buffers = np.maximum(np.minimum(room // buffer_bytes, chunks), 1)

    tile_bytes = 4 * c["tile_m"] * c["tile_n"]
    dealt_bytes = c["split_k"] * _FRAGMENT_BYTES
    parts_bytes = -(-tile_bytes // dealt_bytes) * dealt_bytes
    scratch_offset = stages * np.where(split, tile_bytes <= _SMALL_PARTS_BYTES, apart)
    scratch_bytes = np.where(split, parts_bytes, staged * buffers * buffer_bytes)
    barrier_offset = np.maximum(stages, scratch_offset + scratch_bytes)
    moves_registers, copying = crowded & (groups == 2), copiers(c, family)
    loader_threads = np.where(copying == 32, 32 + 32 * teams(c, family), np.maximum(copying, 32))
    return {
        "consumers": groups,
        "copiers": copying,
        "teams": teams(c, family),
        # setmaxnreg works on whole warpgroups, so a kernel that needs it has more than a loader's warp.
        "threads": 128 * groups + np.where(moves_registers, 128, loader_threads),
        "loader_registers": moves_registers * loader_registers(c, family),
        "store_buffers": buffers,
        "scratch_offset": scratch_offset,
        "barrier_offset": barrier_offset,
        "scales_offset": barrier_offset + scales_at,
        "table_offset": barrier_offset + table_at,
        "smem_bytes": barrier_offset + tail_bytes,
        "stage_scale_bytes": scale_bytes,
        "scale_span": scale_span(c, family),
        "partials": partials(c, family),
        "overlaps": pieces > 0,
        "wgmma_n": c["tile_n"] // np.maximum(pieces, 1),
        **dict(zip(("row_strip", "column_strip"), strips(c, family), strict=True)),
    }


@lru_cache(maxsize=4096)
def layout_of(config: CudaConfig, family: Family) -> dict[str, int]:
    return {name: int(column[0]) for name, column in layout(FORM.to_columns([config]), family).items()}


def max_stages(c: Columns, family: Family, smem_limit: int = MAX_SMEM_PER_BLOCK) -> Array:
    stages = np.minimum(smem_limit // stage_bytes(c, family), MAX_STAGES)
    while (over := (layout(c | {"stages": stages}, family)["smem_bytes"] > smem_limit) & (stages > 0)).any():
        stages = stages - over
    return stages


def spills(c: Columns, family: Family) -> Array:
    """Errs towards true: near the limit, a change of the stages or the cluster decides what ptxas does."""
    threads, kept = map(layout(c, family).__getitem__, ("threads", "loader_registers"))
    # A quarter of an SM has 512 registers for each lane, which its warps share. setmaxnreg gives up to 240.
    limit = np.where(kept, (3 * 168 - kept) // 2, np.minimum(512 // -(-threads // 128) // 8 * 8, 255))
    spare = limit - all_sums(c, family) - fusion_registers(c, family)
    # ptxas works out many of the epilogue's addresses and activations at once. Split K's epilogue is a loop.
    needed = np.zeros_like(spare)
    if family.has_residual:
        needed = accumulators(c) * (c["epilogue_schedule"] != TMA)
    elif family.fusion.activation in _EXPONENTIAL_ACTIVATIONS:
        needed = c["swap_ab"] * (64 if family.out_bytes == 4 else 48)
    # Stores of single values each hold an address.
    needed = needed + c["any_alignment"] * np.where(c["epilogue_schedule"] == TMA, 40, 64)
    # Short of registers to unpack into, it makes each wgmma wait for the last.
    cramped = family.unpacks_b & (consumers(c) == 2) & (spare < 44)
    # Taking turns, a consumer holds its place among the tiles through an epilogue that is already full.
    is_full = family.grouped and (family.unpacks_b or (family.gather and family.promotes_sums))
    streams = c["stream_k"] != 0
    crowded = (c["schedule"] == PINGPONG) & (kept > 0) & (is_full | streams & (family.out_bytes == 4))
    crowded |= streams & (kept == _LEAST_LOADER_REGISTERS)
    # A bias and scales stay in registers while the parts of a cut tile are summed.
    if family.has_bias or family.scaling:
        crowded |= streams & (accumulators(c) >= 64)
    # With experts, a deep stage tips the fullest consumers over.
    if family.grouped and family.scaling == "block":
        crowded |= (c["tile_k"] > 128) & (c["swap_ab"] != 0) & (kept > 0) & (accumulators(c) >= 128)
    if family.gather and family.unpacks_b:
        crowded |= (c["tile_k"] > 128) & (c["schedule"] == PINGPONG) & (accumulators(c) >= 64)
    return (c["split_k"] == 1) & (spare < needed) | cramped | crowded


def hardware(c: Columns, family: Family) -> Hardware:
    placed, ones = layout(c, family), np.ones_like(c["tile_m"])
    return Hardware(
        **{name: c[name] for name in ("tile_m", "tile_n", "tile_k", "cluster_m", "cluster_n", "stages")},
        swap_ab=c["swap_ab"] != 0,
        smem_bytes=placed["smem_bytes"],
        threads=placed["threads"],
        registers=np.where(placed["loader_registers"], 168, registers(c, family)),
        accumulators=all_sums(c, family),
        persistent=c["schedule"] != PLAIN,
        overlapped_epilogue=c["schedule"] == PINGPONG,
        staged_epilogue=c["epilogue_schedule"] == TMA,
        stream_k=c["stream_k"] != 0,
        split_k=c["split_k"],
        raster=BANDED * ones,
        swizzle=ones,
        early_launch=c["early_launch"] != 0,
        cluster_k=c["split_k"],
        early_b=c["early_b"] != 0,
        reads_in_place=c["copy_a"] == 0,
        pads=c["any_alignment"] != 0,
        bounded_grid=c["schedule"] != PLAIN,
        tma_loads=ones == 1,
        load_bytes=16 * ones,
        store_bytes=16 * ones,
        lean_start=ones == 1,
        half_lines=(placed["column_strip"] > 0) & (placed["column_strip"] * family.in_bytes < 128),
    )
