"""The published speed-ups of single products.

measure DIR    picks, builds, checks and times everything; `--out datasets/eval` publishes it
propose DIR    does only the picking, which needs no GPU
table [DIR]    prints the figures, by default the published ones

`--listed FILE` adds the problems of a workload file, such as DeepBench's. They stay in DIR.
"""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from settings import SETTINGS, request_of

from gemmpick.api import load_selector
from gemmpick.autotuner.registry import Registry
from gemmpick.autotuner.registry.datasets import DATASETS, REFERENCE_SUITE
from gemmpick.autotuner.timing.devices import find_devices
from gemmpick.backends import BACKENDS, can_take
from gemmpick.backends.frames import configs_by_problem
from gemmpick.cli import evaluate
from gemmpick.eval.experiment import CUBLAS, MAX_BUDGET, Experiment
from gemmpick.eval.methods import standard_methods, tabulate
from gemmpick.eval.scores import score, summarise
from gemmpick.eval.stages import STYLES
from gemmpick.gemm.gpu import H100_SXM, gpu_named, parse_gpu
from gemmpick.gemm.problem import make_problem, resized
from gemmpick.gemm.request import Options, Request
from gemmpick.planning.shape_files import read_problems

PUBLISHED, HARD_SUITE = DATASETS / "eval", DATASETS / "suites/hard.csv"
# In the order of running. The last has the kernels that take longest to build.
EXPERIMENTS, LISTED = ("hard", "families", "sm116", "reference_constant_b", "reference"), "listed"
FAMILIES = [
    "tt",
    "nn",
    "nt",
    "fp8",
    "fp8_fast",
    "fp8_row_bias",
    "fp32",
    "bias",
    "bias_gelu",
    "residual",
    "batched",
]

app = typer.Typer(help=__doc__)


def reference(name, **changes):
    """The problems of the reference suite that a back end takes in that setting."""
    example, sizes = request_of(name).problem, pd.read_csv(REFERENCE_SUITE)[list("mnk")].to_numpy().tolist()
    problems = (replace(resized(example, *each), **changes) for each in sizes)
    return [problem for problem in problems if any(can_take(backend, problem) for backend in BACKENDS)]


def hard():
    """Each problem with its kind."""
    rows = pd.read_csv(HARD_SUITE).to_dict("records")
    return {
        make_problem(*map(row.pop, "mnk"), dtype=row["dtype"], layout=row["layout"]): row["kind"]
        for row in rows
    }


def experiments_in(folder):
    return (*EXPERIMENTS, LISTED) if (folder / LISTED).exists() else EXPERIMENTS


@app.command()
def propose(
    folder: Path, part: Annotated[str, typer.Option("--gpu")] = H100_SXM.name, listed: Path | None = None
):
    selector = load_selector()
    suites = {
        "hard": list(hard()),
        "families": [problem for name in FAMILIES for problem in reference(name)],
        "sm116": reference("sm116"),
        "reference_constant_b": reference("plain", constant_b=True),
        "reference": reference("plain"),
    } | ({LISTED: read_problems(listed)} if listed else {})
    for name, problems in suites.items():
        if not (folder / name).exists():
            gpu = parse_gpu(part, SETTINGS.get(name, {}).get("sm_count"))
            methods = standard_methods([selector], problems, gpu, Options(), name == "reference", False)
            facts = {"gpu": gpu.name, "budget": 1, "backends": None, "models": [selector.model.name]}
            Experiment(folder / name).write_proposals(tabulate(methods, problems), **facts)


@app.command()
def measure(folder: Path, out: Path | None = None, listed: Path | None = None):
    started, cores = time.monotonic(), os.cpu_count()
    propose(folder, find_devices()[0].gpu, listed)
    # The slow builds go on beside the other experiments.
    proposals = pd.concat([Experiment(folder / name).read_proposals()[0] for name in EXPERIMENTS[-2:]])
    slow = [c.backend in BACKENDS and not BACKENDS[c.backend].quick_build for c in proposals["config"]]
    with Registry(folder / "builds.db", create=True) as registry:
        registry.add_plan("slow", configs_by_problem(proposals[slow]))
    building = f"schedule --phase compile --tag slow --compile-jobs {cores} --db".split()
    with subprocess.Popen(
        ["nice", sys.executable, "-m", "gemmpick.cli", *building, registry.path]
    ) as builder:
        for name in experiments_in(folder):
            if name.startswith("reference"):
                builder.wait()
            evaluate.run(folder / name, max(cores - 2, 1))
            print(f"{name}: done after {time.monotonic() - started:.0f} s", flush=True)
            if out and name != LISTED:
                shutil.copytree(
                    folder / name, out / name, ignore=shutil.ignore_patterns("*.db*"), dirs_exist_ok=True
                )


def _mean(ratios):
    return np.exp(np.log(ratios).mean())


def _gains(scores):
    """One row for each problem."""
    picks = scores.of(scores.subject)
    gains = {
        f"{label} {style}": scores.speedups(CUBLAS, style, baseline_budget=budget)
        for label, budget in (("default", 1), ("best", MAX_BUDGET))
        for style in STYLES
    }
    return picks[["problem", "config", "us", "predicted_us"]].assign(**gains)


def _summary(rows):
    default = rows["default us"]
    return pd.Series(
        {
            "problems": len(rows),
            "right": rows["us"].notna().sum(),
            **{name: _mean(rows[name]) for name in rows if name.startswith(("default", "best"))},
            "below 0.95": (default < 0.95).sum(),
            "worst": default.min(),
            "time error": (rows["predicted_us"] / rows["us"] - 1).abs().median(),
            "gain within 10%": (rows["gain error"] <= 1.1).mean(),
            "worst gain error": rows["gain error"].max(),
        }
    )


@app.command()
def table(folder: Annotated[Path, typer.Argument()] = PUBLISHED):
    names = {request_of(name).problem.family: name for name in reversed(SETTINGS)}
    parts, kinds = [], hard()
    for name in experiments_in(folder):
        rows = _gains(scores := score(Experiment(folder / name)))
        gpu = gpu_named(scores.facts["gpu"])
        selections = load_selector().select_many([Request(each, gpu, Options()) for each in rows["problem"]])
        promised = [each.predicted_cublas_us for each in selections] / rows["predicted_us"]
        rows["gain error"] = np.exp(np.log(promised / rows["default us"]).abs())
        parts.append(rows.assign(part=name))
        if name in ("hard", "families"):
            label = kinds.get if name == "hard" else lambda problem: names[problem.family]
            parts.append(rows.assign(part=name + ": " + rows["problem"].map(label)))
        if name.startswith("reference"):
            print(name, rows["config"].map(lambda config: config.backend).value_counts().to_dict())
            for label, row in summarise(scores)["speedups"].items():
                interval = "{mean:.3f}× ({low:.3f}-{high:.3f})".format(**row["all"])
                print(f"  {label:<46}{interval}", *row["bands"].values(), f"{row['below_0.95']} below 0.95×")
    summary = pd.concat(parts).groupby("part", sort=False).apply(_summary)
    print(summary.to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    app()
