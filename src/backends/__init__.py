"""The kernel families. Adding one takes a folder and a line in BACKENDS."""

from collections.abc import Mapping
from typing import Any

from ..gemm.problem import Problem
from ..gemm.request import BACKEND_NAMES
from ..gemm.values import choice
from .base import Backend, Config
from .cuda import CUDA
from .cutlass import CUTLASS
from .tile import TILE
from .triton import TRITON

BACKENDS: dict[str, Backend] = {"cutlass": CUTLASS, "cuda": CUDA, "triton": TRITON, "tile": TILE}
DEFAULT_BACKEND = "cutlass"


def backend_named(name: object, field: str = "backend") -> Backend:
    return BACKENDS[choice(field, name, BACKEND_NAMES)]


def parse_config(given: Mapping[str, Any]) -> Config:
    return backend_named(given.get("backend", DEFAULT_BACKEND)).parse(given)


def emit_source(config: Config, problem: Problem, file_name: str) -> str:
    return BACKENDS[config.backend].emit(config, problem, file_name)
