"""How many calls our kernels ran, and why the others went to torch."""

from collections import defaultdict
from typing import NamedTuple

LAUNCHED = "launched"
calls: defaultdict[str, int] = defaultdict(int)


class Declined(Exception):
    """A call is left to torch. Its argument is the reason, under which it is counted."""


class Counts(NamedTuple):
    launched: int
    fallbacks: dict[str, int]


def counts() -> Counts:
    """Since the last reset. A CUDA graph's calls count when it is captured, and not when it is replayed."""
    fallbacks = dict(calls)
    return Counts(fallbacks.pop(LAUNCHED, 0), fallbacks)


def reset_counts() -> None:
    calls.clear()
