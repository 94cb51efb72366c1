"""What a back end provides, and the records that it hands to the rest of gemmpick."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ..gemm.problem import Family, Problem
from .takes import Takes

if TYPE_CHECKING:
    from .launch import Kernel

Array = NDArray[Any]
Columns = dict[str, Array]
"""Many configurations of one back end: an integer array per field, with choices as their positions."""

# A raster in which bands divide the problem's shorter side. A band keeps its part of the smaller operand
# in L2 while the other streams past, and is at least as wide as a square wave of large tiles.
BANDED = 3
BAND_BYTES, BAND_ROWS = 12 * 2**20, 2048


def band_rows(row_bytes: int) -> int:
    return max(BAND_BYTES // row_bytes, BAND_ROWS)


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

    def __hash__(self) -> int: ...


class CompileError(Exception):
    """A compiler refused the source, or did not finish."""

    def __init__(self, message: str, repeatable: bool) -> None:
        super().__init__(message)
        self.repeatable = repeatable  # the source is at fault, and not this machine or this moment


class Usage(NamedTuple):
    registers: int = 0
    spill_bytes: int = 0
    smem_bytes: int = 0


@dataclass(frozen=True)
class Compiler:
    version: Callable[[], str]  # raises GemmpickError if it is not installed
    flags: tuple[str, ...]
    suffix: str  # of the file that it makes
    # Writes that file within a time limit, and says what each symbol uses. Raises CompileError.
    run: Callable[["Source", Path, float], dict[str, Usage]]


@dataclass(frozen=True)
class Source:
    """One translation unit. `symbols` name its kernels. In C++, the device function is SYMBOL_entry."""

    compiler: Compiler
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
    # Consecutive blocks step along the shorter side (0), tile_m's side (1) or tile_n's (2), or are BANDED.
    raster: Array
    swizzle: Array
    early_launch: Array
    cluster_k: Array  # the blocks of a cluster that split K, and sum it in shared memory
    early_b: Array  # B is loaded before the kernels in flight have ended
    reads_in_place: Array  # false where a first kernel copies A into the workspace
    pads: Array  # a first kernel copies whichever of A and B is misaligned, and threads store such a D
    bounded_grid: Array  # it launches no more blocks than it is given SMs, whatever the sizes
    tma_loads: Array  # false where the threads load for themselves
    load_bytes: Array  # the widest load of an operand that the kernel's alignment allows, up to 16
    store_bytes: Array  # the same for the output
    lean_start: Array  # the first load waits for no other thread
    half_lines: Array  # the operand along tile_n is read from L2 in pieces of half a line, or less

    def __len__(self) -> int:
        return len(self.tile_m)

    @property
    def cuts_last_wave(self) -> Array:
        """Only the tiles of the last wave share K. CUTLASS, which has no lean start, shares all evenly."""
        return self.stream_k & self.lean_start

    def pair(self, rows: Array, columns: Array) -> Array:
        """From values along tile_m and tile_n to values along the problem's M and N."""
        return np.where(self.swap_ab, [columns, rows], [rows, columns])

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
    # A built kernel behind the launch contract, from its file, symbol, configuration and family. The
    # record stays at its address for the life of the process.
    load: Callable[[Path, str, Any, Family], "Kernel"]


@dataclass(frozen=True)
class Backend(Builder):
    """A kind of kernel that the selector can search."""

    name: str
    config_type: type
    to_columns: Callable[[Sequence[Any]], Columns]
    from_columns: Callable[[Columns], Sequence[Config]]
    # Every valid kernel with default launch arguments, and every way to launch the given ones.
    kernels: Callable[[Family], Columns]
    launches: Callable[[Columns, Family], Columns]
    # A mask of the kernels that are worth building before anything has been measured.
    promising: Callable[[Columns, Family], Array]
    takes: Takes
    # Raises InputError if no kernel takes the sizes and strides of a problem that `takes` admits.
    check_sizes: Callable[[Problem], None]
    # Why each configuration cannot be built or cannot run the problem, or "".
    rejections: Callable[[Columns, Problem], list[str]]
    # The quick part of that: a mask of the valid configurations that can also run this problem.
    fits: Callable[[Columns, Problem], Array | None]
    hardware: Callable[[Columns, Family], Hardware]
    emit: Callable[[Any, Problem, str, int], str]  # also given the file's name, and a budget of SMs or 0
    # The versions of what builds its kernels. Each raises GemmpickError if it is not installed.
    tools: tuple[Callable[[], str], ...]
    source_suffix: str = ".cu"  # of the file that `emit` writes
    quick_build: bool = True  # a kernel takes a second or two
    # The nearest configurations to one that was measured in the first family, for the second and for a budget
    # of SMs or 0. They need not be valid.
    carry_over: Callable[[Any, Family, Family, int], Sequence[Config]] = lambda config, *_: [config]
    needs_padding: Callable[[Problem], bool] = lambda _: False  # only its kernels that pad take the problem
    # The nearest configuration that takes misaligned rows. It need not be valid.
    padded: Callable[[Any], Config] = lambda config: config
    # A mask of the valid configurations that may spill registers. They run, and are never picked.
    spills: Callable[[Columns, Family], Array] = lambda c, _: np.zeros(len(c["tile_m"]), dtype=bool)
    # CMake commands that a target with its emitted files needs. @TARGET@ stands for the target's name.
    cmake: str = ""

    def check_problem(self, problem: Problem) -> None:
        """Raises InputError if no kernel of the back end takes the problem."""
        self.takes.check(self.name, problem)
        self.check_sizes(problem)


def take(columns: Columns, rows: Array) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def launch_header(name: str = "launch") -> str:
    return Path(__file__).with_name(f"{name}.h").read_text()
