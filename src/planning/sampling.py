"""Chooses a problem's contenders from a pool: the likely winners, and a stratified sample of the rest."""

from collections.abc import Sequence

import numpy as np

from ..backends.base import BANDED, Array, Config
from ..gemm.errors import GemmpickError
from ..gemm.gpu import Gpu
from ..gemm.problem import Family, Problem
from ..model.features.candidates import Candidates
from ..model.features.estimates import Estimator
from ..model.features.extractor import Extractor
from ..model.features.sizes import sizes_of
from ..model.traits import loads_b_early
from .pools import with_launches

# The rest are drawn evenly from these ranges of predicted time over the best.
_STRATA = np.log([1.15, 1.4, 2.0, 4.0])


class Pool:
    """Kernels with all of their launches."""

    def __init__(self, kernels: Sequence[Config], gpu: Gpu, family: Family) -> None:
        self.candidates = Candidates(with_launches(kernels, family))
        self.hardware = self.candidates.hardware(family)
        self.estimator = Estimator(self.hardware, gpu, family)
        places: dict[Config, int] = {}
        self.kernel_of = np.array([places.setdefault(c.kernel, len(places)) for c in self.candidates.configs])
        self.kernels = list(places)

    def extractor_for(self, problem: Problem) -> tuple[Array, Extractor]:
        rows = self.distinct_rows(problem)
        return rows, Extractor(self.hardware.take(rows), self.estimator.gpu, problem.family)

    def distinct_rows(self, problem: Problem) -> Array:
        """The launches that can run the problem, less those whose order of tiles cannot matter for it."""
        h, estimate = self.hardware, self.estimator(sizes := sizes_of(problem))
        default_order = ~h.persistent | (h.raster == BANDED) | ((h.raster == 0) & (h.swizzle == 1))
        several_waves = estimate.tiles.prod(axis=0) * sizes.batch > self.estimator.sms
        useful = default_order | (several_waves & (estimate.tiles.min(axis=0) > 1) & (h.raster != 0))
        useful &= ~h.early_b | loads_b_early(problem)
        useful &= self.candidates.fit(problem, self.estimator.gpu) & ~self.candidates.pad_needlessly(problem)
        if not useful.any():
            raise GemmpickError(f"no kernel of the pool can run {problem}: choose another pool or back end")
        # More parts than K has steps is valid, and worth timing only if the pool has nothing else.
        sensible = useful & (h.split_k <= estimate.k_steps)
        return np.flatnonzero(sensible if sensible.any() else useful)

    def one_launch_each(self, problem: Problem) -> list[Config]:
        """Every kernel, launched early and in the default order unless the estimate favours another."""
        h, rows = self.hardware, self.distinct_rows(problem)
        log_us = np.log(self.estimator(sizes_of(problem)).us)
        order = rows[
            np.argsort(
                (log_us + 0.02 * (h.raster != 0) - 0.001 * (1.0 * h.early_launch + h.early_b))[rows],
                kind="stable",
            )
        ]
        first = np.unique(self.kernel_of[order], return_index=True)[1]
        return [self.candidates.configs[row] for row in order[first]]

    def sample(
        self, rows: Array, log_us: Array, count: int, top_share: float, random: np.random.Generator
    ) -> list[Config]:
        """`count` of `rows`, given a score for each. One kernel's launches do not crowd out the rest."""
        order = np.argsort(log_us)
        kernels = self.kernel_of[rows[order]]
        by_kernel = np.argsort(kernels, kind="stable")
        place = np.empty(len(rows))  # among the launches of the same kernel
        place[by_kernel] = np.arange(len(rows)) - np.searchsorted(kernels[by_kernel], kernels[by_kernel])
        rows, excess = rows[order], log_us[order] - log_us.min()
        top = np.argsort(excess + 0.015 * place)[: round(count * top_share)]

        stratum = np.searchsorted(_STRATA, excess)
        weights = 1 / np.bincount(kernels)[kernels]
        weights /= np.bincount(stratum, weights)[stratum]
        weights[top] = 0
        wanted = min(count - len(top), int(np.count_nonzero(weights)))
        rest = (
            random.choice(len(rows), wanted, replace=False, p=weights / weights.sum()) if wanted else top[:0]
        )
        return [self.candidates.configs[row] for row in rows[np.concatenate([top, rest])]]


def static_plan(
    problems: Sequence[Problem], pool: Pool, per_problem: int | None, random: np.random.Generator
) -> dict[Problem, list[Config]]:
    """Samples by the analytical estimate. With no `per_problem`, every distinct launch is taken."""
    plan = {}
    for problem in problems:
        rows = pool.distinct_rows(problem)
        log_us = np.log(pool.estimator(sizes_of(problem)).us[rows])
        # The estimate is good to about a tenth, and noise of that size keeps its errors out of the choice.
        blurred = log_us + random.normal(0, 0.06, pool.kernel_of.max() + 1)[pool.kernel_of[rows]]
        blurred += random.normal(0, 0.02, len(rows))
        plan[problem] = pool.sample(
            rows, blurred, per_problem or len(rows), 0.7 if per_problem else 1, random
        )
    return plan
