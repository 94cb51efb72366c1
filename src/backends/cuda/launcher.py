"""From a call to the kernel's grid and parameters. standalone.cu.jinja does the same in C++."""

from collections.abc import Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from ...gemm.dtype import STORAGE
from ...gemm.operands import slots
from ...gemm.problem import Family
from ..base import band_rows
from ..cubin import Launch, cubin_kernel, matrices, sm_budget
from ..launch import Call, Kernel, suits_family
from .config import CudaConfig
from .maps import loads, store_maps
from .parameters import BLOCK_SCALE_STEPS, divisor, parameters
from .problems import size_steps
from .resources import MOST_EXPERTS, layout_of
from .workspace import MOST_SMS, cut_last_wave, first_launch, lay_out

_PASSED_ON = (
    *("a", "d", "ldd", "k", "alpha", "beta", "epsilon"),
    *("a_rows", "zeros", "gamma", "weighted", "squares", "next_b"),
)


@lru_cache(maxsize=4096)
def tile_order(
    rows: int, columns: int, row_bytes: int, cluster_rows: int, cluster_columns: int
) -> Mapping[str, Any]:
    """The parameters with which the scheduler walks over one product of a batch."""
    counts, divides_rows = (-(-rows // cluster_rows), -(-columns // cluster_columns)), rows <= columns
    across, along = counts if divides_rows else counts[::-1]
    widest = band_rows(row_bytes) // (cluster_rows if divides_rows else cluster_columns)
    width = -(-across // -(-across // widest))
    last_band = (across - 1) // width
    return {
        "matrix_tiles": across * along,
        "bands_divide_rows": divides_rows,
        "last_band": last_band,
        "band_tiles": divisor(width * along),
        "band_width": divisor(width),
        "last_band_width": divisor(across - last_band * width),
    }


def _block_scale_steps(call: Call) -> tuple[int, ...]:
    depth = -(-call.k // 128)
    of_a, of_b = tuple(call.scale_a_strides), tuple(call.scale_b_strides)
    packed = depth, 1, depth * -(-call.n // 128)
    return (of_a if any(of_a) else packed[:2]) + (of_b if any(of_b) else packed)


def alignments(c: CudaConfig, family: Family) -> dict[str, int]:
    """In bytes, of all operands but A, B and D. Those that are read value by value need only a value's."""
    in_pieces = {"zeros", "weighted", *("bias", "c") * (not c.any_alignment)}
    in_pieces |= {*["scale_b"] * family.unpacks_b, *["scale_a"] * (family.scaling == "rms")}
    return {
        slot.name: 16 if slot.name in in_pieces else STORAGE[slot.dtype].bits // 8
        for slot in slots(family)
        if slot.role not in ("factor", "output")
    }


def _takes(c: CudaConfig, family: Family, call: Call) -> bool:
    """All but the alignment of A, B and D."""
    if not suits_family(call, family):
        return False
    n_step, k_step = size_steps(family)
    misaligned = (getattr(call, name) % step for name, step in alignments(c, family).items())
    counts = (
        *_block_scale_steps(call),
        call.a_lines,
        call.lda * family.in_bytes * family.gather,
        call.next_bytes,
    )
    return (
        not (call.n % n_step or call.k % k_step or any(misaligned))
        and all(0 <= count < 2**31 for count in counts)
        and (not family.grouped or 2 <= call.experts <= MOST_EXPERTS)
        # Scales and experts are laid out for one matrix.
        and not (call.up and (family.scaling not in (None, "rms") or family.grouped or family.unpacks_b))
    )


def _schedule(
    c: CudaConfig, family: Family, call: Call, rows: int, columns: int
) -> tuple[int, dict[str, Any]]:
    """The clusters to launch, and the scheduler's parameters."""
    sides, k_steps = (c.tile_m * c.cluster_m, c.tile_n * c.cluster_n), -(-call.k // c.tile_k)
    values = {**tile_order(rows, columns, call.k * family.in_bytes, *sides), "k_steps": k_steps}
    values["cluster_tiles"] = values["matrix_tiles"] * call.batch
    if family.grouped:  # at most: each expert has one row in its last tile
        along_m, along_n = sides[:: -1 if c.swap_ab else 1]
        active, across = min(call.experts, call.m), -(-call.n // along_n)
        values["cluster_tiles"] = (active + (call.m - active) // along_m) * across
        values |= {"offsets": call.offsets, "experts": call.experts, "tiles_along_n": divisor(across)}
    if c.schedule == "plain":
        return values["cluster_tiles"], values
    clusters = max(min(sm_budget(call), MOST_SMS) // (c.cluster_m * c.cluster_n), 1)
    if c.stream_k:
        values |= cut_last_wave(call, values["cluster_tiles"], clusters, k_steps)
    return min(values["cluster_tiles"], clusters), values


def plan(c: CudaConfig, family: Family, call: Call) -> Launch | None:
    if not _takes(c, family, call):
        return None
    workspace, d = lay_out(c, family, call), matrices(call, family)[2]
    if not (workspace.is_readable and (c.any_alignment or d.is_aligned)):
        return None
    (a, b), to_up = workspace.factors, 0
    if family.fusion.is_gated:
        to_up = call.up - b.address if call.up else b.lines // 2 * b.pitch * b.value_bytes
        if to_up % 16 or not 0 < abs(to_up) < 2**40:
            return None
        b = b._replace(address=b.address + min(to_up, 0))
    order = -1 if c.swap_ab else 1
    rows, columns = (call.m, call.n)[::order]
    clusters, values = _schedule(c, family, call, rows, columns)
    blocks = clusters * (cluster := c.cluster_m * c.cluster_n * c.split_k)
    if blocks > (call.sm_count or 2**31 - 1) or max(values["cluster_tiles"], workspace.squares) >= 2**30:
        return None
    of_a, of_b = loads(c, family, a, not c.swap_ab), loads(c, family, b, c.swap_ab, abs(to_up))
    scales = [call.scale_a or 0, 0 if family.unpacks_b else call.scale_b or 0]
    addend = (call.c if family.has_residual else call.bias if family.has_bias else 0) or 0
    outputs = (d, d._replace(address=addend))[: 1 + family.has_residual]
    values |= {name: getattr(call, name) or 0 for name in _PASSED_ON}
    values |= zip(BLOCK_SCALE_STEPS, _block_scale_steps(call), strict=True)
    values |= zip(("row_operand", "column_operand"), (of_a.map, of_b.map)[::order], strict=True)
    values |= zip(("row_scales", "column_scales"), scales[::order], strict=True)
    values |= {
        "stage_load_bytes": of_a.stage_bytes + of_b.stage_bytes,
        "early_launch": call.arguments[0],
        "early_b": call.arguments[1] and not workspace.copies[1],
        "addend": addend,
        "rows": rows,
        "columns": columns,
        "output": b"".join(store_maps(c, family, each) for each in outputs),
        "aligned_d": d.is_aligned,
        "up_first": to_up < 0,
        "a_pitch_bytes": a.pitch * a.value_bytes,
        "a_lines": call.a_lines or call.m,
        "group_scales": call.scale_b,
        "next_lines": call.next_bytes // 128 if call.next_b else 0,
    }
    packed = parameters(c.kernel, family).pack(values)
    first = first_launch(call, workspace, values.get("arrivals", 0))
    return Launch((blocks, 1, 1), layout_of(c, family)["threads"], [packed], cluster, True, first)


def workspace_bytes(config: CudaConfig, family: Family, call: Call) -> int:
    return lay_out(config, family, call).bytes if config.may_prepare else 0


@cache
def load(cubin: Path, symbol: str, config: CudaConfig, family: Family) -> Kernel:
    planner, smem_bytes = partial(plan, config, family), layout_of(config, family)["smem_bytes"]
    return cubin_kernel(
        cubin, f"{symbol}_entry", smem_bytes, planner, partial(workspace_bytes, config, family)
    )
