"""An analytical account of how a kernel runs a problem: waves, traffic and the time that each unit needs.

It ranks kernels only roughly. The rankers learn the ratio of the real time to this one.
"""

from dataclasses import dataclass

import numpy as np

from ..backends.base import Array, Hardware
from ..gemm.dtype import ELEMENT_BYTES
from ..gemm.gpu import REGISTERS_PER_SM, SMEM_PER_SM, SMEM_RESERVED_PER_BLOCK, THREADS_PER_SM, Gpu
from ..gemm.problem import Family

BOUNDS = ("tensor cores", "SM load path", "L2 bandwidth", "DRAM bandwidth", "load latency")
LAUNCH_US = 1.5
_LOAD_LATENCY_US = 0.8  # from issuing a TMA load to its data, from DRAM
_SM_LOAD_BYTES_PER_CYCLE = 64
_SM_STORE_BYTES_PER_CYCLE = 32
_SMEM_BYTES_PER_CYCLE = 128
_WORKSPACE_RESET_US = 2.0  # a memset before each launch, which also breaks dependent launch
_REDUCTION_STEP_US = 0.7  # parts of K are added one after another, through global memory
_STREAM_K_MIN_STEPS = 8  # CUTLASS gives no block a shorter piece of K
# Each half of L2 keeps its own copy of what its SMs read, so shared data has half of the capacity.
_L2_SHARED_FRACTION = 0.5
# The swizzle that the scheduler allows, by the number of tiles on the shorter side.
_SWIZZLE_LIMIT = np.array([1, 1, 2, 4, 4, 4, 8], dtype=np.float32)


