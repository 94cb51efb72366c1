"""The ranker's inputs. Training and serving both get them from here.

K is counted in 16-bit values, since the hardware moves and multiplies the same bytes a cycle in every type.
A batch, or the active experts, count as that many products side by side along N. So what is learned of one
family serves another.

A model finds its features by name. Add new ones freely, but never change or remove one.
"""

from typing import Any, NamedTuple

import numpy as np

from ...backends.base import Array, Hardware
from ...backends.rules import TMA_ALIGNMENT_BYTES
from ...gemm.gpu import H100_SXM, MAX_SMEM_PER_BLOCK, Gpu
from ...gemm.problem import Family
from .estimates import BOUNDS, LAUNCH_US, MOST_CUT_WAVES, Estimator
from .sizes import Sizes

# The raw parameters. Alone they are the `structural` set, the ablation of everything else.
_CONFIG = (
    "log_tile_m", "log_tile_n", "log_tile_k", "log_cluster_m", "log_cluster_n", "log_stages", "swap_ab",
    "persistent", "overlapped_epilogue", "staged_epilogue", "stream_k", "log_split_k", "raster_m",
    "raster_n", "log_swizzle", "early_launch", "cluster_split", "early_b", "reads_in_place", "tma_loads",
    "log_load_bytes", "log_store_bytes", "lean_start", "warpgroups",
)  # fmt: skip
_SIZES = ("log_m", "log_n", "log_k")
_RESOURCES = (
    "log_tile_along_m", "log_tile_along_n", "log_cluster_along_m", "log_cluster_along_n", "smem_share",
    "log_blocks_per_sm", "shares_sm", "accumulator_share", "log_bytes_in_flight", "log_step_us",
    "log_tile_intensity", "log_store_width", "clustered", "usable_sm_share",
    "tile_m_strided", "tile_n_strided", "pads", "cuts_last_wave",
)  # fmt: skip
_AMOUNTS = (
    "floor_us", "intensity", "footprint_over_l2", "batch", "a_alignment", "b_alignment", "d_alignment",
    "start_alignment", "library_us", "square_tiles", "square_fill_m", "square_fill_n", "shorter_side",
)  # fmt: skip
_PROBLEM = (
    *(f"log_{name}" for name in _AMOUNTS),
    "k_stride_bits", "k_aligned_32b", "k_aligned_64b", "k_aligned_128b", "n_aligned_16b", "n_aligned_32b",
    "n_aligned_128b", "unaligned", "loads_single_values", "ragged_rows", "one_row", "square_wave_fill",
)  # fmt: skip
SETTING_FEATURES = (
    "eight_bit", "thirty_two_bit", "a_strided", "b_strided", "bias", "curved_activation", "residual",
    "row_scales", "promotes_sums", "batched", "sm_budget", "log_machine_balance",
    "gated", "block_scales", "rms_scales", "writes_norm", "four_bit", "exponent_scales", "zero_points",
    "scales_per_128", "grouped", "gathered", "widened_output",
)  # fmt: skip
_ROUTING = ("log_experts", "row_spread")
_LOGGED = (
    "tiles_m", "tiles_n", "size_fill_m", "size_fill_n", "k_steps", "k_parts",
    "exact_waves", "waves", "sm_steps", "sweep_bytes", "l2_bytes", "dram_bytes",
    "estimate_us",
)  # fmt: skip
_SHARES = (
    "tensor_share", "sm_load_share", "l2_share", "dram_share", "latency_share", "epilogue_share",
    "wave_fill", "k_fill", "tile_fill", "busy_sm_share", "pipeline_fill", "one_wave",
)  # fmt: skip

KERNEL_FEATURES = (*_CONFIG, *_RESOURCES)  # the same on any sizes
PROBLEM_FEATURES = (*_SIZES, *_PROBLEM, *SETTING_FEATURES, *_ROUTING)  # the same for any kernel
FEATURES = (*KERNEL_FEATURES, *PROBLEM_FEATURES, *(f"log_{name}" for name in _LOGGED), *_SHARES)
FEATURE_SETS = {"full": FEATURES, "structural": (*_CONFIG, *_SIZES)}

_FIRST_PROBLEM = len(KERNEL_FEATURES)
_FIRST_LOGGED = _FIRST_PROBLEM + len(PROBLEM_FEATURES)
_FIRST_SHARE = _FIRST_LOGGED + len(_LOGGED)
_TIME_SHARES = slice(_FIRST_SHARE, _FIRST_SHARE + len(BOUNDS) + 1)  # and the epilogue's
_STRIDE_BITS, _LIBRARY_US, _BALANCE = map(
    PROBLEM_FEATURES.index, ("k_stride_bits", "log_library_us", "log_machine_balance")
)
_STREAM_K, _CUTS = map(KERNEL_FEATURES.index, ("stream_k", "cuts_last_wave"))
_SQUARE_TILE = 128  # libraries fall back on it, as for rows that are not aligned
# There cuBLASLt multiplies this many times slower, and slower still if it must load one value at a time.
_UNALIGNED_SLOWER, _SINGLE_VALUES_SLOWER = 3.3, 7


