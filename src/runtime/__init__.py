"""PyTorch operators that select, build, cache and launch, and call torch where that is better."""

from ..gemm.errors import import_extra

import_extra("torch", "torch")

from .counter import Counts, counts, reset_counts  # noqa: E402
from .dispatch import configure, save_workload  # noqa: E402
from .functions import linear, matmul, scaled_mm  # noqa: E402
from .layers import accelerate, restore  # noqa: E402

__all__ = [
    "Counts",
    "accelerate",
    "configure",
    "counts",
    "linear",
    "matmul",
    "reset_counts",
    "restore",
    "save_workload",
    "scaled_mm",
]
