"""Enumerates the valid configurations, as columns."""

from dataclasses import replace

import numpy as np

from ...gemm.gpu import MAX_SMEM_PER_BLOCK, SMEM_PER_SM, SMEM_RESERVED_PER_BLOCK
from ...gemm.problem import Family
from ..base import Array, Columns, take
from ..columns import cross, every_depth
from .config import CHOICES, FORM, PINGPONG, PLAIN, TMA, CudaConfig
from .problems import is_plain
from .resources import layout_of, max_stages
from .validity import CLUSTER_SIDES, DEPTH_BYTES, PORTABLE_CLUSTER, TILE_M, TILE_N, valid


def kernels(family: Family) -> Columns:
    axes = {
        "tile_n": TILE_N,
        "tile_k": [depth // family.in_bytes for depth in DEPTH_BYTES],
        "cluster_m": CLUSTER_SIDES,
        "cluster_n": CLUSTER_SIDES,
        "split_k": range(1, PORTABLE_CLUSTER + 1),
        **{name: range(len(values)) for name, values in CHOICES.items()},
        "swap_ab": (0, 1),
        "copy_a": range(1 + (family.layout[0] == "N")),
        "any_alignment": (0,),
        "stream_k": (0,),
        "stages": (2,),
        "early_launch": (0,),
        "early_b": (0,),
    }
    shallow = cross({"tile_m": np.array(TILE_M)}, axes)
    shallow = take(shallow, valid(shallow, family))
    if is_plain(family):
        shallow = cross(shallow, {"any_alignment": (0, 1), "stream_k": (0, 1)})
        shallow = take(shallow, valid(shallow, family))
    return every_depth(shallow, max_stages(shallow, family))


def launches(columns: Columns, _: Family) -> Columns:
    return cross(columns, {"early_launch": (0, 1), "early_b": (0, 1)})


def carry_over(config: CudaConfig, source: Family, target: Family, _sm_count: int) -> list[CudaConfig]:
    """A stage keeps its bytes, and there are as many as the new family leaves room for."""
    tile_k = config.tile_k * source.in_bytes // target.in_bytes
    config = replace(config, tile_k=tile_k)
    if target.out_bytes == 4 or target.fusion.side_outputs:
        config = replace(config, epilogue_schedule="no_smem")
    if target.unpacks_b and not source.unpacks_b and config.tile_n <= 64:
        config = replace(config, tile_k=min(2 * tile_k, max(DEPTH_BYTES) // 2), swap_ab=True)
    if target.gather:
        config = replace(config, cluster_m=1, cluster_n=1)
    grows = target.has_residual or not is_plain(target)
    if grows and layout_of(config.kernel, target)["smem_bytes"] > MAX_SMEM_PER_BLOCK:
        config = replace(config, stages=int(max_stages(FORM.to_columns([config]), target)[0]))
    if source.layout[0] == target.layout[0]:
        return [config]
    return [replace(config, copy_a=copy_a) for copy_a in (False, True)[: 1 + (target.layout[0] == "N")]]


def padded(config: CudaConfig) -> CudaConfig:
    return replace(config, any_alignment=True)


def promising(c: Columns, family: Family) -> Array:
    tile_m, tile_n, stages = c["tile_m"], c["tile_n"], c["stages"]
    tile_k = c["tile_k"] * family.in_bytes // 2  # in 16-bit values
    area, sharers, plain = tile_m * tile_n, c["cluster_m"] * c["cluster_n"], c["schedule"] == PLAIN
    # With half an SM's memory, the next kernel can start beside this one.
    limits = MAX_SMEM_PER_BLOCK, SMEM_PER_SM // 2 - SMEM_RESERVED_PER_BLOCK
    deep, paired = ((stages == max_stages(c, family, limit)) & (stages >= 3) for limit in limits)
    # A narrow tile has little work per stage, and makes up for it with depth in K.
    suits_depth = tile_k == np.where(tile_m + tile_n <= 128, 128, 64)
    if family.unpacks_b:
        suits_depth = (tile_k == np.where(tile_n <= 64, 256, 64)) | (tile_k == 128)
        # Unpacking takes the time of two or three warpgroups on each SM, so several blocks may share one.
        paired |= (stages == max_stages(c, family, SMEM_PER_SM // 3 - SMEM_RESERVED_PER_BLOCK)) & (
            stages >= 3
        )
    can_stage = family.out_bytes == 2 and not family.fusion.side_outputs
    stages_output = can_stage & (c["split_k"] == 1) & (tile_n > 32)
    if family.has_residual:
        stages_output &= (c["any_alignment"] | c["stream_k"]) == 0
    return (
        (deep | (paired & plain))
        & suits_depth
        & ((c["stream_k"] == 0) | (area >= 128 * 128))
        & ((tile_n <= 64) | (tile_n % 16 == 0))
        & ((tile_m <= 128) | (tile_n >= (32 if family.unpacks_b else 96)))
        & (c["swap_ab"] | (tile_n >= 64)).astype(bool)
        # Multicast and persistence pay once a tile is large enough to strain L2.
        & np.select(
            [area <= 64 * 64, (area >= 128 * 192) & is_plain(family)],
            [sharers == 1, sharers == 2],
            sharers <= 2,
        )
        & (plain | (area >= 128 * np.where(c["schedule"] == PINGPONG, 64, 128)))
        & np.isin(c["split_k"], (1, 2, 4, 8))
        & ((c["epilogue_schedule"] == TMA) == stages_output)
    )
