"""Enumerates the valid configurations, as columns."""

from dataclasses import replace

import numpy as np

from ...gemm.problem import Family
from ..base import Array, Columns, take
from ..columns import cross
from .config import MASKED, PERSISTENT, TritonConfig
from .validity import STAGES, TILE_K, TILE_M, TILE_N, WARPS, valid

# tile_m, tile_n, tile_k and stages: a ladder from one row of work to many waves.
_PIPELINED = (
    (16, 16, 256, 6), (16, 32, 256, 5), (16, 64, 128, 6), (16, 128, 128, 4), (32, 32, 256, 4),
    (32, 64, 128, 5), (64, 16, 256, 5), (64, 32, 128, 6), (64, 64, 128, 5), (64, 64, 64, 4),
    (64, 128, 64, 4), (64, 128, 128, 4), (128, 64, 64, 4), (128, 128, 64, 3), (128, 128, 64, 5),
    (128, 256, 64, 3), (256, 128, 64, 4),
)  # fmt: skip
_PERSISTENT = (
    (64, 16, 256, 5), (64, 32, 128, 8), (64, 64, 128, 6), (64, 128, 64, 8), (64, 256, 64, 4),
    (128, 64, 64, 8), (128, 128, 64, 5), (128, 256, 64, 3), (256, 128, 64, 3),
)  # fmt: skip
_UNPIPELINED = (
    (16, 16, 256, 2), (16, 32, 128, 2), (16, 64, 64, 2), (32, 32, 128, 2), (64, 64, 64, 2), (64, 32, 64, 2),
    (128, 64, 64, 2), (128, 128, 32, 2), (128, 128, 64, 2),
)  # fmt: skip


def kernels(family: Family) -> Columns:
    """Without the looped ones, which carry_over makes where they are needed."""
    axes = {"tile_n": TILE_N, "tile_k": TILE_K, "stages": STAGES, "warps": WARPS}
    axes |= {"schedule": (MASKED, PERSISTENT), "aligned_inputs": (0, 1), "aligned_output": (0, 1)}
    space = cross({"tile_m": np.array(TILE_M)}, axes)
    return take(space, valid(space, family))


def carry_over(config: TritonConfig, source: Family, target: Family, sm_count: int) -> list[TritonConfig]:
    """A stage keeps its bytes, and under a budget of SMs every kernel is the looped one."""
    schedule = "looped" if sm_count else "masked" if config.schedule == "looped" else config.schedule
    return [
        replace(
            config,
            tile_k=max(config.tile_k * source.in_bytes // target.in_bytes, min(TILE_K)),
            schedule=schedule,
        )
    ]


def promising(c: Columns, family: Family) -> Array:
    c = c | {"tile_k": c["tile_k"] * family.in_bytes // 2}  # in 16-bit values
    shapes = np.column_stack([c[name] for name in ("tile_m", "tile_n", "tile_k", "stages")])

    def among(ladder: tuple[tuple[int, ...], ...]) -> Array:
        return (shapes[:, None] == np.array(ladder)).all(axis=2).any(axis=1)

    masked = np.where(
        c["aligned_inputs"], among(_PIPELINED), among(_UNPIPELINED) & (c["aligned_output"] == 0)
    )
    return np.where(c["schedule"] == MASKED, masked, among(_PERSISTENT)) & (
        (c["warps"] == 8) == (c["tile_m"] >= 128)
    )
