"""What Triton 3.6 gives each configuration. A build records the real figures."""

import numpy as np

from ...gemm.problem import Family
from ..base import BANDED, Array, Columns, Hardware
from .config import LOOPED, MASKED, PERSISTENT

_BASE_REGISTERS, _MAX_REGISTERS = 40, 255
_SHARED_ADDRESSES, _BATCH_REGISTERS = 48, 32


def accumulators(c: Columns) -> Array:
    return c["tile_m"] * c["tile_n"] // (32 * c["warps"])


def stage_bytes(c: Columns, family: Family) -> Array:
    return (c["tile_m"] + c["tile_n"]) * c["tile_k"] * family.in_bytes


def smem_bytes(c: Columns, family: Family) -> Array:
    # Loads of two bytes cannot be asynchronous, so they get one buffer. Below 64 rows the product is
    # mma.sync, and one stage is in registers. A TMA store has a buffer of its own.
    buffers = np.where(c["aligned_inputs"], c["stages"] - (c["tile_m"] < 64), 1)
    buffers += family.in_bytes == 4 and family.layout != "TN"  # 32-bit operands are transposed in one more
    store_bytes = 2 * c["tile_m"] * c["tile_n"] + 8 * c["stages"]
    return buffers * stage_bytes(c, family) + (c["schedule"] == PERSISTENT) * store_bytes


def _mainloop_registers(c: Columns, family: Family) -> Array:
    # Without TMA, a thread holds an address for each of its loads.
    loads = stage_bytes(c, family) // (32 * c["warps"] * np.where(c["aligned_inputs"], 16, family.in_bytes))
    return accumulators(c) + _BASE_REGISTERS + 3 * loads * (c["schedule"] != PERSISTENT)


def spills(c: Columns, family: Family) -> Array:
    """Errs towards true."""
    # Beside each sum, an unaligned store holds an address, and a residual holds a value of C.
    epilogue = accumulators(c) * (1 + 2 * (c["aligned_output"] == 0) + family.has_residual) + _BASE_REGISTERS
    epilogue = epilogue + _BATCH_REGISTERS * family.batched
    # Loads of a column-major A share their addresses, which makes just enough room for the plainest kernel.
    shares = (c["schedule"] == MASKED) & (family == Family(family.dtype, family.layout, family.out_dtype))
    saved = _SHARED_ADDRESSES * (shares & (accumulators(c) == 64) & (family.layout[0] == "N"))
    return np.maximum(epilogue, _mainloop_registers(c, family) - saved) > _MAX_REGISTERS


def hardware(c: Columns, family: Family) -> Hardware:
    ones, persistent = np.ones_like(c["tile_m"]), c["schedule"] == PERSISTENT
    never, always = ones == 0, ones == 1
    return Hardware(
        **{name: c[name] for name in ("tile_m", "tile_n", "tile_k", "stages")},
        **dict.fromkeys(("cluster_m", "cluster_n", "cluster_k", "split_k", "swizzle"), ones),
        **dict.fromkeys(("swap_ab", "overlapped_epilogue", "stream_k", "early_b", "lean_start"), never),
        half_lines=never,
        **dict.fromkeys(("staged_epilogue", "reads_in_place"), always),
        smem_bytes=smem_bytes(c, family),
        threads=32 * c["warps"],
        registers=np.minimum(_mainloop_registers(c, family), _MAX_REGISTERS),
        accumulators=accumulators(c),
        persistent=persistent,
        raster=BANDED * ones,
        pads=never,
        bounded_grid=c["schedule"] != MASKED,
        early_launch=c["schedule"] != LOOPED,
        tma_loads=persistent,
        load_bytes=np.where(c["aligned_inputs"], 16, family.in_bytes),
        store_bytes=np.where(c["aligned_output"], 16, family.in_bytes),
    )
