"""The kernels that CUTLASS's own library has, which its profiler can run."""

from .cutlass.profiler import profiler_row, stock_configs

STOCK_BACKEND = "cutlass"

__all__ = ["STOCK_BACKEND", "profiler_row", "stock_configs"]
