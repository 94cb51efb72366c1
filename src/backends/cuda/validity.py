"""The rules that a configuration must meet, each with its reason."""

import numpy as np

from ...gemm.gpu import MAX_SMEM_PER_BLOCK
from ...gemm.problem import Family, Problem
from ..base import Array, Columns
from ..rules import BIAS_EPILOGUES, Rule, all_hold, first_broken, huge_sides, require_tma_rows, require_values
from .config import NO_SMEM, PLAIN
from .resources import MAX_ACCUMULATORS, MAX_STAGES, accumulators, consumers, layout

TILE_M = (64, 128, 192, 256)
TILE_N = tuple(range(8, 257, 8))
TILE_K = (64, 128, 256)
CLUSTER_SIDES = (1, 2, 4)
PORTABLE_CLUSTER = 8


def cluster_size(c: Columns) -> Array:
    return c["cluster_m"] * c["cluster_n"] * c["split_k"]


RULES = (
    Rule(
        "tile_m",
        "wgmma computes 64 rows and a TMA box has at most 256, so tile_m is 64, 128, 192 or 256",
        lambda c, _: np.isin(c["tile_m"], TILE_M),
    ),
    Rule(
        "tile_n",
        "wgmma's width is a multiple of 8 up to 256",
        lambda c, _: np.isin(c["tile_n"], TILE_N),
    ),
    Rule(
        "tile_k",
        "a stage is 1, 2 or 4 swizzle spans of 128 bytes deep, so tile_k is 64, 128 or 256",
        lambda c, _: np.isin(c["tile_k"], TILE_K),
    ),
    Rule(
        "multicast",
        "a tile is shared by 1, 2 or 4 blocks along each side, which each load an equal slice of it",
        lambda c, _: np.isin(c["cluster_m"], CLUSTER_SIDES) & np.isin(c["cluster_n"], CLUSTER_SIDES),
    ),
    Rule(
        "cluster",
        f"a cluster (cluster_m times cluster_n times split_k) has up to {PORTABLE_CLUSTER} blocks, or the "
        f"{2 * PORTABLE_CLUSTER} that fill a GPC; and K has at most {PORTABLE_CLUSTER} parts",
        lambda c, _: (
            (cluster_size(c) <= PORTABLE_CLUSTER)
            | ((cluster_size(c) == 2 * PORTABLE_CLUSTER) & (c["split_k"] <= PORTABLE_CLUSTER))
        ),
    ),
    Rule(
        "stages",
        f"the pipeline loads one stage while it multiplies another, and has barriers for {MAX_STAGES}",
        lambda c, _: (c["stages"] >= 2) & (c["stages"] <= MAX_STAGES),
    ),
    Rule(
        "split_k",
        "parts of K are summed in shared memory and stored from registers, so they need plain and no_smem",
        lambda c, _: (c["split_k"] == 1) | ((c["schedule"] == PLAIN) & (c["epilogue_schedule"] == NO_SMEM)),
    ),
    Rule(
        "persistent_cluster",
        "a persistent kernel counts on filling every SM, which clusters of more than 2 do not",
        lambda c, _: (c["schedule"] == PLAIN) | (cluster_size(c) <= 2),
    ),
    Rule(
        "registers",
        "more than 208 accumulators a thread spill, or more than 96 with three consumer warpgroups",
        lambda c, _: accumulators(c) <= MAX_ACCUMULATORS[consumers(c)],
    ),
    Rule(
        "shared_memory",
        f"the stages, the epilogue and the barriers exceed a block's {MAX_SMEM_PER_BLOCK} bytes",
        lambda c, _: layout(c)["smem_bytes"] <= MAX_SMEM_PER_BLOCK,
    ),
)
_GRID = "grid: blocks and coordinates are counted in 31 bits"
_EARLY_B = "early_b: B may be loaded while earlier kernels run only if the problem has constant_b"


def valid(c: Columns, family: Family) -> Array:
    return all_hold(RULES, c, family)


def fits(c: Columns, problem: Problem) -> Array | None:
    """Which valid configurations can launch on the problem's sizes; None if all can."""
    if (sides := huge_sides(c, problem)) is None:
        return None
    rows, columns = sides
    step_m, step_n = c["tile_m"] * c["cluster_m"], c["tile_n"] * c["cluster_n"]
    clusters = np.ceil(rows / step_m) * np.ceil(columns / step_n)
    largest = np.maximum(np.maximum(rows + step_m, columns + step_n), problem.k + c["tile_k"])
    return (clusters * cluster_size(c) < 2**30) & (largest < 2**31)


def rejections(c: Columns, problem: Problem) -> list[str]:
    limits = {_EARLY_B: (c["early_b"] == 0) | problem.constant_b, _GRID: fits(c, problem)}
    return first_broken(RULES, c, problem.family, limits)


def check_problem(problem: Problem) -> None:
    require_values("cuda", problem, layout=("TN",), epilogue=BIAS_EPILOGUES)
    require_tma_rows(problem)
