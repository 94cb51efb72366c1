"""From a call to a Triton kernel's grid and parameters."""

import struct
from functools import cache, partial
from pathlib import Path
from typing import Any

from ...gemm.problem import Family
from ..base import band_rows
from ..cubin import Launch, cubin_kernel, sm_budget, tensor_map
from ..launch import Call, Kernel, is_plain_product
from ..scripted import launch_facts
from .config import TritonConfig

_pointer, _int32 = struct.Struct("Q").pack, struct.Struct("i").pack


def plan(c: TritonConfig, family: Family, maps: Any, call: Call) -> Launch | None:
    m, n, k = call.m, call.n, call.k
    # Each operand's address, pitch, and sizes with the contiguous one first.
    operands = (
        (call.a, call.lda, (k, m) if family.layout[0] == "T" else (m, k)),
        (call.b, call.ldb, (n, k) if family.layout[1] == "T" else (k, n)),
        (call.d, call.ldd, (n, m)),
    )
    promises = c.aligned_inputs, c.aligned_inputs, c.aligned_output
    broken = any(
        p and (at % 16 or (pitch | size[0]) % 8)
        for p, (at, pitch, size) in zip(promises, operands, strict=True)
    )
    blocks = -(-m // c.tile_m) * -(-n // c.tile_n)
    if broken or not is_plain_product(call, family) or blocks >= 2**30:
        return None
    shared = [_pointer(call.bias or 0), *map(_int32, (m, n, k, band_rows(k)))]
    if c.schedule == "masked":
        parameters = [*(_pointer(at) for at, _, _ in operands), *shared, *(_int32(p) for _, p, _ in operands)]
    else:
        parameters, blocks = [], min(blocks, sm_budget(call))
        # Triton passes a descriptor as the map, then its sizes and its strides.
        for (at, pitch, size), (box, swizzle) in zip(operands, maps, strict=True):
            parameters.append(tensor_map(at, size, pitch, tuple(box), swizzle))
            parameters += [*map(_int32, size[::-1]), _pointer(pitch), _pointer(1)]
        parameters += shared
    scratch = [_pointer(0)] * 2  # which every Triton kernel takes last, and these do not use
    return Launch((blocks, 1, 1), 32 * c.warps, parameters + scratch, dependent=True)


@cache
def load(cubin: Path, _symbol: str, config: TritonConfig, family: Family) -> Kernel:
    facts = launch_facts(cubin)
    return cubin_kernel(
        cubin, config.schedule, facts["smem_bytes"], partial(plan, config, family, facts["maps"])
    )