class Features(NamedTuple):
    """In float32, with a column for each candidate or for each problem."""

    names: tuple[str, ...]
    matrix: Array
    log_estimate: Array  # of the time that a predictor corrects
    log_least: Array | None = None  # of a time that no prediction may be below

    def take(self, columns: Array | slice) -> "Features":
        log_least = None if self.log_least is None else self.log_least[columns]
        return Features(self.names, self.matrix[:, columns], self.log_estimate[columns], log_least)


def _log_balance(gpu: Gpu) -> float:
    return np.log(gpu.flops_per_sm_cycle * gpu.clock_mhz / gpu.dram_bytes_per_us)


def _of_setting(gpu: Gpu, family: Family) -> tuple[float, ...]:
    return (
        family.in_bytes == 1,
        family.in_bytes == 4,
        family.layout[0] == "N",
        family.layout[1] == "T",
        family.has_bias,
        family.fusion.activation not in (None, "relu"),
        family.has_residual,
        family.scaling == "row",
        family.promotes_sums,
        family.batched or family.grouped,
        bool(gpu.sm_budget),
        _log_balance(gpu),
        family.fusion.is_gated,
        family.scaling == "block",
        family.scaling == "rms",
        bool(family.fusion.side_outputs),
        family.unpacks_b,
        family.b_dtype == "mxfp4",
        family.zero_points,
        max(128 / family.group_size, 0) if family.group_size else 0,
        family.grouped,
        family.gather,
        family.out_bytes == 4 > family.in_bytes,
    )


