"""One CUTLASS configuration, and many as columns."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ...gemm.errors import InputError
from ...gemm.values import boolean, choice, integer, reject_unknown
from ..base import Columns

CHOICES = {
    "schedule": ("plain", "pingpong", "cooperative"),
    "epilogue_schedule": ("tma", "no_smem"),
    "tile_scheduler": ("default", "stream_k"),
    "raster": ("heuristic", "along_m", "along_n"),
}
PLAIN, PINGPONG, COOPERATIVE = range(3)
TMA, NO_SMEM = range(2)
DEFAULT, STREAM_K = range(2)
HEURISTIC, ALONG_M, ALONG_N = range(3)

_FLAGS = ("swap_ab", "early_launch")
# Far above anything valid, and low enough that sizes in bytes stay within 64 bits.
_LARGEST_VALUE = 65_536


@dataclass(frozen=True, slots=True, kw_only=True)
class CutlassConfig:
    backend: str = field(default="cutlass", init=False)
    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int = 1
    cluster_n: int = 1
    stages: int
    schedule: str
    epilogue_schedule: str = "tma"
    tile_scheduler: str = "default"
    swap_ab: bool = False
    raster: str = "heuristic"
    swizzle: int = 1
    split_k: int = 1
    early_launch: bool = False

    @property
    def name(self) -> str:
        parts = (
            f"cutlass_{self.tile_m}x{self.tile_n}x{self.tile_k}_{self.cluster_m}x{self.cluster_n}",
            f"s{self.stages}_{self.schedule}_{self.epilogue_schedule}",
            self.tile_scheduler == "stream_k" and "stream_k",
            self.swap_ab and "swap",
            self.raster != "heuristic" and self.raster,
            self.swizzle != 1 and f"swizzle{self.swizzle}",
            self.split_k != 1 and f"split{self.split_k}",
            self.early_launch and "early",
        )
        return "_".join(part for part in parts if part)

    @property
    def kernel(self) -> "CutlassConfig":
        return _with_default_launch(self)

    @property
    def launch_arguments(self) -> tuple[int, ...]:
        """In the order of LaunchArgument in kernel.cuh."""
        return CHOICES["raster"].index(self.raster), self.swizzle, self.split_k, int(self.early_launch)


@lru_cache(maxsize=2**16)  # a sweep asks for each of its rows
def _with_default_launch(config: CutlassConfig) -> CutlassConfig:
    return replace(config, raster="heuristic", swizzle=1, split_k=1, early_launch=False)


_FIELDS = [entry for entry in fields(CutlassConfig) if entry.init]
FIELD_NAMES = tuple(entry.name for entry in _FIELDS)


def parse(given: Mapping[str, Any]) -> CutlassConfig:
    """Checks names and types. Whether the values make a kernel is for validity.py to say."""
    reject_unknown(given, ("backend", *FIELD_NAMES))
    values: dict[str, Any] = {}
    for entry in _FIELDS:
        name, value = entry.name, given.get(entry.name, entry.default)
        if value is MISSING:
            raise InputError(name, "is required")
        if name in CHOICES:
            values[name] = choice(name, value, CHOICES[name])
        elif name in _FLAGS:
            values[name] = boolean(name, value)
        else:
            values[name] = integer(name, value, high=_LARGEST_VALUE)
    return CutlassConfig(**values)


def to_columns(configs: Sequence[CutlassConfig]) -> Columns:
    columns = {}
    for name in FIELD_NAMES:
        values = [getattr(config, name) for config in configs]
        if name in CHOICES:
            values = [CHOICES[name].index(value) for value in values]
        columns[name] = np.array(values, dtype=np.int64)
    return columns


def from_columns(columns: Columns) -> list[CutlassConfig]:
    def decode(name: str) -> list[Any]:
        if name in CHOICES:
            return [CHOICES[name][code] for code in columns[name]]
        return columns[name].astype(bool if name in _FLAGS else int).tolist()

    rows = zip(*map(decode, FIELD_NAMES), strict=True)
    return [CutlassConfig(**dict(zip(FIELD_NAMES, row, strict=True))) for row in rows]
