"""The rules that a configuration must meet, each with its reason."""

import numpy as np

from ...gemm.gpu import MAX_SMEM_PER_BLOCK
from ...gemm.problem import Family, Problem
from ..base import Array, Columns
from ..rules import (
    Rule,
    all_hold,
    all_met,
    first_broken,
    huge_sides,
    misaligned,
)
from .config import NO_SMEM, PLAIN
from .problems import is_plain
from .resources import (
    MAX_ACCUMULATORS,
    MAX_STAGES,
    SPARE_REGISTERS,
    all_sums,
    consumers,
    fusion_registers,
    layout,
    loader_registers,
    scale_span,
    strips,
    tiles_of_a_and_b,
)

TILE_M = (64, 128, 192, 256)
TILE_N = tuple(range(8, 257, 8))
DEPTH_BYTES = (128, 256, 512)
CLUSTER_SIDES = (1, 2, 4)
PORTABLE_CLUSTER = 8


def cluster_size(c: Columns) -> Array:
    return c["cluster_m"] * c["cluster_n"] * c["split_k"]


def _has_norm(family: Family) -> bool:
    return family.scaling == "rms" or bool(family.fusion.side_outputs)


def _most_accumulators(c: Columns, family: Family) -> Array:
    """A busier loader keeps registers that two consumers would share."""
    return MAX_ACCUMULATORS[consumers(c)] - (consumers(c) == 2) * (loader_registers(c, family) - 24) // 2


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
        "a stage is 1, 2 or 4 swizzle spans of 128 bytes deep, so tile_k is 64, 128 or 256 "
        "for 16-bit types, twice that for fp8 and half for fp32",
        lambda c, family: np.isin(c["tile_k"] * family.in_bytes, DEPTH_BYTES),
    ),
    Rule(
        "strips",
        "an operand whose K is strided is loaded in swizzled strips of 32 or 64 values, or in one of 16, "
        "so along tile_n it needs 16 or a multiple of 32",
        lambda c, family: (strips(c, family)[1] % 32 == 0) | (c["tile_n"] == 16),
    ),
    Rule(
        "strided_fp32",
        "wgmma cannot transpose fp32, so an operand whose K is strided lies along tile_m and passes through "
        "registers: set swap_ab for such a B, and clear it or set copy_a for such an A",
        lambda c, family: (strips(c, family)[1] == 0) | (family.in_bytes != 4),
    ),
    Rule(
        "swap_ab",
        "4-bit weights are unpacked into the registers of tile_m's side, and norms are laid out for it too",
        lambda c, family: (c["swap_ab"] != 0) | (not (family.unpacks_b or _has_norm(family))),
    ),
    Rule(
        "norm",
        "residual_norm is stored from registers, so it needs no_smem; rms scales one tile, so it needs plain",
        lambda c, family: (
            ((c["epilogue_schedule"] == NO_SMEM) | (not family.fusion.side_outputs))
            & ((c["schedule"] == PLAIN) | (family.scaling != "rms"))
        ),
    ),
    Rule(
        "gate",
        "each block loads gate and up in pairs of eight columns, and parts of K keep a pair together only "
        "with swap_ab",
        lambda c, family: (
            (tiles_of_a_and_b(c)[1] % (16 * np.where(c["swap_ab"], c["cluster_n"], c["cluster_m"])) == 0)
            & ((c["split_k"] == 1) | (c["swap_ab"] != 0))
            | (not family.fusion.is_gated)
        ),
    ),
    Rule(
        "block_scales",
        "a tile may be cut into at most 8 equal spans of N, none of which straddles two blocks of scales",
        lambda c, family: (tiles_of_a_and_b(c)[1] <= 8 * scale_span(c, family)) | (family.scaling != "block"),
    ),
    Rule(
        "gather",
        "the loader's threads gather up to 128 rows of A, for their own block alone",
        lambda c, family: (
            (tiles_of_a_and_b(c)[0] <= 128) & (c["cluster_m"] * c["cluster_n"] == 1) | (not family.gather)
        ),
    ),
    Rule(
        "plain_products",
        "any_alignment and stream_k take no gate, norm, experts, block scales or 4-bit weights, "
        "and with a residual they need no_smem",
        lambda c, family: (
            ((c["any_alignment"] | c["stream_k"]) == 0)
            | is_plain(family) & ((c["epilogue_schedule"] == NO_SMEM) | (not family.has_residual))
        ),
    ),
    Rule(
        "stream_k",
        "Stream-K cuts the last wave of a persistent kernel, so it needs pingpong or cooperative",
        lambda c, _: (c["stream_k"] == 0) | (c["schedule"] != PLAIN),
    ),
    Rule(
        "copy_a",
        "only a column-major A is copied",
        lambda c, family: (c["copy_a"] == 0) | (family.layout[0] == "N"),
    ),
    Rule(
        "staged_type",
        "the staged epilogue moves 16-bit values, so fp32 needs no_smem",
        lambda c, family: (c["epilogue_schedule"] == NO_SMEM) | (family.out_bytes == 2),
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
        "more than 208 accumulators a thread spill, or more than 96 with three consumer warpgroups; "
        "fp8's partial sums and what the epilogue holds count too",
        lambda c, family: (
            all_sums(c, family) + np.maximum(fusion_registers(c, family) - SPARE_REGISTERS, 0)
            <= _most_accumulators(c, family)
        ),
    ),
    Rule(
        "shared_memory",
        f"the stages, the epilogue and the barriers exceed a block's {MAX_SMEM_PER_BLOCK} bytes",
        lambda c, family: layout(c, family)["smem_bytes"] <= MAX_SMEM_PER_BLOCK,
    ),
)
_GRID = "grid: blocks and coordinates are counted in 31 bits"
_COPY = "copy_a: TMA cannot read a column-major A in place unless M and lda are multiples of 8"
_ALIGNMENT = "any_alignment: without it, TMA needs rows that are a multiple of 16 bytes"
_EARLY_B = "early_b: B may be loaded while earlier kernels run only if the problem has constant_b"


