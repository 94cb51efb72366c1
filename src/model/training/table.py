"""The feature table: measurements with their features, ready for any trainer."""

import hashlib
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...backends import parse_config
from ...backends.base import Array
from ...backends.frames import read_table, write_table
from ...gemm.gpu import gpu_named
from ...gemm.problem import Problem
from ...gemm.routing import drawn_rows, routing_of
from ..catalogue import Setting
from ..features.candidates import Candidates
from ..features.estimates import ESTIMATE_VERSION
from ..features.extractor import FEATURES, Extractor, Features
from ..features.sizes import Sizes, sizes_of, stacked
from ..predictor import corrects_estimate
from ..rankers.base import Examples

# A rough timing is one launch between two events, with nothing to overlap. This is how much longer that
# takes than a launch in each style.
_ROUGH_EXCESS_US = (3.5, 1.7)


def _routed_problems(table: pd.DataFrame) -> tuple[Array, Any]:
    """Codes, each twice that of the row's problem plus 1 if its routing was skewed; and the problems."""
    codes, problems = pd.factorize(table["problem"])
    return 2 * codes + (table["skewed"].to_numpy(bool) if "skewed" in table else 0), problems


def _as_measured(problem: Problem, skewed: bool) -> Sizes:
    return sizes_of(problem, routing_of(drawn_rows(problem, skewed)) if problem.experts > 1 else None)


def problem_numbers(table: pd.DataFrame) -> Array:
    """For each row, a number for its problem, routing and GPU, in the order of their first rows."""
    gpus, names = pd.factorize(table["gpu"])
    return pd.factorize(_routed_problems(table)[0] * len(names) + gpus)[0]


def settings_in(table: pd.DataFrame) -> dict[Setting, Array]:
    """The rows of each GPU and family."""
    codes, problems = pd.factorize(table["problem"])
    family_codes, families = pd.factorize(pd.Series([problem.family for problem in problems]))
    gpu_codes, gpus = pd.factorize(table["gpu"])
    numbers = gpu_codes * len(families) + family_codes[codes]
    settings = [Setting(*each) for each in product(gpus, families)]
    return {settings[number]: np.flatnonzero(numbers == number) for number in pd.unique(numbers)}


def add_features(timings: pd.DataFrame) -> pd.DataFrame:
    """`timings` has problem, config, gpu, us, spaced_us, cublas_us, split and maybe skewed.

    A failure has no `us`.
    """
    timings = timings.reset_index(drop=True)
    values = np.empty((len(timings), len(FEATURES)), dtype=np.float32)
    for (gpu, family), rows in settings_in(timings).items():
        routed, problems = _routed_problems(timings.iloc[rows])
        problem_codes, cases = pd.factorize(routed)
        config_codes, configs = pd.factorize(timings["config"].iloc[rows])
        extractor = Extractor(Candidates(list(configs)).hardware(family), gpu_named(gpu), family)
        sizes = stacked([_as_measured(problems[case // 2], bool(case % 2)) for case in cases]).take(
            problem_codes
        )
        values[rows] = extractor(sizes, config_codes).matrix.T
    return pd.concat([timings, pd.DataFrame(values, columns=[f"x_{name}" for name in FEATURES])], axis=1)


def write_features(table: pd.DataFrame, path: Path) -> None:
    write_table(table, path, "features", features=FEATURES, estimate_version=ESTIMATE_VERSION)


def read_features(path: Path) -> pd.DataFrame:
    """A table from another release has its features computed again, from its problems and kernels."""
    table, header = read_table(path, "features", parse_config)
    if (tuple(header["features"]), header.get("estimate_version")) == (FEATURES, ESTIMATE_VERSION):
        return table
    timings = table.drop(columns=[f"x_{name}" for name in header["features"]])
    return add_features(timings.assign(gpu=header["gpu"]) if "gpu" in header else timings)


def timed_rows(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that have a time, with those of one problem side by side and numbered in `group`."""
    timed = table[table["us"].notna()]
    return timed.assign(group=problem_numbers(timed)).sort_values("group", kind="stable")


def features_in(table: pd.DataFrame, names: tuple[str, ...] = FEATURES) -> Features:
    estimate = table["x_log_estimate_us" if "log_estimate_us" in names else "x_log_library_us"].to_numpy()
    matrix = table[[f"x_{name}" for name in names]].to_numpy(np.float32).T
    return Features(names, matrix, estimate * corrects_estimate(names))


def to_examples(timed: pd.DataFrame, features: tuple[str, ...] = FEATURES) -> Examples:
    rough = (timed["launches"] == 1).to_numpy(bool)
    us = timed[["us", "spaced_us"]].to_numpy(float, copy=True)
    us[rough] = np.maximum(us[rough, :1] - _ROUGH_EXCESS_US, us[rough, :1] / 2)
    us[:, 1] = np.where(np.isnan(us[:, 1]), us[:, 0] + np.subtract(*_ROUGH_EXCESS_US), us[:, 1])
    _, matrix, log_estimate, _ = features_in(timed, features)
    trust = np.where(rough, 0.4, 1.0)
    rows = Examples(
        np.ascontiguousarray(matrix.T), log_estimate, np.log(us), timed["group"].to_numpy(), trust
    )
    # Errors matter among the fastest kernels. The slow ones need only stay known as slow.
    return replace(rows, weight=trust * (0.12 + np.exp(-rows.excess.min(axis=1) / 0.15)))


def data_hash(examples: Examples) -> str:
    """Of the times and their grouping, rounded so that it does not depend on the machine."""
    return hashlib.sha256(
        np.round(np.exp(examples.log_us), 3).tobytes() + examples.group.tobytes()
    ).hexdigest()[:16]
