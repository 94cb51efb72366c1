"""The kernels' parameters, defined once: their C++ structs and the launcher's bytes both come from here."""

import struct
from collections.abc import Mapping
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from ...gemm.problem import Family
from .config import CudaConfig

# How `struct` packs each C++ type, and the type's alignment. Pointers are not listed.
_TYPES = {
    "u32": ("I", 4),
    "int": ("i", 4),
    "float": ("f", 4),
    "long long": ("q", 8),
    "Divisor": ("12s", 4),
    "TensorMap": ("128s", 64),
}
_POINTER = ("Q", 8)
_DIVISOR = struct.Struct("=3I")
BLOCK_SCALE_STEPS = (
    "scale_a_step_m",
    "scale_a_step_k",
    "scale_b_step_n",
    "scale_b_step_k",
    "scale_b_step_expert",
)


class Member(NamedTuple):
    type: str
    name: str
    comment: str = ""
    length: int = 0  # of an array of tensor maps, whose value is their bytes together
    present: bool = True  # if not, it takes no room, and is declared so that unreachable code compiles

    @property
    def declaration(self) -> str:
        extent = f"[{self.length}]" if self.length else ""
        return f"{self.type} {self.name}{extent};" + (self.comment and f"  // {self.comment}")


class Record:
    """A C++ struct, laid out as the compiler lays it out."""

    def __init__(self, name: str, *members: Member) -> None:
        self.name, self.members, self.offsets = name, members, {}
        layout, widest = "=", 1
        for member in (member for member in members if member.present):
            code, alignment = _POINTER if member.type.endswith("*") else _TYPES[member.type]
            layout += "x" * (-struct.calcsize(layout) % alignment)
            self.offsets[member.name] = struct.calcsize(layout)
            layout += f"{struct.calcsize(code) * member.length}s" if member.length else code
            widest = max(widest, alignment)
        self._struct = struct.Struct(layout + "x" * (-struct.calcsize(layout) % widest))
        self._in_order = itemgetter(*self.offsets)

    @property
    def declaration(self) -> str:
        present, absent = (
            [each.declaration for each in self.members if each.present == x] for x in (True, False)
        )
        if absent:
            first = "union {  // of these, this kernel reads only the first"
            present[:1] = [first, *(f"  {line}" for line in (present[0], *absent)), "};"]
        check = f"static_assert(sizeof({self.name}) == {self._struct.size});"
        return "\n".join([f"struct {self.name} {{", *(f"  {line}" for line in present), "};", check])

    def pack(self, values: Mapping[str, object]) -> bytes:
        return self._struct.pack(*self._in_order(values))

    def unpack(self, packed: bytes) -> dict[str, object]:
        return dict(zip(self.offsets, self._struct.unpack(packed), strict=True))


def divisor(value: int) -> bytes:
    """A Divisor: the value, a multiplier and a shift."""
    shift = (value - 1).bit_length()
    return _DIVISOR.pack(value, (2**32 * (2**shift - value)) // value + 1, shift)


def prefetches(family: Family) -> bool:
    """A product that has taken in the kernel beside it may be followed at once by another product."""
    return not family.grouped and bool(
        family.fusion.is_gated or family.fusion.side_outputs or family.scaling == "rms"
    )


def _if(present: bool, *members: Member) -> list[Member]:
    return [member._replace(present=present) for member in members]


@lru_cache(maxsize=4096)
def parameters(config: CudaConfig, family: Family) -> Record:
    return Record(
        "Parameters",
        Member("TensorMap", "row_operand"),
        Member("TensorMap", "column_operand"),
        # From here to last_band_width is all that the first load needs, in one line of the constant cache.
        Member("u32", "k_steps"),
        Member("u32", "stage_load_bytes"),
        Member("u32", "early_launch"),
        Member("u32", "early_b"),
        Member("u32", "cluster_tiles"),
        Member("u32", "bands_divide_rows"),
        Member("u32", "last_band"),
        Member("Divisor", "band_tiles"),
        Member("Divisor", "band_width"),
        Member("Divisor", "last_band_width"),
        Member("Output*", "d"),
        Member("const Output*", "addend", "the bias, or C"),
        Member("long long", "ldd"),
        Member("int", "rows"),
        Member("int", "columns"),
        Member("const float*", "row_scales"),
        Member("const float*", "column_scales"),
        Member("float", "alpha"),
        Member("float", "beta"),
        Member("u32", "matrix_tiles", "the cluster tiles of one product of the batch"),
        Member(
            "TensorMap",
            "output",
            "for D, and then for C: a whole chunk of 64 columns, and the narrower last one",
            length=2 + 2 * family.has_residual,
        ),
        *_if(
            config.stream_k,
            Member("u32", "whole_tiles", "those after them are cut into parts of K"),
            Member("Divisor", "cut_tiles"),
            Member("Divisor", "parts"),
            Member("u32*", "arrivals"),
            Member("float4*", "part_sums"),
        ),
        *_if(config.any_alignment, Member("u32", "aligned_d")),
        *_if(family.fusion.is_gated, Member("u32", "up_first", "up lies before gate in memory")),
        *_if(
            family.grouped,
            Member("const int*", "offsets"),
            Member("u32", "experts"),
            Member("Divisor", "tiles_along_n"),
        ),
        *_if(
            family.gather,
            Member("const char*", "a"),
            Member("const int*", "a_rows"),
            Member("u32", "a_pitch_bytes"),
            Member("u32", "a_lines"),
        ),
        *_if(family.gather or family.unpacks_b or family.scaling in ("block", "rms"), Member("int", "k")),
        *_if(family.scaling == "block", *(Member("u32", name) for name in BLOCK_SCALE_STEPS)),
        *_if(family.unpacks_b, Member("const u8*", "group_scales"), Member("const u8*", "zeros")),
        *_if(family.scaling == "rms", Member("float", "epsilon")),
        *_if(
            bool(family.fusion.side_outputs),
            Member("const Output*", "gamma"),
            Member("Output*", "weighted"),
            Member("float*", "squares"),
        ),
        *_if(prefetches(family), Member("const char*", "next_b"), Member("u32", "next_lines")),
    )


COPY = Record(
    "Copy",
    Member("const Input*", "from"),
    Member("Input*", "to"),
    Member("long long", "pitch"),
    Member("u32", "to_pitch"),
    Member("u32", "length", "of a line, where it comes from"),
    Member("u32", "lines"),
    Member("u32", "squares", "of 64 x 64, in the whole batch"),
)