def valid(c: Columns, family: Family) -> Array:
    return all_hold(RULES, c, family)


def _counts_fit(c: Columns, problem: Problem) -> Array | None:
    if (sides := huge_sides(c, problem)) is None:
        return None
    rows, columns = sides
    step_m, step_n = c["tile_m"] * c["cluster_m"], c["tile_n"] * c["cluster_n"]
    more = problem.experts - 1  # each expert may end with a tile that is not full
    down, right = (
        np.ceil(rows / step_m) + more * (1 - c["swap_ab"]),
        np.ceil(columns / step_n) + more * c["swap_ab"],
    )
    clusters = down * right * problem.batch
    largest = np.maximum(np.maximum(rows + step_m, columns + step_n), problem.k + c["tile_k"])
    return (clusters * cluster_size(c) < 2**30) & (largest < 2**31)


def needs_padding(problem: Problem) -> bool:
    """Some rows are misaligned, other than those of an A that `copy_a` copies."""
    return any(stride != "lda" or problem.layout[0] != "N" for stride in misaligned(problem))


def _limits(c: Columns, problem: Problem) -> dict[str, Array | None]:
    limits = {_GRID: _counts_fit(c, problem)}
    pads, copies = c["any_alignment"] != 0, c["copy_a"] != 0
    if needs_padding(problem):
        limits[_ALIGNMENT] = pads
    elif misaligned(problem):
        limits[_COPY] = copies | pads
    if problem.batch * (problem.m + problem.n + 128) * (problem.k + 64) >= 2**42:
        limits["copy_a, any_alignment: the copy counts its squares in 31 bits"] = ~(copies | pads)
    return limits


def fits(c: Columns, problem: Problem) -> Array | None:
    """Which valid configurations can launch on the problem's sizes; None if all can."""
    return all_met(_limits(c, problem))


def rejections(c: Columns, problem: Problem) -> list[str]:
    limits = {_EARLY_B: (c["early_b"] == 0) | problem.constant_b, **_limits(c, problem)}
    return first_broken(RULES, c, problem.family, limits)
