"""What a reader yields, and the column-major convention that several formats share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...gemm.errors import InputError
from ...gemm.problem import Problem, parse_problem
from ...gemm.values import integer

Fields = dict[str, Any]


class Entry(NamedTuple):
    place: str
    reading: Problem | str  # or why there is none
    calls: int = 1
    passed_over: tuple[str, ...] = ()  # the names of fields that mean nothing here


@dataclass(frozen=True)
class Given:
    """What the user adds to a file."""

    tokens: tuple[int, ...] = (1, 16, 128)
    tp: int = 1
    training: bool = False
    dims: Mapping[str, int] = field(default_factory=dict)
    defaults: Mapping[str, object] = field(default_factory=dict)  # for the problem fields that it lacks


def entry(place: str, read: Callable[[], Fields], given: Given) -> Entry:
    """`read` gives a problem's fields and perhaps `count` and `passed_over`, or raises InputError."""
    try:
        fields = read()
        calls = integer("count", fields.pop("count", 1), high=2**63)
        passed_over = fields.pop("passed_over", ())
        return Entry(place, parse_problem({**given.defaults, **fields}), calls, passed_over)
    except InputError as error:
        return Entry(place, str(error))


def from_column_major(m: Any, n: Any, k: Any, transa: bool, transb: bool) -> Fields:
    """A column-major C[m,n] is the same memory as a row-major D[n,m], so the operands trade places."""
    return {"m": n, "n": m, "k": k, "layout": "TN"[transb] + "TN"[transa]}
