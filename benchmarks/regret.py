"""A model's regret on stored timings.

score [MODEL]  prints it, with no GPU
plan DB        plans such timings for the quantised and grouped families; `gemmpick schedule` takes them
store DB       puts those in datasets/, in place of the old ones

On each problem, the ranker picks among the kernels that were timed. Regret is 1 - best time / the pick's.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from settings import FAMILY_DATA, request_of
from training_round import FAST, add_plan, picks

from gemmpick.api import load_selector
from gemmpick.autotuner.records import SWEEP
from gemmpick.autotuner.registry.datasets import DATASETS, export_table, read_measurements
from gemmpick.backends import can_take
from gemmpick.gemm.gpu import H100_SXM
from gemmpick.model.sizing import problem_in
from gemmpick.model.store import load_model
from gemmpick.model.training.table import timed_rows
from gemmpick.model.training.train import assess
from gemmpick.planning.exploring import Explorer
from gemmpick.planning.shape_files import read_problems
from gemmpick.workflows.featurise import feature_table

FAMILIES = [
    "tt",
    "nn",
    "nt",
    "fp8",
    "fp8_fast",
    "fp32",
    "bias",
    "bias_gelu",
    "residual",
    "batched",
    "sm116",
    "h200",
]
# Each family's suite, and the step between the problems that it takes of those.
SERVED = {
    "block": ("dense", 1),
    "block_swiglu": ("dense", 5),
    "experts": ("experts/grouped", 1),
    "experts_gate_up": ("experts/layers", 2),
    "experts_tt": ("experts/grouped", 4),
    "experts_row": ("experts/grouped", 4),
    "experts_block": ("experts/grouped", 1),
    "experts_block_gate_up": ("experts/layers", 2),
    "int4": ("dense", 1),
    "int4_zeros": ("dense", 5),
    "int4_g32": ("dense", 5),
    "int4_swiglu": ("dense", 5),
    "mxfp4": ("dense", 5),
    "experts_int4": ("experts/grouped", 1),
    "experts_int4_gate_up": ("experts/layers", 2),
    "experts_mxfp4": ("experts/gpt_oss", 1),
    "experts_mxfp4_gate_up": ("experts/gpt_oss", 2),
}
FAVOURITES, OTHERS = 5, 10  # on each problem: the model's, and from a pool that doubts the model
SHOWN = ["mean_regret", "within_5_percent", "worst_regret", "median_time_error"]

app = typer.Typer(help=__doc__)


def timings_of(name):
    return FAMILY_DATA / name / "eval/measurements.parquet"


def quality(predictor, folder):
    return assess(predictor, timed_rows(feature_table(read_measurements([folder]))[0]))


@app.command()
def plan(db: Path):
    selector = load_selector()
    for name, (suite, step) in SERVED.items():
        family, listed = request_of(name).problem.family, read_problems(DATASETS / f"suites/{suite}.csv")
        problems = [problem_in(family, p.m, p.n, p.k, p.experts, False) for p in listed[::step]]
        problems = [problem for problem in problems if can_take(FAST, problem)]
        explorer = Explorer(selector, H100_SXM, FAST, problems)
        others = explorer.plan(2 * OTHERS + len(problems), OTHERS, np.random.default_rng(0))
        favourites = picks(selector, problems, (FAST,), FAVOURITES)
        add_plan(db, name, {p: list(dict.fromkeys([*favourites[p], *others[p]])) for p in problems}, SWEEP)


@app.command()
def store(db: Path):
    for name, rows in read_measurements([db]).groupby("tag"):
        timings_of(name).parent.mkdir(exist_ok=True)
        export_table(rows, timings_of(name))


@app.command()
def score(model: Annotated[Path | None, typer.Argument()] = None):
    predictor = load_model(*filter(None, [model])).predictor
    rows = {name: quality(predictor, timings_of(name)) for name in FAMILIES}
    rows["mean of those"] = pd.DataFrame(rows).mean(axis=1)
    rows["plain, on the reference suite"] = quality(predictor, timings_of("plain"))
    rows["CUTLASS, on the held-out suite"] = quality(predictor, DATASETS / "eval/held_out")
    rows |= {name: quality(predictor, timings_of(name)) for name in SERVED}
    print(pd.DataFrame(rows).T[SHOWN].to_string(float_format="{:.2%}".format))


if __name__ == "__main__":
    app()
