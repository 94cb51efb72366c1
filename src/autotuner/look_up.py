"""A registry's checked measurements, for the selector to prefer to the model's guesses."""

from pathlib import Path

from ..backends import BACKENDS
from ..backends.base import Config
from ..gemm.gpu import Gpu
from ..gemm.problem import Problem
from .records import OK, SCREEN
from .registry import Registry


class MeasuredPicks:
    def __init__(self, path: Path) -> None:
        self._registry = Registry(path)

    def __call__(self, problem: Problem, gpu: Gpu) -> list[tuple[Config, float]]:
        """Best first by the geometric mean of both styles. One that ever failed here is left out."""
        rows = self._registry.measurements(sizes=(problem.m, problem.n, problem.k))
        rows = rows[(rows["problem"] == problem) & (rows["gpu"] == gpu.name)]
        failed = set(rows.loc[rows["status"] != OK, "config"])
        timed = rows[rows["spaced_us"].notna() & ~rows["protocol"].str.startswith(SCREEN.kind)]
        ordered = timed.iloc[(timed["us"] * timed["spaced_us"]).argsort()].drop_duplicates("config")
        return [
            (config, us)
            for config, us in zip(ordered["config"], ordered["us"], strict=True)
            if config.backend in BACKENDS and config not in failed
        ]
