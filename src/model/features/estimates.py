"""An analytical account of how a kernel runs a problem: waves, traffic and the time that each unit needs.

It ranks kernels only roughly. The rankers learn the ratio of the real time to this one.
"""

from typing import NamedTuple

import numpy as np

from ...backends.base import BAND_BYTES, BAND_ROWS, BANDED, Array, Hardware
from ...backends.rules import TMA_ALIGNMENT_BYTES
from ...gemm.gpu import REGISTERS_PER_SM, SMEM_PER_SM, SMEM_RESERVED_PER_BLOCK, THREADS_PER_SM, Gpu
from ...gemm.operands import bytes_per_output
from ...gemm.problem import Family
from .sizes import Sizes, bytes_per_value, tiles_per_expert

# A model's weights are corrections to one estimate, and mean nothing under another. Whatever changes a value
# that this module or the extractor returns needs a new version, and must leave the old one to older models.
ESTIMATE_VERSION = 1

BOUNDS = ("tensor cores", "SM load path", "L2 bandwidth", "DRAM bandwidth", "load latency")
LAUNCH_US = 1.5
_LOAD_LATENCY_US = 0.8  # from issuing a TMA load to its data, from DRAM
_SM_LOAD_BYTES_PER_CYCLE = 64
_SM_STORE_BYTES_PER_CYCLE = 32
_SMEM_BYTES_PER_CYCLE = 128
_WORKSPACE_RESET_US = 2.0  # a memset before each launch, which also breaks dependent launch
_REDUCTION_STEP_US = 0.7  # parts of K are added one after another, through global memory
_CLUSTER_SUM_US = 0.3  # parts of K that are sent within a cluster arrive together
_COPY_US = 1.5  # one more kernel in the chain, which loads once and stores once
_STREAM_K_MIN_STEPS = 8  # CUTLASS gives no block a shorter piece of K
MOST_CUT_WAVES = 8  # after more, cutting the last one has not been measured to gain anything
_LAST_WAVE_PARTS = 16
_UNPACK_CYCLES = 26  # for a warpgroup to widen the 4-bit weights of one wgmma
_SWAPPED_SCALES_COST = 0.2  # block scales of A along tile_n differ for every pair of a thread's sums
# Each half of L2 keeps its own copy of what its SMs read. Data survives while this share of L2 passes
# between two uses of it, and is gone once that much more has. Both are fitted to Nsight Compute's counters.
L2_KEEPS, _L2_FADES = 0.375, 0.12
_STRADDLE_COST = 0.25  # 128 bytes of a row that is off the 32-byte grid touch five sectors, not four
# L2 answers a request for half a line no sooner than one for a whole line. The fastest timings of kernels
# that ask for half lines come to this many times its typical rate, if each request counts as a line.
_L2_PEAK_OVER_TYPICAL = 2.4
_SUM_BOUNDS = np.ones(len(BOUNDS))
# The swizzle that the scheduler allows, by the number of tiles on the shorter side.
_SWIZZLE_LIMIT = np.array([1, 1, 2, 4, 4, 4, 8], dtype=np.float32)