class Extractor:
    """Features of fixed candidates on any sizes."""

    def __init__(self, hardware: Hardware, gpu: Gpu, family: Family) -> None:
        h, self._is_nt = hardware, family.layout == "NT"
        self._batched, self._cuts = family.batched or family.grouped, h.cuts_last_wave.any()
        self.estimator = e = Estimator(hardware, gpu, family)
        self.setting = np.array(_of_setting(gpu, family), dtype=np.float32)[:, None]
        self._fixed = np.pad(self.setting, ((0, len(_ROUTING)), (0, 0)))
        self._other_balance = _log_balance(gpu) - _log_balance(H100_SXM)
        config = (
            *np.log([h.tile_m, h.tile_n, h.tile_k * e.in_bytes / 2, h.cluster_m, h.cluster_n, h.stages]),
            h.swap_ab,
            h.persistent,
            h.overlapped_epilogue,
            h.staged_epilogue,
            h.stream_k,
            np.log(h.split_k),
            h.raster == 1,
            h.raster == 2,
            np.log(h.swizzle),
            h.early_launch,
            h.cluster_k > 1,
            h.early_b,
            h.reads_in_place,
            h.tma_loads,
            *np.log([h.load_bytes, h.store_bytes]),
            h.lean_start,
            h.threads / 128,
        )
        resources = (
            *np.log(e.tile),
            *np.log(e.cluster),
            h.smem_bytes / MAX_SMEM_PER_BLOCK,
            np.log(e.blocks_per_sm),
            e.blocks_per_sm > 1,
            h.accumulators / 256,
            np.log(np.dot(e.value_bytes, e.tile) * h.tile_k * h.stages),
            np.log(e.step_us),
            np.log(h.tile_m * h.tile_n / (h.tile_m / h.cluster_n + h.tile_n / h.cluster_m)),
            np.log(np.gcd(h.tile_n, 32)),  # the epilogue stores this many columns at a time
            h.cluster_m * h.cluster_n > 1,
            e.sms / gpu.sm_count,
            *h.pair(np.full(len(h), family.layout[0] == "N"), np.full(len(h), family.layout[1] == "T")),
            h.pads,
            h.cuts_last_wave,
        )
        self.of_kernels = np.array([*config, *resources], dtype=np.float32)

    def __call__(self, sizes: Sizes, rows: Array | None = None, of_problems: Array | None = None) -> Features:
        """The arguments are the Estimator's, and the matrix from `of_problems` if it is at hand."""
        at, k = self.estimator(sizes, rows), sizes.k
        matrix = np.empty((len(FEATURES), len(at.us)), dtype=np.float32)
        matrix[:_FIRST_PROBLEM] = self.of_kernels if rows is None else self.of_kernels.take(rows, axis=1)
        if self._cuts:  # where the cut counts for nothing, a kernel looks like the same one without it
            idle = matrix[_CUTS] * (at.waves > MOST_CUT_WAVES)
            matrix[_CUTS] -= idle
            matrix[_STREAM_K] -= idle
        matrix[_FIRST_PROBLEM:_FIRST_LOGGED] = (
            self.of_problems(sizes).matrix if of_problems is None else of_problems
        )

        logged, time_shares = matrix[_FIRST_LOGGED:_FIRST_SHARE], matrix[_TIME_SHARES]
        varying = (
            at.tiles.ravel(), at.size_fill.ravel(), at.k_steps, at.k_parts,
            at.exact_waves, at.waves, at.sm_steps, at.sweep_bytes, at.l2_bytes, at.dram_bytes, at.us,
            at.bound_us.ravel(), at.epilogue_us,
            at.exact_waves / at.waves,
            np.float32(k) / (at.k_steps * at.tile_k),
            at.tile_fill,
            np.minimum(at.exact_waves, 1),
            np.minimum(at.sm_steps / at.stages, 1),
            at.exact_waves <= at.blocks_per_sm,
        )  # fmt: skip
        np.concatenate(varying, out=matrix[_FIRST_LOGGED:].ravel())
        if self._batched:
            logged[1] *= sizes.batch
        np.log(logged, out=logged)
        time_shares /= at.us
        log_least = None if at.least_us is None else np.log(at.least_us + 1e-3, dtype=np.float32)
        return Features(FEATURES, matrix, logged[-1], log_least)

    def of_problems(self, sizes: Sizes) -> Features:
        """Their estimate is of a library's time: the roofline's, at the rates that such kernels sustain."""
        e, gpu, (m, n, k, batch, pitch, ldd) = self.estimator, self.estimator.gpu, sizes[:6]
        k_bytes, n_bytes, depth = pitch * e.in_bytes, ldd * e.out_bytes, k * e.in_bytes / 2
        flops = 2.0 * m * n * depth * batch
        footprint = (
            (m * e.value_bytes[0] + n * e.value_bytes[1]) * k + 1.0 * m * n * e.moved_out_bytes
        ) * batch
        tensor_us, dram_us = flops / gpu.peak_flops_per_us, footprint / gpu.dram_bytes_per_us
        # cuBLASLt slows down wherever a row ends off 16 bytes, but for a padded A in NT.
        of_a = sizes.start_alignment if self._is_nt else sizes.a_alignment
        offsets = of_a | sizes.b_alignment | sizes.d_alignment
        unaligned, single = offsets % TMA_ALIGNMENT_BYTES != 0, offsets & -offsets <= e.in_bytes
        ragged = (sizes.a_alignment | sizes.b_alignment | sizes.d_alignment) % TMA_ALIGNMENT_BYTES != 0
        slower = (
            1 + (_UNALIGNED_SLOWER - 1) * unaligned + (_SINGLE_VALUES_SLOWER - _UNALIGNED_SLOWER) * single
        )
        library_tensor_us = tensor_us * slower * (m + -m % 16) / m
        along_m, along_n = -(-m // _SQUARE_TILE), -(-n // _SQUARE_TILE)
        square_tiles = 1.0 * along_m * along_n * batch
        square_waves = square_tiles / gpu.sm_count
        # L2 moves 32-byte sectors of 128-byte lines, so rows that straddle them cost more. Rows that are a
        # large power of two apart crowd the same slices.
        varying = np.array(
            (
                m, 1.0 * n * batch, depth,
                _overlapped_us(tensor_us, dram_us), flops / footprint, footprint / gpu.l2_bytes,
                batch, *sizes[6:10],
                _overlapped_us(library_tensor_us, dram_us * (1 + single)),
                square_tiles, m / along_m / _SQUARE_TILE, n / along_n / _SQUARE_TILE, m + (n - m) * (n < m),
                k_bytes & -k_bytes, k_bytes % 32 == 0, k_bytes % 64 == 0, k_bytes % 128 == 0,
                n_bytes % 16 == 0, n_bytes % 32 == 0, n_bytes % 128 == 0,
                unaligned, single, ragged, m == 1, square_waves / -(-square_waves // 1),
            ),
            dtype=np.float32,
        ).reshape(len(_SIZES) + len(_PROBLEM), -1)  # fmt: skip
        matrix = np.empty((len(PROBLEM_FEATURES), varying.shape[1]), dtype=np.float32)
        matrix[: len(varying)], matrix[len(varying) :] = varying, self._fixed
        if self._other_balance:  # the less that memory counts, the more any GPU is like the best known one
            matrix[_BALANCE] -= self._other_balance * tensor_us / (tensor_us + dram_us)
        if e.grouped:
            matrix[-2], matrix[-1] = np.log(sizes.experts), sizes.spread / m
        amounts, stride = matrix[:_STRIDE_BITS], matrix[_STRIDE_BITS]
        np.log(amounts, out=amounts)
        np.log2(stride, out=stride)
        return Features(PROBLEM_FEATURES, matrix, matrix[_LIBRARY_US])


def _overlapped_us(tensor_us: Any, dram_us: Any) -> Any:
    return LAUNCH_US + (tensor_us**4 + dram_us**4) ** 0.25
