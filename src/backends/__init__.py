"""The kernel families. Adding one takes a folder and a line in BACKENDS."""

from collections.abc import Mapping
from typing import Any

from ..gemm.errors import InputError
from ..gemm.request import BACKEND_NAMES
from ..gemm.values import choice
from .base import Backend, Config
from .cutlass import CUTLASS

BACKENDS: dict[str, Backend] = {"cutlass": CUTLASS}
DEFAULT_BACKEND = "cutlass"


def backend_named(name: object, field: str = "backend") -> Backend:
    known = choice(field, name, BACKEND_NAMES)
    if known not in BACKENDS:
        raise InputError(field, f"{known} is not supported yet; use {', '.join(BACKENDS)}")
    return BACKENDS[known]


def parse_config(given: Mapping[str, Any]) -> Config:
    return backend_named(given.get("backend", DEFAULT_BACKEND)).parse(given)
