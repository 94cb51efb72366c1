"""The source of one kernel: a script that compiles it, or a module with a launcher for a user to keep."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...gemm.problem import Family, Problem
from ..base import BAND_BYTES, BAND_ROWS, Source
from ..scripted import script_compiler
from ..templates import template
from .config import FORM, TileConfig
from .resources import worker_warps

_HERE = Path(__file__).parent
COMPILER = script_compiler("tile", "cuda-tile", "nvidia-cuda-tileiras")
_ELEMENTS = {"bf16": "bfloat16", "fp16": "float16"}


def tile_sides(config: TileConfig) -> tuple[int, int]:
    """Along the problem's M and N."""
    return (config.tile_n, config.tile_m) if config.swap_ab else (config.tile_m, config.tile_n)


def _facts(config: TileConfig) -> dict[str, Any]:
    warps = worker_warps(FORM.to_columns([config])).item()
    return {
        "kernel": (_HERE / "kernel.py").read_text(),
        "constants": (*tile_sides(config), config.tile_k, config.swap_ab),
        "options": {"num_ctas": config.cluster_m, "occupancy": config.occupancy, "num_worker_warps": warps},
    }


def translation_unit(configs: Sequence[TileConfig], family: Family) -> Source:
    (config,) = configs
    text = template(_HERE / "ahead.py.jinja").render(_facts(config), element=_ELEMENTS[family.dtype])
    return Source(COMPILER, text, (f"{config.name}_{family.name}",))


def emit(config: TileConfig, problem: Problem, _file_name: str, sm_count: int) -> str:
    return template(_HERE / "standalone.py.jinja").render(
        _facts(config),
        config=config,
        sm_count=sm_count,
        problem=problem,
        band_bytes=BAND_BYTES,
        band_rows=BAND_ROWS,
    )
