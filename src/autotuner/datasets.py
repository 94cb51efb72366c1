"""Measurements as Parquet files, and the one reader of a registry, a file or the shipped data."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

from ..backends import parse_config
from ..backends.frames import gather, read_table, write_table
from ..baselines import parse_contender
from ..gemm.errors import GemmpickError
from ..gemm.gpu import H100_SXM
from .records import OK, SWEEP
from .registry import Registry

DATASETS = Path(__file__).resolve().parents[2] / "datasets"
REFERENCE_TIMINGS = DATASETS / "reference/h100_bf16_tn_timings.parquet"
REFERENCE_SUITE = DATASETS / "reference/h100_bf16_tn_baselines.csv"
TRAINING_DATA = DATASETS / "train"
EVALUATION_DATA = DATASETS / "eval"
_KEY = ["problem", "config", "gpu", "protocol"]


def write_measurements(table: pd.DataFrame, path: Path) -> None:
    # CUDA's events tick every 32 ns, so further digits are noise that would not compress.
    times = {name: table[name].astype(float).round(3) for name in ("us", "spaced_us", "anchor_us")}
    write_table(table.assign(**times), path, "measurements")


def read_timings(path: Path) -> pd.DataFrame:
    """One file of measurements, or of the reference timings, which have fewer columns."""
    if "source" not in pq.read_schema(path).names:
        return read_table(path, "measurements", parse_contender)[0]
    flat = pd.read_parquet(path)
    config_columns = flat.columns.drop(["source", "m", "n", "k", "smem_bytes", "us", "launches"])
    table = gather(flat, list(config_columns), parse_config)
    return table.assign(gpu=H100_SXM.name, protocol=SWEEP.version, status=OK, spaced_us=float("nan"))


def read_measurements(
    sources: Sequence[Path], tags: Sequence[str] = (), sizes: tuple[int, int, int] | None = None
) -> pd.DataFrame:
    """Rows from registries, Parquet files and folders of them. Of rows with one key, the first is kept."""
    filters: list[tuple[str, str, object]] = [("tag", "in", list(tags))] if tags else []
    filters += [(name, "==", size) for name, size in zip("mnk", sizes or (), strict=False)]
    parts = []
    for source in sources:
        if not source.exists():
            hint = ": the shipped measurements come with a checkout" if DATASETS in source.parents else ""
            raise GemmpickError(f"{source} does not exist{hint}")
        for path in sorted(source.glob("*.parquet")) if source.is_dir() else [source]:
            if path.suffix == ".parquet":
                parts.append(read_table(path, "measurements", parse_contender, filters or None)[0])
            else:
                with Registry(path) as registry:
                    parts.append(registry.measurements(tags, sizes))
    if not parts:
        raise GemmpickError(f"there are no Parquet files in {', '.join(map(str, sources))}")
    table = pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)
    return table.drop_duplicates(_KEY, ignore_index=True) if len(parts) > 1 else table
