"""Tables of shapes, as spreadsheets and scripts save them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..gemm.errors import GemmpickError, InputError
from ..gemm.problem import PROBLEM_FIELDS, Problem, parse_problem
from .shapes import Pair, Shape

MAX_BYTES = 64 * 2**20
_SEPARATORS = ",;\t|"
_TOTALS = ("total", "totals", "subtotal", "grand total", "sum")
_FLAGS = {"true": True, "false": False}


def write_shapes(shapes: Sequence[Shape], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Shape._fields, *shapes])


def read_problems(path: Path, defaults: Mapping[str, object] = {}) -> list[Problem]:
    """The distinct problems of a table with the columns M, N and K. Other problem fields beat `defaults`."""
    problems = []
    for line, header, cells in table_rows(path):
        try:
            problems.append(parse_problem({**defaults, **read_cells(header, cells, PROBLEM_FIELDS)}))
        except InputError as error:
            raise GemmpickError(f"{path}, line {line}: {error}") from error
    if not problems:
        raise GemmpickError(f"{path} has a header and no shapes")
    return list(dict.fromkeys(problems))


def table_rows(path: Path) -> Iterator[tuple[int, list[str], list[str]]]:
    """The line, the header and the cells of each row that has data."""
    if path.stat().st_size > MAX_BYTES:
        raise GemmpickError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
        rows, header, first_line = _find_table(path, lines)
        for row in rows:
            cells = [cell.strip() for cell in row]
            if not any(cells) or cells[0].startswith("#") or [cell.lower() for cell in cells] == header:
                continue
            if not any(cell.lower().rstrip(":") in _TOTALS for cell in cells):
                yield first_line + rows.line_num, header, cells
    except (UnicodeDecodeError, csv.Error) as error:
        raise GemmpickError(f"{path} is not a UTF-8 text table ({error}): save it as CSV UTF-8") from error


def read_cells(header: list[str], cells: list[str], names: Sequence[str]) -> dict[str, object]:
    if any(cells[len(header) :]):
        raise InputError("row", f"has {len(cells)} cells, and the header has {len(header)}")
    return {
        name: _value(name, cell) for name, cell in zip(header, cells, strict=False) if name in names and cell
    }


def pairs_in(paths: Iterable[Path]) -> set[Pair]:
    return {(problem.n, problem.k) for path in paths for problem in read_problems(path)}


def _find_table(path: Path, lines: list[str]) -> tuple[Any, list[str], int]:
    """The header is the first line that some separator splits into cells that include M, N and K."""
    for number, line in enumerate(lines[:100], start=1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if {"m", "n", "k"} <= set(header):
                for name in (*PROBLEM_FIELDS, "count"):
                    if header.count(name) > 1:
                        raise GemmpickError(f"{path}, line {number}: the column {name} appears twice")
                body = io.StringIO("".join(lines[number:]))
                return csv.reader(body, delimiter=separator, skipinitialspace=True), header, number
    raise GemmpickError(f"{path} has no header line with the columns M, N and K")


def _value(name: str, cell: str) -> object:
    if re.fullmatch(r"\d{1,3}\.\d{3}|\d{1,3},000", cell):
        raise InputError(name.upper(), f"{cell} could be a decimal or thousands: write it without separators")
    if re.fullmatch(r"\d{1,3}([,' \xa0\u202f]\d{3})+", cell):
        return int(re.sub(r"\D", "", cell))
    # Spreadsheets and pandas write whole numbers as 4096.0 or 4096,00.
    if whole := re.fullmatch(r"([+-]?\d{1,20})([.,]0+)?", cell):
        return int(whole[1])
    # 4.096E+03 has all of its digits. 2.87E+04 may have been rounded from anything near it.
    if (power := re.fullmatch(r"\d\.?(\d*)[eE]\+?(\d{1,2})", cell)) and len(power[1]) >= int(power[2]):
        return float(cell)
    return _FLAGS.get(cell.lower(), cell)
