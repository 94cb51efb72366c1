"""From a call to the CUDA Tile kernel's grid and parameters."""

import struct
from functools import cache, partial
from pathlib import Path

from ...gemm.problem import Family
from ..base import band_rows
from ..cubin import Launch, cubin_kernel
from ..launch import Call, Kernel, is_plain_product
from .config import TileConfig
from .source import tile_sides

_pointer, _int32 = struct.Struct("Q").pack, struct.Struct("i").pack


def plan(config: TileConfig, family: Family, call: Call) -> Launch | None:
    m, n, k = call.m, call.n, call.k
    parameters = []
    for at, rows, columns, pitch in (
        (call.a, m, k, call.lda),
        (call.b, n, k, call.ldb),
        (call.d, m, n, call.ldd),
    ):
        if at % 16 or (columns | pitch) % 8 or rows * pitch >= 2**31 or not is_plain_product(call, family):
            return None
        parameters += [_pointer(at), *map(_int32, (rows, columns, pitch, 1))]
    down, right = tile_sides(config)
    # The grid counts tiles. The driver takes the threads, the cluster and shared memory from the cubin.
    return Launch(
        (-(-m // down) * -(-n // right), 1, 1), 1, [*parameters, _int32(band_rows(k))], dependent=True
    )


@cache
def load(cubin: Path, _symbol: str, config: TileConfig, family: Family) -> Kernel:
    return cubin_kernel(cubin, "product", 0, partial(plan, config, family))