def blocks_per_sm(hardware: Hardware) -> Array:
    by_smem = SMEM_PER_SM // (hardware.smem_bytes + SMEM_RESERVED_PER_BLOCK)
    by_registers = REGISTERS_PER_SM // (hardware.threads * (-(-hardware.registers // 8) * 8))
    return np.maximum(np.minimum(np.minimum(by_smem, by_registers), THREADS_PER_SM // hardware.threads), 1)


@dataclass(slots=True)
class Estimate:
    """One value per candidate. Pairs have the problem's M side first, whether or not operands are swapped."""

    tiles: Array  # pair
    padded_tiles: Array  # pair, rounded up to whole clusters and swizzle groups
    size_fill: Array  # pair: the share of the padded tiles' rows or columns that is real
    k_steps: Array  # per tile
    k_parts: Array
    blocks: Array  # tiles times parts of K
    exact_waves: Array  # blocks per SM
    waves: Array  # on the busiest SM
    sm_steps: Array  # K steps on the busiest SM
    wave_span: Array  # pair: tiles that run at the same time
    wave_bytes: Array  # operands that those tiles read
    l2_bytes: Array  # loads only
    dram_bytes: Array  # loads only
    bound_us: Array  # one row per entry of BOUNDS
    epilogue_us: Array
    us: Array


class Estimator:
    """Holds what does not depend on the sizes, so that a query pays only for what does."""

    def __init__(self, hardware: Hardware, gpu: Gpu, family: Family) -> None:
        h = hardware
        self.gpu = gpu
        self.in_bytes, self.out_bytes = ELEMENT_BYTES[family.dtype], ELEMENT_BYTES[family.out_dtype]

        def floats(values: Array) -> Array:
            return np.asarray(values, dtype=np.float32)

        def pair(rows: Array, columns: Array) -> Array:
            return floats(np.where(h.swap_ab, [columns, rows], [rows, columns]))

        self.tile, self.cluster = pair(h.tile_m, h.tile_n), pair(h.cluster_m, h.cluster_n)
        self.tile_k, self.stages = floats(h.tile_k), floats(h.stages)
        self.blocks_per_sm = floats(blocks_per_sm(h))
        self.sms = floats(np.take(gpu.cluster_sms, np.log2(h.cluster_m * h.cluster_n).astype(int)))
        self._swizzle, self._split_k = floats(h.swizzle), floats(h.split_k)
        self._streams = h.stream_k & (h.split_k == 1)
        # Blocks step along the problem's M if this, plus the excess of tiles along N, is positive.
        # The heuristic order steps along the shorter side, and along tile_n's in a tie.
        fixed_along_m = (h.raster == 1) != h.swap_ab
        self._m_first_bias = floats(np.where(h.raster == 0, h.swap_ab - 0.5, (fixed_along_m - 0.5) * 1e12))

        # One wgmma takes 64 x tile_n x 32 bytes of K, and reads both operands from shared memory.
        tensor_cycles = 2 * 64 * h.tile_n * 16 / gpu.flops_per_sm_cycle
        smem_cycles = (64 + h.tile_n) * 32 / _SMEM_BYTES_PER_CYCLE
        wgmmas = h.tile_m / 64 * h.tile_k * self.in_bytes / 32
        self.step_us = floats(wgmmas * np.maximum(tensor_cycles, smem_cycles) / gpu.clock_mhz)
        self._row_load_us = self.tile_k * (self.in_bytes / _SM_LOAD_BYTES_PER_CYCLE / gpu.clock_mhz)
        self._step_latency_us = _LOAD_LATENCY_US / (self.stages - 0.5)
        # Direct stores write 4 bytes a thread, and 2 when the output is transposed.
        store_cost = np.where(h.staged_epilogue, 1, 2 + h.swap_ab) + 4 * h.stream_k
        self._store_us = floats(store_cost * self.out_bytes / _SM_STORE_BYTES_PER_CYCLE / gpu.clock_mhz)
        self._fixed_us = floats(LAUNCH_US + _WORKSPACE_RESET_US * h.stream_k - _REDUCTION_STEP_US)
        self._exposed = floats(~(h.overlapped_epilogue | (self.blocks_per_sm > 1)))
        # A block that is alone on its SM and does not persist refills its pipeline for every tile.
        self._refill_us = floats(~h.persistent * _LOAD_LATENCY_US)

    def __call__(self, sizes: Array, k: Array | float) -> Estimate:
        """`sizes` is M over N in float32, with one column or one per candidate."""
        tiles = np.ceil(sizes / self.tile)
        clusters = np.ceil(tiles / self.cluster)
        whole = clusters * self.cluster
        shorter = np.minimum(np.minimum(whole[0], whole[1]), 6).astype(np.intp)
        group = np.minimum(self._swizzle, _SWIZZLE_LIMIT.take(shorter)) * self.cluster
        padded = np.ceil(tiles / group) * group
        tile_count = padded[0] * padded[1]

        k_steps = np.ceil(k / self.tile_k)
        even_parts = np.maximum(np.minimum(self.sms / tile_count, k_steps / _STREAM_K_MIN_STEPS), 1)
        k_parts = np.where(self._streams, even_parts, np.minimum(self._split_k, k_steps))
        blocks = tile_count * k_parts
        exact_waves = blocks / self.sms
        waves = np.where(self._streams, np.maximum(exact_waves, 1), np.ceil(exact_waves))
        sm_steps = waves * np.ceil(k_steps / k_parts)
        resident = np.minimum(self.blocks_per_sm, waves)

        # Each operand is loaded from L2 once per cluster along the other side.
        operand_bytes = sizes * (k * self.in_bytes)
        loads = operand_bytes * clusters[::-1]
        l2_bytes = loads[0] + loads[1]

        # A wave is a band that is one swizzle group wide, or as many whole bands as it has room for.
        m_first = padded[1] - padded[0] + self._m_first_bias > 0
        at_once = self.sms * resident / k_parts
        across = np.where(m_first, padded, padded[::-1])
        width = np.maximum(np.where(m_first, group[1], group[0]), at_once / across[0])
        span = np.minimum(np.array([at_once / width, width]), across)
        wave_span = np.where(m_first, span, span[::-1])
        wave_share = np.minimum(wave_span / tiles, 1)
        in_wave = operand_bytes * wave_share
        wave_bytes = in_wave[0] + in_wave[1]
        # The operand that a band sweeps returns in the next band, and the other in the next wave.
        sweep_bytes = np.where(m_first, operand_bytes[0] + in_wave[1], operand_bytes[1] + in_wave[0])
        reuse_bytes = np.where(np.array([m_first, ~m_first]), sweep_bytes, wave_bytes)
        missed = np.minimum(np.maximum(reuse_bytes / (_L2_SHARED_FRACTION * self.gpu.l2_bytes) - 0.75, 0), 1)
        reads = operand_bytes + operand_bytes * missed * (1 / wave_share[::-1] - 1)
        dram_bytes = reads[0] + reads[1]

        real = np.minimum(sizes, self.tile)
        output_bytes = sizes[0] * sizes[1] * self.out_bytes
        bound_us = np.array(
            [
                sm_steps * self.step_us,
                sm_steps * self._row_load_us * (real[0] + real[1]),
                (l2_bytes + output_bytes) / self.gpu.l2_bytes_per_us,
                (dram_bytes + output_bytes) / self.gpu.dram_bytes_per_us,
                sm_steps * self._step_latency_us / resident,
            ]
        )
        store_us = real[0] * real[1] * self._store_us
        epilogue_us = store_us + (store_us + self._refill_us) * self._exposed * (waves - 1)
        # The units overlap, but not perfectly: the 4-norm is a little above the largest.
        squares = np.square(bound_us / bound_us[0])
        overlapped_us = bound_us[0] * np.sqrt(np.sqrt(np.square(squares).sum(axis=0)))
        return Estimate(
            tiles=tiles,
            padded_tiles=padded,
            size_fill=sizes / (padded * self.tile),
            k_steps=k_steps,
            k_parts=k_parts,
            blocks=blocks,
            exact_waves=exact_waves,
            waves=waves,
            sm_steps=sm_steps,
            wave_span=wave_span,
            wave_bytes=wave_bytes,
            l2_bytes=l2_bytes,
            dram_bytes=dram_bytes,
            bound_us=bound_us,
            epilogue_us=epilogue_us,
            us=self._fixed_us + _REDUCTION_STEP_US * k_parts + overlapped_us + epilogue_us,
        )

    def of_sizes(self, m: int, n: int, k: int) -> Estimate:
        return self(np.array([[m], [n]], dtype=np.float32), float(k))
