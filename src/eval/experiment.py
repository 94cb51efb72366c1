"""An experiment's folder: what each method proposed, a registry while it runs, and the results."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ..backends.frames import read_table, write_table
from ..baselines import parse_contender
from ..gemm.errors import GemmpickError

CUBLAS, NVMMH = "cublaslt", "nvmmh"
ORACLE = "oracle"  # not a method: candidates that are timed only to find each problem's best
MAX_BUDGET = 8


@dataclass(frozen=True)
class Experiment:
    folder: Path

    @property
    def registry(self) -> Path:
        return self.folder / "registry.db"

    @property
    def results(self) -> Path:
        return self.folder / "measurements.parquet"

    @property
    def earlier_screen(self) -> Path:
        """Timings from another run's screen. Its items are not screened again."""
        return self.folder / "earlier_screen.parquet"

    def write_proposals(self, proposals: pd.DataFrame, **facts: Any) -> None:
        """A row has problem, config, method, predicted_us, and the smallest `budget` at which it is tried."""
        if self.registry.exists() or self.results.exists():
            raise GemmpickError(
                f"{self.folder} has been run, so its proposals are fixed: choose another folder"
            )
        write_table(proposals, self.folder / "proposals.parquet", "proposals", **facts)

    def read_proposals(self) -> tuple[pd.DataFrame, dict[str, Any]]:
        if not (path := self.folder / "proposals.parquet").exists():
            raise GemmpickError(f"{self.folder} has no proposals: run `gemmpick eval propose` first")
        return read_table(path, "proposals", parse_contender)
