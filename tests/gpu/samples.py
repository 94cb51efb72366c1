"""Kernels that between them take every path of each back end."""

import pytest

from gemmpick.backends.cuda.config import CudaConfig
from gemmpick.backends.cutlass.config import CutlassConfig
from gemmpick.backends.tile.config import TileConfig
from gemmpick.backends.triton.config import TritonConfig


def each(configs):
    return pytest.mark.parametrize("config", configs, ids=lambda config: config.name)


def cuda(m, n, k, stages, **fields):
    return CudaConfig(tile_m=m, tile_n=n, tile_k=k, stages=stages, early_launch=True, **fields)


STAGED = {"epilogue_schedule": "tma"}
CUDA = [
    cuda(64, 8, 128, 5, swap_ab=True, split_k=3),
    cuda(64, 40, 64, 4),
    cuda(128, 136, 64, 4, cluster_m=2, cluster_n=2, split_k=4),
    cuda(64, 104, 64, 6, cluster_m=4, cluster_n=2, **STAGED),
    cuda(192, 80, 64, 4, cluster_n=4, swap_ab=True, **STAGED),
    cuda(64, 176, 64, 5, cluster_m=2, schedule="pingpong", swap_ab=True, **STAGED),
    cuda(256, 208, 64, 3, cluster_n=2, schedule="cooperative", **STAGED),
]
ANY = TritonConfig(tile_m=64, tile_n=32, tile_k=64, stages=2, aligned_inputs=False, aligned_output=False)
TRITON = [
    TritonConfig(tile_m=16, tile_n=64, tile_k=128, stages=6),
    TritonConfig(tile_m=128, tile_n=128, tile_k=64, stages=3, warps=8, aligned_output=False),
    TritonConfig(tile_m=64, tile_n=32, tile_k=128, stages=8, schedule="persistent"),
    TritonConfig(tile_m=128, tile_n=256, tile_k=64, stages=3, warps=8, schedule="persistent"),
    ANY,
]
TILE = [
    TileConfig(tile_m=64, tile_n=16, tile_k=128, occupancy=2, swap_ab=True),
    TileConfig(tile_m=128, tile_n=128, tile_k=64, occupancy=2),
    TileConfig(tile_m=256, tile_n=256, tile_k=64, cluster_m=2),
]
PLAIN = CutlassConfig(tile_m=64, tile_n=32, tile_k=128, stages=4, schedule="plain", swap_ab=True)
PINGPONG = CutlassConfig(tile_m=64, tile_n=64, tile_k=128, cluster_m=2, stages=6, schedule="pingpong")
STREAM_K = CutlassConfig(
    tile_m=128, tile_n=64, tile_k=128, stages=4, schedule="cooperative", tile_scheduler="stream_k"
)
