"""Searches a back end's whole valid space, for `scope: full` and for plans."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from ...backends import BACKENDS
from ...backends.base import Array, Columns, Config, Hardware, take
from ...backends.rules import all_met
from ...gemm.gpu import Gpu
from ...gemm.problem import Family, Problem
from ...gemm.request import Request
from ..features.candidates import Candidates, request_limits
from ..features.estimates import Estimator
from ..features.extractor import Extractor, Features
from ..features.sizes import Sizes, sizes_of, within_reach
from ..predictor import pick_score
from ..traits import loads_b_early
from .shortlist import Choice, Shortlist, best_of, scale_of

Score = Callable[[Features], Array]
"""One score for each candidate. Lower is better."""

_BY_ESTIMATE = 40_000
_BY_MODEL = 600
_CHUNK = 2048  # keeps a network's activations in the CPU's cache
_FINDS = 500  # of each back end, that go to the ranker
# The best-looking of 200,000 unmeasured kernels is partly the model's luckiest error, so one of them must
# be predicted this much faster than the catalogue's to displace it.
_UNVERIFIED_MARGIN = 0.03


@lru_cache(maxsize=len(BACKENDS))
def _space(
    backend: str, gpu: Gpu, family: Family, pads: bool, cuts: bool
) -> tuple[Columns, Hardware, Estimator]:
    columns = BACKENDS[backend].kernels(family)
    hardware = BACKENDS[backend].hardware(columns, family)
    kept = (
        ~BACKENDS[backend].spills(columns, family)
        & (hardware.pads == pads)
        & (~hardware.cuts_last_wave | cuts)
    )
    columns, hardware = take(columns, kept), hardware.take(kept)
    # Kernels are compared as if launched early, which is how most of them do best where it is allowed.
    hardware = replace(hardware, early_launch=np.full(len(hardware), not gpu.sm_budget))
    return columns, hardware, Estimator(hardware, gpu, family)


def score_all(hardware: Hardware, sizes: Sizes, gpu: Gpu, family: Family, score: Score) -> Array:
    chunks = (hardware.take(slice(start, start + _CHUNK)) for start in range(0, len(hardware), _CHUNK))
    return np.concatenate([score(Extractor(chunk, gpu, family)(sizes)) for chunk in chunks])


def _lowest(scores: Array, count: int) -> Array:
    rows = np.argpartition(scores, count)[:count] if count < len(scores) else np.arange(len(scores))
    return rows[np.isfinite(scores[rows])]


def search(
    backend_name: str,
    problem: Problem,
    gpu: Gpu,
    score: Score,
    count: int,
    batch_invariant: bool = False,
    cuts: bool = False,
) -> list[Config]:
    """The `count` best configurations, in no order.

    The analytical estimate drops the hopeless kernels, the model scores the rest, and then it scores every
    launch of the best of those. `cuts` admits kernels that cut their last wave, if the score knows them.
    """
    backend, family = BACKENDS[backend_name], problem.family
    sizes = within_reach(sizes_of(problem), family.in_bytes)

    def fitting(columns: Columns, hardware: Hardware, scores: Array) -> Array:
        limits = request_limits(hardware, problem, gpu, batch_invariant)
        fits = all_met({"": backend.fits(columns, problem), **limits})
        return scores if fits is None else np.where(fits, scores, np.inf)

    kernels, hardware, estimator = _space(backend_name, gpu, family, backend.needs_padding(problem), cuts)
    rows = _lowest(fitting(kernels, hardware, estimator(sizes).us), _BY_ESTIMATE)
    if not len(rows):
        return []
    rows = rows[_lowest(score_all(hardware.take(rows), sizes, gpu, family, score), _BY_MODEL)]
    launches = backend.launches(take(kernels, rows), family)
    hardware = backend.hardware(launches, family)
    scores = fitting(launches, hardware, score_all(hardware, sizes, gpu, family, score))
    scores[hardware.early_b & (not loads_b_early(problem))] = np.inf
    return list(backend.from_columns(take(launches, _lowest(scores, count))))


def with_unlisted(choices: list[Choice], shortlist: Shortlist, request: Request) -> list[Choice]:
    """Adds the best that are not on the shortlist, of the back ends that its catalogue has."""
    problem, gpu, options, model = request.problem, request.gpu, request.options, shortlist.model
    backends = (name for name in shortlist.kind.backends if name in shortlist.source.catalogue.backends)
    score, known = partial(model.searcher.member_score, 0), set(shortlist.candidates.configs)
    cuts = model.searcher.has_seen("cuts_last_wave")
    searches = (search(name, problem, gpu, score, _FINDS, options.batch_invariant, cuts) for name in backends)
    if not (found := [config for finds in searches for config in finds if config not in known]):
        return choices
    scale = scale_of(model, gpu, problem.family, [sizes_of(problem)])
    features = Extractor(Candidates(found).hardware(problem.family), gpu, problem.family)(scale.sizes)
    order, first, merged = pick_score(model.searcher.log_us(features)).argsort(), shortlist.favourites, []
    # The favourites of both are ranked alone, so that asking for more never changes the pick.
    for group in slice(first), slice(first, None):
        both = choices[group]
        if len(rows := order[group]):
            log_us = model.predictor.log_us(features.take(rows))[:, None]
            (unlisted,) = best_of(found, rows[None], log_us, scale, options.top_k, not model.format_1)
            both += [choice._replace(score=choice.score + _UNVERIFIED_MARGIN) for choice in unlisted]
        merged += sorted(both, key=lambda choice: choice.score)
    return merged[: options.top_k]
