"""A first plan for kernels that the model has not measured, where neither it nor the estimate can be trusted.

A catalogue will hold only kernels that were timed, so the pool must cover several guesses at the truth.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from ..backends.base import Array, Config
from ..gemm.bands import band_of
from ..gemm.errors import GemmpickError
from ..gemm.gpu import Gpu
from ..gemm.problem import Problem
from ..model.features.candidates import Candidates, padded_as_needed, padding_backends
from ..model.features.extractor import Extractor, Features
from ..model.features.sizes import sizes_of
from ..model.picking.selector import Selector
from ..model.picking.whole_space import search
from ..model.predictor import pick_score
from ..model.training.catalogues import greedy_cover
from .pools import promising_kernels
from .sampling import Pool

_ESTIMATES_SHARE = 0.35  # of a score; the ranker knows more, even of what it has not seen
# By how much a log time may be wrong for one kernel, and for all kernels that are alike in some way.
_DOUBT, _SHARED_DOUBT = 0.04, 0.1
_GUESSES = 5
_BAND_WEIGHTS = (1.6, 1, 0.8, 0.8)  # decode matters most, and its kernels differ in ways that no score sees
_JUDGED_PROBLEMS, _KERNELS_PER_SEARCH, _FINDS = 160, 12, 40
_TOP_SHARE = 0.75
_LATE_LAUNCH = 0.08  # it seldom wins, and another kernel says more than another launch of the same one
_BARRED = 1e3


def _doubts(of_kernels: Array, random: np.random.Generator) -> Array:
    """An error for each kernel, from their features."""
    varying = of_kernels[of_kernels.std(axis=1) > 1e-4]
    standard = (varying - varying.mean(axis=1, keepdims=True)) / varying.std(axis=1, keepdims=True)
    tilt = random.normal(0, _SHARED_DOUBT / np.sqrt(max(len(varying), 1)), len(varying))
    return tilt @ standard + random.normal(0, _DOUBT, of_kernels.shape[1])


class Explorer:
    """For problems of one family that all need padding, or that all do not.

    `only` has the values that some of the kernels' features must have.
    """

    def __init__(
        self,
        selector: Selector,
        gpu: Gpu,
        backend: str,
        problems: Sequence[Problem],
        only: Mapping[str, int] = {},
    ) -> None:
        self._gpu, self._backend, self._problems, self._only = gpu, backend, problems, only
        self._family = problems[0].family
        self._source = selector.sources.nearest(gpu, self._family, [backend])

    def plan(
        self, kernels: int, per_problem: int, random: np.random.Generator
    ) -> dict[Problem, list[Config]]:
        pool, plan = Pool(self._pool(kernels, random), self._gpu, self._family), {}
        of_kernels = Extractor(
            Candidates(pool.kernels).hardware(self._family), self._gpu, self._family
        ).of_kernels
        for problem in self._problems:
            rows, extractor = pool.extractor_for(problem)
            doubts = _doubts(of_kernels, random)[pool.kernel_of[rows]]
            scores = self._score(extractor(sizes_of(problem))) + doubts + random.normal(0, 0.01, len(rows))
            scores += _LATE_LAUNCH * ~pool.hardware.early_launch[rows]
            plan[problem] = pool.sample(rows, scores, per_problem, _TOP_SHARE, random)
        return plan

    def _admits(self, given: Features) -> Array:
        wanted = (given.matrix[given.names.index(name)] == value for name, value in self._only.items())
        return np.logical_and.reduce([np.ones(len(given.log_estimate), bool), *wanted])

    def _score(self, given: Features) -> Array:
        learned = pick_score(self._source.model.predictor.log_us(given))
        return learned + _ESTIMATES_SHARE * (given.log_estimate - learned) + _BARRED * ~self._admits(given)

    def _offered(self, searches: int) -> Candidates:
        """The nearest catalogue's kernels, the back end's rules of thumb, and finds in its whole space."""
        gpu, family, name, first = self._gpu, self._family, self._backend, self._problems[0]
        known = [*self._source.kernels_for(family, gpu), *promising_kernels([name], family)]
        listed = [(0, config.kernel) for config in known if config.backend == name]
        offered = [config for _, config in padded_as_needed(listed, family, padding_backends([name], first))]
        for problem in self._problems[:searches]:
            offered += [each.kernel for each in search(name, problem, gpu, self._score, _FINDS, cuts=True)]
        each = Candidates(list(dict.fromkeys(offered)))
        usable = np.equal(each.rejections(first), "") & ~each.spill(family)
        if self._only:  # a feature may have its value on only some of the problems
            extractor = Extractor(each.hardware(family), gpu, family)
            usable &= np.any([self._admits(extractor(sizes_of(p))) for p in self._problems], axis=0)
        if not usable.any():
            raise GemmpickError(f"the {name} back end has no such kernel for {first}")
        return Candidates(list(compress(each.configs, usable)))

    def _pool(self, size: int, random: np.random.Generator) -> list[Config]:
        offered, judged = self._offered(-(-size // _KERNELS_PER_SEARCH)), self._problems[:_JUDGED_PROBLEMS]
        hardware = replace(
            offered.hardware(self._family), early_launch=np.full(len(offered), not self._gpu.sm_budget)
        )
        extractor = Extractor(hardware, self._gpu, self._family)
        scores = np.array([self._score(extractor(sizes_of(problem))) for problem in judged])
        scores += _BARRED * ~offered.able(judged, self._gpu)
        bands = np.array([band_of(sizes_of(problem).m) for problem in judged])
        weights = np.bincount(bands, minlength=len(_BAND_WEIGHTS)) * _BAND_WEIGHTS
        chosen: list[int] = []
        for turn, band in enumerate(turns := np.tile(np.flatnonzero(weights), _GUESSES)):
            wanted = round(size * weights[turns[: turn + 1]].sum() / weights[turns].sum()) - len(chosen)
            is_first = band not in turns[:turn]  # that guess believes the scores
            believed = scores[bands == band] + (0 if is_first else _doubts(extractor.of_kernels, random))
            if len(left := np.setdiff1d(np.arange(len(offered)), chosen)):
                chosen += left[greedy_cover(believed[:, left], wanted)].tolist()
        return [offered.configs[row] for row in chosen]
