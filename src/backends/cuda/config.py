"""One configuration of our own kernel."""

from dataclasses import dataclass, field, replace
from functools import lru_cache

from ..columns import ConfigForm

CHOICES = {"schedule": ("plain", "pingpong", "cooperative"), "epilogue_schedule": ("tma", "no_smem")}
PLAIN, PINGPONG, COOPERATIVE = range(3)
TMA, NO_SMEM = range(2)


@dataclass(frozen=True, slots=True, kw_only=True)
class CudaConfig:
    backend: str = field(default="cuda", init=False)
    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1
    stages: int
    schedule: str = "plain"
    epilogue_schedule: str = "no_smem"
    swap_ab: bool = False
    copy_a: bool = False
    any_alignment: bool = False
    stream_k: bool = False
    early_launch: bool = False
    early_b: bool = False

    @property
    def name(self) -> str:
        parts = (
            f"cuda_{self.tile_m}x{self.tile_n}x{self.tile_k}_{self.cluster_m}x{self.cluster_n}x{self.split_k}",
            f"s{self.stages}_{self.schedule}_{self.epilogue_schedule}",
            self.swap_ab and "swap",
            self.copy_a and "copy",
            self.any_alignment and "any",
            self.stream_k and "stream",
            self.early_launch and "early",
            self.early_b and "earlyb",
        )
        return "_".join(part for part in parts if part)

    @property
    def kernel(self) -> "CudaConfig":
        return _with_default_launch(self)

    @property
    def may_prepare(self) -> bool:
        """A first kernel may have to fill the workspace."""
        return self.copy_a or self.any_alignment or self.stream_k

    @property
    def launch_arguments(self) -> tuple[int, ...]:
        return int(self.early_launch), int(self.early_b)


@lru_cache(maxsize=2**16)  # a sweep asks for each of its rows
def _with_default_launch(config: CudaConfig) -> CudaConfig:
    return replace(config, early_launch=False, early_b=False)


FORM = ConfigForm(CudaConfig, CHOICES)
