"""A list of configurations from any back ends, in the array forms that ranking needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..backends import BACKENDS
from ..backends.base import Array, Columns, Config, Hardware
from ..gemm.problem import Family, Problem


@dataclass(frozen=True)
class _Part:
    backend: str
    rows: Array
    columns: Columns


class Candidates:
    def __init__(self, configs: Sequence[Config]) -> None:
        self.configs = list(configs)
        names = np.array([config.backend for config in self.configs])
        self._parts = []
        for name in dict.fromkeys(names.tolist()):
            rows = np.flatnonzero(names == name)
            self._parts.append(
                _Part(name, rows, BACKENDS[name].to_columns([self.configs[row] for row in rows]))
            )

    def __len__(self) -> int:
        return len(self.configs)

    def hardware(self, family: Family) -> Hardware:
        joined = Hardware.join(
            [BACKENDS[part.backend].hardware(part.columns, family) for part in self._parts]
        )
        return joined.take(np.argsort(np.concatenate([part.rows for part in self._parts])))

    def rejections(self, problem: Problem) -> list[str]:
        reasons = np.empty(len(self), dtype=object)
        for part in self._parts:
            reasons[part.rows] = BACKENDS[part.backend].rejections(part.columns, problem)
        return list(reasons)

    def unfit(self, problem: Problem) -> Array | None:
        """The rows of valid configurations that cannot launch on the problem's sizes, if there are any."""
        rows = [
            part.rows[~fits]
            for part in self._parts
            if (fits := BACKENDS[part.backend].fits(part.columns, problem)) is not None
        ]
        return np.concatenate(rows) if rows else None
