"""Lists of problems: tables, JSON objects, CUTLASS's heuristics problems and DeepBench's rows."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from ...gemm.errors import InputError
from ...gemm.problem import PROBLEM_FIELDS
from ...gemm.values import boolean, choice
from ..shape_files import read_cells, table_rows
from .entries import Entry, Fields, Given, entry, from_column_major

_COLUMNS = (*PROBLEM_FIELDS, "count", "a_t", "b_t")
_CUTLASS_LAYOUTS = [a + b + d for a in "tn" for b in "tn" for d in "tn"]


def read_table(path: Path, given: Given) -> Iterator[Entry]:
    for line, header, cells in table_rows(path):
        yield entry(f"line {line}", partial(_row_fields, header, cells), given)


def _row_fields(header: list[str], cells: list[str]) -> Fields:
    filled = (name for name, cell in zip(header, cells, strict=False) if name and cell)
    others = tuple(name for name in filled if name not in _COLUMNS)
    return _object_fields(read_cells(header, cells, _COLUMNS)) | {"passed_over": others}


def read_objects(objects: Iterable[object], given: Given) -> Iterator[Entry]:
    for index, each in enumerate(objects, start=1):
        yield entry(f"entry {index}", partial(_object_fields, each), given)


def read_json_lines(lines: Iterable[str], given: Given) -> Iterator[Entry]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            yield entry(f"line {number}", partial(_line_fields, line), given)


def _line_fields(line: str) -> Fields:
    try:
        parsed = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError("line", f"is not JSON: {error}") from error
    return _object_fields(parsed)


def _object_fields(given: object) -> Fields:
    if not isinstance(given, Mapping):
        raise InputError("entry", "must be an object with M, N and K")
    fields = {name.lower(): value for name, value in given.items() if value is not None}
    if len(fields) < sum(value is not None for value in given.values()):
        raise InputError("entry", "has a field twice, in two letter cases")
    if "dtype_a" in fields:
        return _cutlass_fields(fields)
    known = {name: fields[name] for name in (*PROBLEM_FIELDS, "count") if name in fields}
    if "a_t" in fields or "b_t" in fields:
        flags = (_flag(name, fields.get(name)) for name in ("a_t", "b_t"))
        known |= from_column_major(fields.get("m"), fields.get("n"), fields.get("k"), *flags)
    return known | {"passed_over": tuple(name for name in fields if name not in _COLUMNS)}


def _flag(name: str, value: object) -> bool:
    return bool(value) if value in (0, 1) else boolean(name, value)


def _cutlass_fields(given: Fields) -> Fields:
    a, b, d = list(choice("layout", given.get("layout"), _CUTLASS_LAYOUTS))
    m, n, k, dtype = (given.get(name) for name in ("m", "n", "k", "dtype_a"))
    if given.get("dtype_b", dtype) != dtype:
        raise InputError("dtype_b", "must be the same as dtype_a")
    fields = (
        from_column_major(m, n, k, a == "t", b == "t")
        if d == "n"
        else {"m": m, "n": n, "k": k, "layout": a + b}
    )
    fields |= {"dtype": dtype, "out_dtype": given.get("dtype_d", dtype), "batch": given.get("batch_count", 1)}
    fields |= {"fast_accum": given.get("use_fast_acc", True)} if dtype == "e4m3" else {}
    return fields | {"epilogue": "residual" if given.get("beta") else "none"}
