"""One CUTLASS configuration."""

from dataclasses import dataclass, field, replace
from functools import lru_cache

from ..columns import ConfigForm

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


FORM = ConfigForm(CutlassConfig, CHOICES)
