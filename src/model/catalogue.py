"""The catalogue: configurations that ran correctly on a GPU, with a shortlist for each range of M."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from ..backends.base import Array, Config

# The last M of each range but the last. Tile widths double, and so do these.
M_EDGES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048)


@dataclass(frozen=True)
class Catalogue:
    configs: tuple[Config, ...]
    m_edges: tuple[int, ...]
    shortlists: tuple[tuple[int, ...], ...]  # places in `configs`
    scouts: tuple[Array, ...]  # the scout's weights for each shortlist

    @cached_property
    def backends(self) -> frozenset[str]:
        return frozenset(self.backend_counts)

    @cached_property
    def backend_counts(self) -> Counter[str]:
        return Counter(config.backend for config in self.configs)

    def range_of(self, m: int) -> int:
        return bisect_left(self.m_edges, m)

    def shortlist(self, m_range: int) -> list[Config]:
        return [self.configs[place] for place in self.shortlists[m_range]]
