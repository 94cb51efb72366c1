"""One configuration of the CUDA Tile kernel."""

from dataclasses import dataclass, field

from ..columns import ConfigForm


@dataclass(frozen=True, slots=True, kw_only=True)
class TileConfig:
    backend: str = field(default="tile", init=False)
    tile_m: int  # of the whole cluster, whose blocks divide it between them
    tile_n: int
    tile_k: int
    cluster_m: int = 1
    occupancy: int = 1  # blocks on each SM; the compiler fits its stages and registers to this
    swap_ab: bool = False

    @property
    def name(self) -> str:
        shape = f"{self.tile_m}x{self.tile_n}x{self.tile_k}"
        return f"tile_{shape}_c{self.cluster_m}_o{self.occupancy}" + "_swap" * self.swap_ab

    @property
    def kernel(self) -> "TileConfig":
        return self

    @property
    def launch_arguments(self) -> tuple[int, ...]:
        return ()


FORM = ConfigForm(TileConfig, {})
