"""workload."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..api import load_selector
from ..autotuner.console import split_commas
from ..gemm.dtype import parse_dtype
from ..gemm.errors import InputError
from ..gemm.values import integer
from ..planning.workloads.entries import Given
from .pick import AsJson
from .request import MeasuredOption, ModelOption

if TYPE_CHECKING:
    from ..planning.workloads.reading import Workload

Tokens = Annotated[str, typer.Option(help="A model's configuration: the values of M.")]
Tp = Annotated[int, typer.Option(min=1, help="A model's configuration: the tensor-parallel size.")]
Dims = Annotated[list[str] | None, typer.Option("--dim", help="ONNX: a symbolic size, such as batch=8.")]
Training = Annotated[bool, typer.Option("--training", help="A model's configuration: add the gradients.")]
Dtype = Annotated[str | None, typer.Option(help="For models, and for rows that name none.")]
ConstantB = Annotated[bool, typer.Option("--constant-b", help="Every B is weights.")]
SmBudget = Annotated[int | None, typer.Option(help="The SMs that a kernel may use.")]
DEFAULT_TOKENS = ",".join(map(str, Given.tokens))


def _size(option: str, text: str) -> int:
    return integer(option, int(text) if text.isdecimal() and len(text) < 20 else text)


def read_given(tokens: str, tp: int, dims: list[str] | None) -> Given:
    pairs = [pair.partition("=") for pair in split_commas(dims)]
    if any(not equals for _, equals, _ in pairs):
        raise InputError("--dim", "must be NAME=SIZE")
    counts = dict.fromkeys(_size("--tokens", text) for text in split_commas(tokens) or [tokens])
    return Given(tuple(counts), tp, dims={name: _size("--dim", size) for name, _, size in pairs})


def read_file(file: Path, given: Given, training: bool, dtype: str | None, constant_b: bool) -> "Workload":
    from ..planning.workloads.reading import read_workload

    if training and constant_b:
        raise InputError("--constant-b", "does not hold in training, where B may be an activation")
    defaults = {"constant_b": constant_b} | ({"dtype": parse_dtype("--dtype", dtype)} if dtype else {})
    return read_workload(file, replace(given, training=training, defaults=defaults))


def workload(
    file: Path,
    tokens: Tokens = DEFAULT_TOKENS,
    tp: Tp = 1,
    training: Training = False,
    dims: Dims = None,
    dtype: Dtype = None,
    constant_b: ConstantB = False,
    gpu: str = "h100-sxm",
    sm_count: SmBudget = None,
    backends: Annotated[list[str] | None, typer.Option(show_default="all")] = None,
    model: ModelOption = None,
    db: MeasuredOption = None,
    as_json: AsJson = False,
) -> None:
    """Pick a kernel for each GEMM of a table, a log, a config.json or an ONNX model."""
    from ..workflows.workload import pick_all, predicted_gain

    read = read_file(file, read_given(tokens, tp, dims), training, dtype, constant_b)
    options = {"gpu": gpu, "sm_count": sm_count, "backends": split_commas(backends) or None}
    picked, skipped = pick_all(load_selector(model, db), read, options)
    gain = predicted_gain(picked)
    if as_json:
        problems = [asdict(each.selection) | {"count": each.count, "place": each.place} for each in picked]
        answer = {
            "problems": problems,
            "skipped": list(map(asdict, skipped)),
            "format": read.format,
            "passed_over": read.passed_over,
            "predicted_gain": gain,
        }
        return print(json.dumps(answer, indent=2))
    print(f"{file} was read as {read}\n")
    print(f"{'M x N x K':<38}{'calls':>9}{'µs':>11}{'cuBLAS':>11}  pick, and where the problem first stands")
    for each in picked:
        problem, best, cublas_us = (
            each.selection.problem,
            each.selection.best,
            each.selection.predicted_cublas_us,
        )
        label = f"{problem} {problem.epilogue}".removesuffix(" none")
        times = f"{best.predicted_us:11.2f}{cublas_us or float('nan'):11.2f}"
        print(f"{label:<38}{each.count:9}{times}  {best.name} ({each.place})")
    for entry in skipped:
        print(
            f"skipped {entry.place}"
            + f" ({entry.count} calls in all)" * (entry.count > 1)
            + f": {entry.reason}"
        )
    for warning in dict.fromkeys(warning for each in picked for warning in each.selection.warnings):
        print(f"warning: {warning}")
    if gain:
        print(f"\npredicted gain over cuBLAS, back to back and weighted by calls: {gain:.2f}×")