def blocks_per_sm(hardware: Hardware) -> Array:
    by_smem = SMEM_PER_SM // (hardware.smem_bytes + SMEM_RESERVED_PER_BLOCK)
    by_registers = REGISTERS_PER_SM // (hardware.threads * (-(-hardware.registers // 8) * 8))
    return np.maximum(np.minimum(np.minimum(by_smem, by_registers), THREADS_PER_SM // hardware.threads), 1)


def usable_sms(hardware: Hardware, gpu: Gpu) -> Array:
    cluster_size = hardware.cluster_m * hardware.cluster_n * hardware.cluster_k
    return np.take([gpu.cluster_sms(size) for size in range(1, 17)], cluster_size - 1)


def cut_last_wave(tiles: Array, at_once: Array, k_steps: Array) -> tuple[Array, Array, Array]:
    """The full waves, the tiles that are left for the last, and the parts of K that each of those gets."""
    full = np.ceil(tiles / at_once) - 1
    left = np.clip(tiles - full * at_once, 1, at_once)
    parts = np.minimum(np.floor(at_once / left), np.minimum(k_steps, _LAST_WAVE_PARTS))
    return full, left, np.where(full < MOST_CUT_WAVES, parts, 1)


class Estimate(NamedTuple):
    """One value per candidate. Pairs have the problem's M side first, whether or not operands are swapped."""

    tiles: Array  # pair
    size_fill: Array  # pair: the share of the launched tiles' rows or columns that is real
    tile_fill: Array  # the share of the launched tiles that is real, after whole clusters and swizzle groups
    k_steps: Array  # per tile
    k_parts: Array
    blocks: Array  # launched tiles times parts of K
    exact_waves: Array  # blocks per SM
    waves: Array  # on the busiest SM
    sm_steps: Array  # K steps on the busiest SM
    sweep_bytes: Array  # read between two uses of one operand; all of both, if L2 holds them
    l2_bytes: Array  # loads only
    dram_bytes: Array  # loads only
    bound_us: Array  # one row per entry of BOUNDS
    epilogue_us: Array
    us: Array
    tile_k: Array
    stages: Array
    blocks_per_sm: Array
    least_us: Array | None  # what requests for half lines take, if any candidate makes them


class Estimator:
    """Holds what does not depend on the sizes, so that a query pays only for what does."""

    def __init__(self, hardware: Hardware, gpu: Gpu, family: Family) -> None:
        h = hardware
        self.gpu = gpu
        self.in_bytes, self.out_bytes = family.in_bytes, family.out_bytes
        self.moved_out_bytes = bytes_per_output(family)
        self.value_bytes = bytes_per_value(family, "m"), bytes_per_value(family, "n")
        self.grouped, self._batched = family.grouped, family.batched or family.grouped
        # A pick passes over the terms that none of its candidates has.
        self._copies, self._pads, self._cuts = (
            mask if mask.any() else None for mask in (~h.reads_in_place, h.pads, h.cuts_last_wave)
        )
        self._loads_past_expert = family.grouped and not family.gather
        self._b_width = self.value_bytes[1] / self.in_bytes if family.unpacks_b else None
        self._l2_keeps_bytes, self._l2_fades_bytes = L2_KEEPS * gpu.l2_bytes, _L2_FADES * gpu.l2_bytes

        self.tile, self.cluster = h.pair(h.tile_m, h.tile_n), h.pair(h.cluster_m, h.cluster_n)
        self.blocks_per_sm = blocks_per_sm(h)
        self.sms = usable_sms(h, gpu)
        self._requests_us = None  # for each value of K and of the output
        if h.half_lines.any():
            shares = 1 / (h.tile_n * h.cluster_n) + 2 / (h.tile_m * h.cluster_m)
            self._requests_us = (
                h.half_lines * shares * self.in_bytes / gpu.l2_bytes_per_us / _L2_PEAK_OVER_TYPICAL
            )

        # One wgmma takes 64 x tile_n x 32 bytes of K, and reads both operands from shared memory.
        tensor_cycles = 2 * 64 * h.tile_n * 16 / gpu.flops_per_sm_cycle
        smem_cycles = (64 + h.tile_n) * 32 / _SMEM_BYTES_PER_CYCLE
        cycles = np.maximum(tensor_cycles, smem_cycles)
        if family.unpacks_b:  # the weights come from registers, and unpacking only partly overlaps
            cycles = np.hypot(tensor_cycles, _UNPACK_CYCLES)
        if family.scaling == "block":
            cycles = cycles * (1 + _SWAPPED_SCALES_COST * h.swap_ab)
        wgmmas = h.tile_m / 64 * h.tile_k * self.in_bytes / 32
        self.step_us = wgmmas * cycles / gpu.clock_mhz
        ones = np.ones(len(h))
        unit_us = (
            self.step_us,
            h.tile_k * (self.in_bytes / _SM_LOAD_BYTES_PER_CYCLE / gpu.clock_mhz),
            ones / gpu.l2_bytes_per_us,
            ones / gpu.dram_bytes_per_us,
            _LOAD_LATENCY_US / (h.stages - 0.5),
        )
        # Direct stores write 4 bytes a thread, and 2 when the output is transposed. Parts of K are twice as
        # wide as the output, and a block of a cluster stores only its share of their sum.
        streams = h.stream_k & ~h.cuts_last_wave
        store_cost = np.where(h.staged_epilogue, 1, 2 + h.swap_ab) + 4 * streams
        store_cost = np.where(h.cluster_k > 1, 2, store_cost) / family.fusion.columns_per_output
        # The block that owns a tile of a cut wave loads each other part, in fp32.
        loading_us = 4 * h.tile_m * h.tile_n / _SM_LOAD_BYTES_PER_CYCLE / gpu.clock_mhz
        part_us = _REDUCTION_STEP_US * streams + loading_us * h.cuts_last_wave
        reset_us = _WORKSPACE_RESET_US * streams + _COPY_US * h.cuts_last_wave
        # Blocks step along the problem's M if this, plus the excess of tiles along N, is positive.
        # The heuristic order steps along the shorter side, and along tile_n's in a tie.
        fixed_along_m, banded = (h.raster == 1) != h.swap_ab, h.raster == BANDED
        m_first_bias = np.where(h.raster == 0, h.swap_ab - 0.5, (fixed_along_m - 0.5) * 1e12) * ~banded
        # A pick takes its candidates' columns of this in one call.
        self._constants = np.array(
            (
                *self.tile, *self.cluster, *(banded / self.tile), *unit_us,
                ones, h.tile_k, h.stages, self.blocks_per_sm, self.sms, h.swizzle, h.split_k,
                streams & (h.split_k == 1), m_first_bias, banded * 1e12,
                store_cost * self.out_bytes / _SM_STORE_BYTES_PER_CYCLE / gpu.clock_mhz,
                LAUNCH_US + reset_us + _CLUSTER_SUM_US * (h.cluster_k > 1) - part_us,
                part_us,
                ~(h.overlapped_epilogue | (self.blocks_per_sm > 1)),
                # A block that is alone on its SM and does not persist refills its pipeline for every tile.
                ~h.persistent * _LOAD_LATENCY_US,
            ),
            dtype=np.float32,
        )  # fmt: skip

    def __call__(self, at: Sizes, rows: Array | None = None) -> Estimate:
        """Of all candidates, or of `rows`: on one problem, or each on its own.

        A pick's time is mostly NumPy's cost per call here, which is lowest between arrays of one shape.
        """
        m, n, k, batch, pitch = at[:5]
        constants = self._constants if rows is None else self._constants.take(rows, axis=1)
        tile, cluster, per_band_row, unit_us = constants[:2], constants[2:4], constants[4:6], constants[6:11]
        (
            one, tile_k, stages, blocks_per_sm, sms, swizzle, split_k, streams, m_first_bias, banded_bias,
            output_us, fixed_us, part_us, exposed, refill_us,
        ) = constants[11:]  # fmt: skip
        row_bytes, outputs = 1.0 * k * self.in_bytes, 1.0 * m * n * batch
        of_a, of_b = self.value_bytes
        sizes = np.empty((7, len(one)), dtype=np.float32)
        sizes.T[:] = np.array(
            (m, n, k, row_bytes, m * (k * of_a), n * (k * of_b), outputs * self.moved_out_bytes), np.float32
        ).T
        sides, depth, row_bytes = sizes[:2], sizes[2], sizes[3]
        a_bytes, b_bytes, output_bytes = sizes[4], sizes[5], sizes[6]

        exact_tiles = sides / tile
        tiles = np.ceil(exact_tiles)
        clusters = np.ceil(tiles / cluster)
        if self.grouped:
            tiles[0], clusters[0] = tiles_per_expert(at, tile[0]), tiles_per_expert(at, tile[0] * cluster[0])
        group, padded = cluster, clusters * cluster
        if np.count_nonzero(swizzle > one):
            limit = _SWIZZLE_LIMIT.take(np.minimum(padded[0], padded[1]).astype(np.intp), mode="clip")
            group = np.minimum(swizzle, limit) * cluster
            padded = np.ceil(tiles / group) * group
        tile_count = padded[0] * padded[1]
        tile_fill = tiles[0] * tiles[1] / tile_count
        if self._batched:
            tile_count = tile_count * (matrices := np.float32(batch))

        k_steps = np.ceil(depth / tile_k)
        k_parts = np.minimum(split_k, k_steps)
        if any_streams := np.count_nonzero(streams):
            even_parts = np.maximum(np.minimum(sms / tile_count, k_steps / _STREAM_K_MIN_STEPS), one)
            k_parts = np.where(streams, even_parts, k_parts)
        blocks = tile_count * k_parts
        exact_waves = blocks / sms
        waves = np.ceil(exact_waves)
        if any_streams:
            waves = np.where(streams, np.maximum(exact_waves, one), waves)
        sm_steps = waves * np.ceil(k_steps / k_parts)
        sharers = k_parts  # of a typical tile
        if self._cuts is not None and (cuts := self._cuts if rows is None else self._cuts[rows]).any():
            full, left, parts = cut_last_wave(tile_count, sms, k_steps)
            k_parts, sharers = np.where(cuts, parts, k_parts), np.where(cuts & (full == 0), parts, k_parts)
            blocks = np.where(cuts, full * sms + left * parts, blocks)
            sm_steps = np.where(cuts, full * k_steps + np.ceil(k_steps / parts), sm_steps)
            exact_waves = blocks / sms
        resident = np.minimum(blocks_per_sm, waves)

        # Each operand is loaded from L2 once per cluster along the other side.
        loaded = real = np.minimum(sides, tile)
        l2_bytes = a_bytes * clusters[1] + b_bytes * clusters[0]
        if self._loads_past_expert:  # a tile is filled up with the next experts' rows
            loaded = np.array((np.minimum(sides[0] * matrices, tile[0]), real[1]))
            l2_bytes += a_bytes * clusters[1] * np.maximum(tiles[0] * loaded[0] / sides[0] - 1, 0)
        if (straddles := pitch * self.in_bytes % 32 != 0) is not False:  # true, or an array
            l2_bytes *= 1 + _STRADDLE_COST * straddles

        sweep_bytes = dram_bytes = a_bytes + b_bytes
        overflows = (m * of_a + n * of_b) * k > self._l2_keeps_bytes
        if overflows is not False:  # true, or an array
            m_first = padded[1] + (m_first_bias + banded_bias * ((m > n) - 0.5)) > padded[0]
            group = np.maximum(group, per_band_row * np.maximum(BAND_BYTES / row_bytes, BAND_ROWS))
            swept, again = self._rereads(a_bytes, b_bytes, padded, group, m_first, sms * resident / sharers)
            sweep_bytes, dram_bytes = np.where(overflows, swept, sweep_bytes), dram_bytes + again

        if self._batched:
            l2_bytes, dram_bytes, a_bytes = l2_bytes * matrices, dram_bytes * matrices, a_bytes * matrices

        amounts = (
            sm_steps,
            sm_steps * (loaded[0] + (loaded[1] if self._b_width is None else loaded[1] * self._b_width)),
            l2_bytes + output_bytes,
            dram_bytes + output_bytes,
            sm_steps / resident,
        )
        bound_us = unit_us * np.array(amounts, dtype=np.float32)
        store_us = real[0] * real[1] * output_us
        epilogue_us = store_us + (store_us + refill_us) * exposed * (waves - one)
        # The units overlap, but not perfectly: the 4-norm is a little above the largest.
        overlapped_us = np.sqrt(np.sqrt(_SUM_BOUNDS.dot(np.square(np.square(bound_us.astype(np.float64))))))
        us = fixed_us + part_us * k_parts + overlapped_us.astype(np.float32) + epilogue_us
        if self._copies is not None:  # a single row needs no copy
            copied = (self._copies if rows is None else self._copies[rows]) & (sides[0] > 1)
            us += copied * (_COPY_US + 2 * a_bytes / self.gpu.dram_bytes_per_us)
        if self._pads is not None:
            us += self._padding_us(at, rows, a_bytes, b_bytes * batch, epilogue_us)
        least_us = None
        if self._requests_us is not None:
            least_us = (self._requests_us if rows is None else self._requests_us[rows]) * (outputs * k)
        return Estimate(
            tiles, exact_tiles / padded, tile_fill, k_steps, k_parts, blocks,
            exact_waves, waves, sm_steps, sweep_bytes, l2_bytes, dram_bytes, bound_us, epilogue_us, us,
            tile_k, stages, blocks_per_sm, least_us,
        )  # fmt: skip

    def _padding_us(
        self, at: Sizes, rows: Array | None, a_bytes: Array, b_bytes: Array, store_us: Array
    ) -> Array:
        """Only a misaligned input is copied, and a misaligned D is stored a value at a time."""
        pads, copies = (
            np.False_ if mask is None else mask if rows is None else mask[rows]
            for mask in (self._pads, self._copies)
        )
        a, b, d = (each < TMA_ALIGNMENT_BYTES for each in (at.a_alignment, at.b_alignment, at.d_alignment))
        copied_bytes = a_bytes * (a & ~copies) + b_bytes * b
        return pads * (
            (copied_bytes > 0) * _COPY_US + 2 * copied_bytes / self.gpu.dram_bytes_per_us + d * store_us
        )

    def _rereads(
        self, a_bytes: Array, b_bytes: Array, padded: Array, group: Array, m_first: Array, at_once: Array
    ) -> tuple[Array, Array]:
        """The bytes that one band of tiles reads, and the bytes that must come from DRAM again."""
        # Blocks run in bands, one group wide. A wave is part of one band, or several whole ones.
        band_length, across = np.where(m_first, padded, padded[::-1])
        width = np.minimum(np.maximum(np.where(m_first, group[1], group[0]), at_once / band_length), across)
        bands, band_waves = across / width, np.maximum(band_length * width / at_once, 1)
        # The operand that a band sweeps returns in the next band, and the one that it holds in the next wave.
        swept_bytes, held_bytes = np.where(m_first, a_bytes, b_bytes), np.where(m_first, b_bytes, a_bytes)
        held_now = held_bytes / bands
        band_bytes = swept_bytes + held_now
        again = swept_bytes * (bands - 1) * self._missed(band_bytes)
        again += held_bytes * (band_waves - 1) * self._missed(swept_bytes / band_waves + held_now)
        return band_bytes, again

    def _missed(self, bytes_between_uses: Array) -> Array:
        """The share of an operand that has left L2 before it is read again."""
        overflow = (bytes_between_uses - self._l2_keeps_bytes) / self._l2_fades_bytes
        return np.minimum(np.maximum(overflow, 0), 1)
