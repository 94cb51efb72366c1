"""A back end's configurations as dataclasses, as a user's fields and as columns."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

import numpy as np

from ..gemm.errors import InputError
from ..gemm.values import boolean, choice, integer, reject_unknown
from .base import Array, Columns, take

# Far above anything valid, and low enough that sizes in bytes stay within 64 bits.
_LARGEST_VALUE = 65_536


class ConfigForm:
    """For a dataclass of positive integers, booleans, and the strings that `choices` lists."""

    def __init__(self, config_type: Any, choices: Mapping[str, Sequence[str]]) -> None:
        self._type, self._choices = config_type, choices
        self._fields = [entry for entry in fields(config_type) if entry.init]
        self._names = tuple(entry.name for entry in self._fields)

    def parse(self, given: Mapping[str, Any]) -> Any:
        """Checks names and types. Whether the values make a kernel is for the validity rules to say."""
        reject_unknown(given, ("backend", *self._names))
        values: dict[str, Any] = {}
        for entry in self._fields:
            name, value = entry.name, given.get(entry.name, entry.default)
            if value is MISSING:
                raise InputError(name, "is required")
            if name in self._choices:
                values[name] = choice(name, value, self._choices[name])
            elif entry.type is bool:
                values[name] = boolean(name, value)
            else:
                values[name] = integer(name, value, high=_LARGEST_VALUE)
        return self._type(**values)

    def to_columns(self, configs: Sequence[Any]) -> Columns:
        columns = {}
        for name in self._names:
            values = [getattr(config, name) for config in configs]
            if name in self._choices:
                values = [self._choices[name].index(value) for value in values]
            columns[name] = np.array(values, dtype=np.int64)
        return columns

    def from_columns(self, columns: Columns) -> list[Any]:
        decoded = [
            [self._choices[entry.name][code] for code in columns[entry.name]]
            if entry.name in self._choices
            else columns[entry.name].astype(bool if entry.type is bool else int).tolist()
            for entry in self._fields
        ]
        return [self._type(**dict(zip(self._names, row, strict=True))) for row in zip(*decoded, strict=True)]


def cross(columns: Columns, axes: Mapping[str, Sequence[int]]) -> Columns:
    """Every row of `columns` with every combination of the values in `axes`."""
    rows = len(next(iter(columns.values())))
    index, *grids = np.meshgrid(np.arange(rows), *axes.values(), indexing="ij")
    return take(columns, index.ravel()) | {name: grid.ravel() for name, grid in zip(axes, grids, strict=True)}


def every_depth(columns: Columns, max_stages: Array) -> Columns:
    """Each row with every number of stages from 2 to its own limit."""
    depths = max_stages - 1
    rows = np.repeat(np.arange(len(depths)), depths)
    first_of_row = np.repeat(np.cumsum(depths) - depths, depths)
    return take(columns, rows) | {"stages": 2 + np.arange(len(rows)) - first_of_row}
