"""From a call to the kernel's grid and parameters. standalone.cu.jinja does the same in C++."""

import struct
from functools import cache, lru_cache, partial
from pathlib import Path

from ...gemm.problem import Family
from ..base import band_rows
from ..cubin import Launch, cubin_kernel, sm_budget, tensor_map
from ..launch import Call, Kernel, is_plain_product
from .config import CudaConfig
from .resources import layout_of

_BOX_K = _CHUNK = 64
_SWIZZLE_BYTES = 128
# The members of Parameters in tiles.cuh.
_PARAMETERS = struct.Struct("=128s128s4I12IQQq2i32x128s128s")


def divisor(value: int) -> tuple[int, int, int]:
    """The members of Divisor in tiles.cuh."""
    shift = (value - 1).bit_length()
    return value, (2**32 * (2**shift - value)) // value + 1, shift


@lru_cache(maxsize=4096)
def tile_order(rows: int, columns: int, k: int, cluster_rows: int, cluster_columns: int) -> tuple[int, ...]:
    """The members of Parameters from cluster_tiles to last_band_width."""
    counts, divides_rows = (-(-rows // cluster_rows), -(-columns // cluster_columns)), rows <= columns
    across, along = counts if divides_rows else counts[::-1]
    widest = band_rows(k) // (cluster_rows if divides_rows else cluster_columns)
    width = -(-across // -(-across // widest))
    last_band = (across - 1) // width
    widths = (width * along, width, across - last_band * width)
    return across * along, divides_rows, last_band, *(part for value in widths for part in divisor(value))


def _box_rows(size: int, tile: int, sharers: int, multicast: bool) -> int:
    # Rows past the operand's end reach only outputs that are not stored, so a lone tile does not load them.
    return tile // sharers if multicast else min(tile, size + -size % 8)


def plan(c: CudaConfig, family: Family, call: Call) -> Launch | None:
    d, k, ldd = call.d, call.k, call.ldd
    misaligned = (call.a | call.b | d) % 16 or (call.n | k | call.lda | call.ldb | ldd) % 8
    if misaligned or not is_plain_product(call, family):
        return None
    operands = (call.a, call.m, call.lda), (call.b, call.n, call.ldb)
    (row_data, rows, row_pitch), (column_data, columns, column_pitch) = operands[:: -1 if c.swap_ab else 1]
    multicast = c.cluster_m * c.cluster_n > 1
    row_box = _box_rows(rows, c.tile_m, c.cluster_n, multicast)
    column_box = _box_rows(columns, c.tile_n, c.cluster_m, multicast)
    order = tile_order(rows, columns, k, c.tile_m * c.cluster_m, c.tile_n * c.cluster_n)
    cluster = c.cluster_m * c.cluster_n * c.split_k
    clusters = order[0] if c.schedule == "plain" else min(order[0], max(sm_budget(call) // cluster, 1))
    if clusters * cluster >= 2**31 or order[0] >= 2**30:
        return None

    def output(width: int) -> bytes:
        if c.epilogue_schedule != "tma" or not 0 < width <= c.tile_n:
            return b""
        box = (_CHUNK, width) if c.swap_ab else (width, _CHUNK)
        return tensor_map(d, (call.n, call.m), ldd, box, _SWIZZLE_BYTES * (box[0] == _CHUNK))

    parameters = _PARAMETERS.pack(
        tensor_map(row_data, (k, rows), row_pitch, (_BOX_K, row_box), _SWIZZLE_BYTES),
        tensor_map(column_data, (k, columns), column_pitch, (_BOX_K, column_box), _SWIZZLE_BYTES),
        -(-k // c.tile_k),
        (row_box * c.cluster_n + column_box * c.cluster_m) * c.tile_k * 2,
        *call.arguments[:2],
        *order,
        *(d, call.bias or 0, ldd, rows, columns),
        *(output(_CHUNK), output(c.tile_n % _CHUNK)),
    )
    return Launch((clusters * cluster, 1, 1), layout_of(c)["threads"], [parameters], cluster, dependent=True)


@cache
def load(cubin: Path, symbol: str, config: CudaConfig, family: Family) -> Kernel:
    planner = partial(plan, config, family)
    return cubin_kernel(cubin, f"{symbol}_entry", layout_of(config)["smem_bytes"], planner)
