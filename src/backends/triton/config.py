"""One configuration of the Triton kernels."""

from dataclasses import dataclass, field

from ..columns import ConfigForm

CHOICES = {"schedule": ("masked", "persistent", "looped")}
MASKED, PERSISTENT, LOOPED = range(3)


@dataclass(frozen=True, slots=True, kw_only=True)
class TritonConfig:
    backend: str = field(default="triton", init=False)
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    warps: int = 4
    schedule: str = "masked"
    # Promises that rows start and end on 16 bytes. Without one, values are moved one at a time.
    aligned_inputs: bool = True
    aligned_output: bool = True

    @property
    def name(self) -> str:
        parts = (
            f"triton_{self.tile_m}x{self.tile_n}x{self.tile_k}_s{self.stages}_w{self.warps}_{self.schedule}",
            not self.aligned_inputs and "anyin",
            not self.aligned_output and "anyout",
        )
        return "_".join(part for part in parts if part)

    @property
    def function(self) -> str:
        """In kernels.py."""
        return "persistent" if self.schedule == "persistent" else "masked"

    @property
    def kernel(self) -> "TritonConfig":
        return self

    @property
    def launch_arguments(self) -> tuple[int, ...]:
        return ()


FORM = ConfigForm(TritonConfig, CHOICES)
