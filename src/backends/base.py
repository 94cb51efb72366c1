"""What a back end provides, and the records that it hands to the rest of gemmpick."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ..gemm.problem import Family, Problem

Array = NDArray[Any]
Columns = dict[str, Array]
"""Many configurations of one back end: an integer array per field, with choices as their positions."""


class Config(Protocol):
    """A contender: a frozen dataclass of a kernel's template parameters and its launch arguments."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def backend(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def kernel(self) -> Self:
        """The same with default launch arguments. Configurations that share it share a build."""

    @property
    def launch_arguments(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class Source:
    """One translation unit for nvcc. `symbols` are the GemmpickKernel records that it exports."""

    text: str
    symbols: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    # These differ between machines, so the cache key has `header_version` in their place.
    search_flags: tuple[str, ...] = ()
    header_version: str = ""


@dataclass(frozen=True)
class Hardware:
    """Candidates in the terms that every back end shares, as one array per quantity."""

    tile_m: Array
    tile_n: Array
    tile_k: Array
    cluster_m: Array
    cluster_n: Array
    stages: Array
    swap_ab: Array  # tile_m runs along the problem's N
    smem_bytes: Array
    threads: Array
    registers: Array  # per thread, at launch
    accumulators: Array  # per consumer thread
    persistent: Array  # one block per SM walks over the tiles
    overlapped_epilogue: Array  # one tile is stored while the next is multiplied
    staged_epilogue: Array  # the output passes through shared memory
    stream_k: Array  # K is shared between blocks, through a workspace
    split_k: Array
    raster: Array  # consecutive blocks step along the shorter side (0), tile_m's side (1) or tile_n's (2)
    swizzle: Array
    early_launch: Array

    def __len__(self) -> int:
        return len(self.tile_m)

    def take(self, rows: Array | slice) -> "Hardware":
        return Hardware(*(getattr(self, field.name)[rows] for field in fields(self)))

    @staticmethod
    def join(parts: Sequence["Hardware"]) -> "Hardware":
        return Hardware(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(Hardware)))


@dataclass(frozen=True)
class Builder:
    """How contenders are read and compiled. This is all that a baseline needs."""

    parse: Callable[[Mapping[str, Any]], Config]
    source: Callable[[Sequence[Any], Family], Source]
    # Kernels with equal first items may share a translation unit, and neighbours compile faster together.
    batch_order: Callable[[Any], tuple[Any, ...]]


@dataclass(frozen=True)
class Backend(Builder):
    """A family of kernels that the selector can search."""

    config_type: type
    to_columns: Callable[[Sequence[Any]], Columns]
    from_columns: Callable[[Columns], Sequence[Config]]
    # Every valid kernel with default launch arguments, and every way to launch the given ones.
    kernels: Callable[[Family], Columns]
    launches: Callable[[Columns, Family], Columns]
    # A mask of the kernels that are worth building before anything has been measured.
    promising: Callable[[Columns, Family], Array]
    # Raises InputError if no kernel of the back end takes the problem.
    check_problem: Callable[[Problem], None]
    # Why each configuration cannot be built or cannot run the problem, or "".
    rejections: Callable[[Columns, Problem], list[str]]
    # The quick part of that: a mask of the valid configurations that can also run this problem.
    fits: Callable[[Columns, Problem], Array | None]
    hardware: Callable[[Columns, Family], Hardware]
    emit: Callable[[Any, Problem, str], str]


def take(columns: Columns, rows: Array) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def launch_header() -> str:
    return Path(__file__).with_name("launch.h").read_text()
