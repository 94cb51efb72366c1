"""cuBLASLt and nvMatmulHeuristics, as contenders."""

from collections.abc import Mapping
from typing import Any

from ..backends import BACKENDS
from ..backends.base import Builder, Config
from .cublaslt import CUBLASLT

BUILDERS: dict[str, Builder] = {**BACKENDS, "cublaslt": CUBLASLT}


def parse_contender(fields: Mapping[str, Any]) -> Config:
    return BUILDERS[fields["backend"]].parse(fields)
