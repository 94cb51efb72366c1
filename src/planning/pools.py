"""The sets of kernels that a plan draws from. Compiling is the cost, so a pool is chosen first."""

from collections.abc import Sequence

import numpy as np

from ..backends import BACKENDS
from ..backends.base import Config, take
from ..gemm.problem import Family


def all_kernels(backends: Sequence[str], family: Family) -> list[Config]:
    return [
        kernel
        for backend in (BACKENDS[name] for name in backends)
        for kernel in backend.from_columns(backend.kernels(family))
    ]


def promising_kernels(backends: Sequence[str], family: Family) -> list[Config]:
    """What each back end expects to do well, from its hardware's rules of thumb."""
    kernels: list[Config] = []
    for backend in (BACKENDS[name] for name in backends):
        space = backend.kernels(family)
        kernels += backend.from_columns(take(space, backend.promising(space, family)))
    return kernels


def random_kernels(
    backends: Sequence[str], family: Family, count: int, random: np.random.Generator, stratified: bool
) -> list[Config]:
    """A sample of the whole space, in equal shares from the back ends.

    Most of the space is small tiles with many stages in large clusters. A stratified sample gives each tile
    shape and cluster size the same chance, however many kernels have it.
    """
    kernels: list[Config] = []
    for backend in (BACKENDS[name] for name in backends):
        space = backend.kernels(family)
        h = backend.hardware(space, family)
        weights = np.ones(len(h))
        if stratified:
            strata = np.ravel_multi_index(
                (h.tile_m, h.tile_n, h.tile_k, h.cluster_m * h.cluster_n), (1024,) * 4
            )
            _, stratum, sizes = np.unique(strata, return_inverse=True, return_counts=True)
            weights /= sizes[stratum]
        rows = random.choice(
            len(h), min(count // len(backends), len(h)), replace=False, p=weights / weights.sum()
        )
        kernels += backend.from_columns(take(space, rows))
    return kernels


def with_launches(kernels: Sequence[Config], family: Family) -> list[Config]:
    """Every way to launch each of the kernels."""
    configs: list[Config] = []
    for name, backend in BACKENDS.items():
        if own := [kernel for kernel in dict.fromkeys(kernels) if kernel.backend == name]:
            configs += backend.from_columns(backend.launches(backend.to_columns(own), family))
    return configs
