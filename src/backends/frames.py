"""Tables about configurations on problems.

In memory a table has the records themselves, in the columns `problem` and `config`. On disk it is flat,
with a column for each of their fields.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..gemm.errors import GemmpickError, InputError
from ..gemm.files import replacing
from ..gemm.problem import PROBLEM_FIELDS, Problem, parse_problem
from . import BACKENDS
from .base import Array, Config

FORMAT_VERSION = 1
# Parquet's own checksums leave out the footer, whose names and statistics decide what a reader gets. So the
# footer has this mark, and then the CRC-32 of all the file's other bytes, in hexadecimal.
_CHECKSUM_MARK, _CHECKSUM_DIGITS = b"gemmpick-crc32=", 8
# A reader refuses a field that it does not know. So these, which came after the format, are written only if
# some row has another value than this default.
_LATER_FIELDS = {
    **{field.name: field.default for field in fields(Problem) if field.default is not MISSING},
    **dict.fromkeys(("any_alignment", "stream_k"), False),
}


def objects(values: Sequence[Any]) -> Array:
    return np.fromiter(values, dtype=object, count=len(values))


def configs_by_problem(table: pd.DataFrame) -> dict[Problem, list[Config]]:
    """Each problem's distinct configurations, in the table's order."""
    groups = table.groupby("problem", sort=False)["config"]
    return {cast(Problem, problem): list(configs.unique()) for problem, configs in groups}


def is_ours(table: pd.DataFrame) -> Array:
    """A mask of the rows that are about our kernels, and not a baseline."""
    return np.array([config.backend in BACKENDS for config in table["config"]], dtype=bool)


def flatten(table: pd.DataFrame) -> pd.DataFrame:
    parts = []
    for column in ("problem", "config"):
        codes, records = pd.factorize(table[column])
        values = pd.DataFrame([asdict(record) for record in records]).convert_dtypes()
        if column == "config":
            values.insert(0, "name", [record.name for record in records])
        parts.append(values.take(codes).reset_index(drop=True))
    return pd.concat([*parts, table.drop(columns=["problem", "config"]).reset_index(drop=True)], axis=1)


def gather(
    flat: pd.DataFrame, config_columns: Sequence[str], parse: Callable[[Mapping[str, Any]], Config]
) -> pd.DataFrame:
    """The inverse of flatten."""

    def records(columns: Sequence[str], read: Callable[[Mapping[str, Any]], Any]) -> Array:
        codes = flat.groupby(list(columns), sort=False, dropna=False).ngroup().to_numpy()
        distinct = flat[list(columns)].iloc[np.unique(codes, return_index=True)[1]].to_dict("records")
        return objects([read({str(k): v for k, v in row.items() if pd.notna(v)}) for row in distinct])[codes]

    problem_columns = [column for column in PROBLEM_FIELDS if column in flat]
    rest = flat.drop(columns=[*problem_columns, *config_columns, "name"], errors="ignore")
    return rest.assign(problem=records(problem_columns, parse_problem), config=records(config_columns, parse))


def _uses(record: object, name: str) -> bool:
    return getattr(record, name, _LATER_FIELDS[name]) != _LATER_FIELDS[name]


def write_table(table: pd.DataFrame, path: Path, kind: str, **facts: Any) -> None:
    """Writes flat Parquet, atomically. `kind`, the format version and `facts` go into its metadata."""
    header = {"kind": kind, "format_version": FORMAT_VERSION, **facts}
    unused = set(_LATER_FIELDS)
    for column in ("problem", "config"):
        records = table[column].unique()
        unused -= {name for name in unused for each in records if _uses(each, name)}
        names = dict.fromkeys(field.name for record in records for field in fields(record))
        header[f"{column}_columns"] = [name for name in names if name not in unused]
    arrow = pa.Table.from_pandas(
        flatten(table).drop(columns=[*unused], errors="ignore"), preserve_index=False
    )
    arrow = arrow.replace_schema_metadata({**arrow.schema.metadata, "gemmpick": json.dumps(header)})
    sink = pa.BufferOutputStream()
    repeating = [field.name for field in arrow.schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(
        sink, arrow.schema, compression="zstd", compression_level=9, use_dictionary=repeating
    ) as writer:
        writer.write_table(arrow)
        writer.add_key_value_metadata({"checksum": _CHECKSUM_MARK + b"0" * _CHECKSUM_DIGITS})
    content = bytearray(sink.getvalue())
    place, checksum = _checksum(content)
    content[place] = checksum
    with replacing(path) as draft:
        draft.write_bytes(content)


def _checksum(content: bytes | bytearray) -> tuple[slice, bytes]:
    """Where the digits stand, and what they should be."""
    start = content.rindex(_CHECKSUM_MARK) + len(_CHECKSUM_MARK)
    end, view = start + _CHECKSUM_DIGITS, memoryview(content)
    return slice(start, end), b"%08x" % zlib.crc32(view[end:], zlib.crc32(view[:start]))


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Whatever goes wrong in reading the table is reported with its name."""
    try:
        yield
    except InputError as error:
        raise GemmpickError(f"{path} has a value that cannot be read: {error}") from error
    except FileNotFoundError as error:
        raise GemmpickError(f"{path} does not exist") from error
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        raise GemmpickError(f"{path} is not readable as Parquet: {error}") from error


def _header(path: Path) -> dict[str, Any]:
    return dict(json.loads((pq.read_schema(path).metadata or {}).get(b"gemmpick", "{}")))


def read_header(path: Path) -> dict[str, Any]:
    """Verifies the file's checksum, if it has one. Empty for a Parquet file that gemmpick did not write."""
    with naming_errors(path):
        if _CHECKSUM_MARK in (content := path.read_bytes()):
            place, checksum = _checksum(content)
            if content[place] != checksum:
                raise GemmpickError(f"{path} is damaged: its checksum does not match")
        return _header(path)


def kind_of_table(path: Path) -> str | None:
    """The reference timings have no header, and are known by their column of times."""
    with naming_errors(path):
        return _header(path).get("kind") or ("measurements" if "us" in pq.read_schema(path).names else None)


def read_table(
    path: Path, kind: str, parse: Callable[[Mapping[str, Any]], Config], filters: Any = None
) -> tuple[pd.DataFrame, dict[str, Any]]:
    header = read_header(path)
    if header.get("kind") != kind:
        raise GemmpickError(f"{path} is not a gemmpick table of {kind}")
    with naming_errors(path):
        if header["format_version"] > FORMAT_VERSION:
            raise GemmpickError(f"{path} has format version {header['format_version']}: upgrade gemmpick")
        if unknown := [name for name in header.get("problem_columns", ()) if name not in PROBLEM_FIELDS]:
            raise GemmpickError(f"{path} has problems with {', '.join(unknown)}: upgrade gemmpick")
        return gather(pd.read_parquet(path, filters=filters), header["config_columns"], parse), header
