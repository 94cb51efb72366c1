"""Recognises a workload's format, and adds up its entries."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TextIO

from ...gemm.errors import GemmpickError
from ...gemm.problem import Problem
from ...gemm.request import require_supported
from ..shape_files import MAX_BYTES, table_rows
from . import lists, logs
from .entries import Entry, Given
from .graphs import read_onnx
from .transformer import read_transformer

MAX_DISTINCT = 100_000
_MAX_NAMES = 20
TABLE = "a table of shapes"


@dataclass
class Workload:
    """Each problem, and each reason for skipping, with its calls and the place where it first stands."""

    format: str
    calls: Counter[Problem | str] = field(default_factory=Counter)
    places: dict[Problem | str, str] = field(default_factory=dict)
    passed_over: list[str] = field(default_factory=list)  # the first few fields that were not read

    def __str__(self) -> str:
        return self.format + f", passing over {', '.join(map(repr, self.passed_over))}" * bool(
            self.passed_over
        )


def read_workload(path: Path, given: Given) -> Workload:
    # A log may have any program's output mixed in.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        name, entries = _recognise(path, file, given)
        workload = Workload(name)
        for place, reading, calls, passed_over in entries:
            if passed_over:
                workload.passed_over = list(dict.fromkeys((*workload.passed_over, *passed_over)))[:_MAX_NAMES]
            workload.calls[reading] += calls
            workload.places.setdefault(reading, place)
            if len(workload.calls) > MAX_DISTINCT:
                raise GemmpickError(f"{path} has more than the limit of {MAX_DISTINCT:,} distinct entries")
    if not workload.calls:
        raise GemmpickError(f"{path}, read as {name}, has no GEMM")
    return workload


def problems_to_time(path: Path, given: Given) -> tuple[list[Problem], list[str]]:
    """The problems that the timer takes, and a note on each other entry. A table must have no other."""
    workload, problems, notes = read_workload(path, given), [], []
    for reading, place in workload.places.items():
        try:
            if isinstance(reading, str):
                raise GemmpickError(reading)
            require_supported(reading)
            problems.append(reading)
        except GemmpickError as error:
            notes.append(f"{path}, {place}: {error}")
    if notes and (workload.format == TABLE or not problems):
        raise GemmpickError(notes[0])
    return problems, notes


def _recognise(path: Path, file: TextIO, given: Given) -> tuple[str, Iterator[Entry]]:
    if path.suffix.lower() == ".onnx":
        return "an ONNX model", read_onnx(path, given)
    first = next((line.strip() for line in file if line.strip()), "")
    is_log = logs.CUBLAS_LINE.search(first) or (
        not logs.TUNABLE_LINE.match(first) and any(map(logs.CUBLAS_LINE.search, file))
    )
    file.seek(0)
    if is_log:
        return "a cuBLASLt log (column-major; only its Trace lines count)", logs.read_cublas(file, given)
    if logs.TUNABLE_LINE.match(first):
        return "a TunableOp file (column-major)", logs.read_tunable(file, given)
    is_one_object = first[:1] + first[-1:] == "{}" and "model_type" not in first and '"problems"' not in first
    if path.suffix.lower() in (".jsonl", ".ndjson") or is_one_object:
        return "JSON Lines", lists.read_json_lines(file, given)
    if path.suffix.lower() in (".csv", ".tsv") or not first.startswith(("[", "{")):
        is_deepbench = any("a_t" in header for _, header, _ in islice(table_rows(path), 1))
        return "DeepBench's table (column-major)" if is_deepbench else TABLE, lists.read_table(path, given)
    if path.stat().st_size > MAX_BYTES:
        raise GemmpickError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        document = json.load(file)
    except (ValueError, RecursionError) as error:
        raise GemmpickError(f"{path} is not JSON: {error}") from error
    if isinstance(document, dict) and "model_type" in document:
        tokens = ", ".join(map(str, given.tokens))
        return f"a Hugging Face configuration (tokens {tokens}; tp {given.tp})", read_transformer(
            document, given
        )
    listed = document.get("problems", [document]) if isinstance(document, dict) else document
    listed = listed if isinstance(listed, list) else [listed]
    is_cutlass = any(isinstance(each, dict) and "dtype_a" in each for each in listed)
    name = "CUTLASS's problems (column-major where the layout ends in n)" if is_cutlass else "a JSON list"
    return name, lists.read_objects(listed, given)
