"""The candidates for one kind of request, and the choice among them for any number of problems at once."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from ...backends.base import Array, Config
from ...gemm.gpu import Gpu, gpu_named
from ...gemm.problem import Family, plainest_problem
from .. import format_1
from ..catalogue import Setting
from ..features.candidates import Candidates, carried_over, padded_as_needed
from ..features.extractor import Extractor, Features
from ..features.roof import roof_of
from ..features.sizes import Sizes, stacked, within_reach
from ..model import Model
from ..predictor import guarded_score, pick_score
from ..rankers.base import BACK_TO_BACK
from ..scout import Scores
from ..traits import cublas_has
from .sources import Source, timed_as

LONGEST = 256  # a catalogue lists the most useful first, and later ones are for requests that admit fewer
# The scout hands the ranker this many, and more where neither has seen measurements.
_FAVOURITES, _BORROWED_FAVOURITES = 10, 64


class Kind(NamedTuple):
    """All of a request that decides its candidates."""

    setting: Setting
    m_range: int
    backends: tuple[str, ...]
    constant_b: bool
    batch_invariant: bool
    padding: tuple[str, ...] = ()  # the back ends that must pad the operands


class Choice(NamedTuple):
    config: Config
    score: float
    us: float  # back to back


class Chosen(NamedTuple):
    choices: list[Choice]  # the best first
    cublas_us: float | None


class Scale(NamedTuple):
    """Problems as a model sees them, and the way back from its predictions to their times."""

    sizes: Sizes
    log_copies: Array | None  # of the part that is within reach, unless that is all
    log_least_us: Array

    def log_us(self, predicted: Array) -> Array:
        """From and to (..., problem, candidate)."""
        whole = predicted if self.log_copies is None else predicted + self.log_copies
        return np.maximum(whole, self.log_least_us)


def scale_of(model: Model, gpu: Gpu, family: Family, problems: Sequence[Sizes]) -> Scale:
    """One problem's sizes stay plain integers, on which arithmetic is quicker than on arrays."""
    roof, in_bytes = roof_of(gpu, family), family.in_bytes
    parts = problems if model.format_1 else [within_reach(sizes, in_bytes) for sizes in problems]
    whole = problems[0] if len(problems) == 1 else stacked(problems)
    least = np.log(roof.least_us(whole)).reshape(-1, 1)
    if parts == problems:
        return Scale(whole, None, least)
    part = parts[0] if len(parts) == 1 else stacked(parts)
    return Scale(part, least - np.log(roof.least_us(part)).reshape(-1, 1), least)


class Shortlist:
    def __init__(self, source: Source, kind: Kind, listed: Sequence[tuple[int, Config]]) -> None:
        """`listed` has each configuration with its place in the source's shortlist."""
        self.source, self.model, self.kind = source, source.model, kind
        self.gpu, family = gpu_named(kind.setting.gpu), kind.setting.family
        self.candidates = Candidates([config for _, config in listed])
        self._cublas = self.model.cublas if cublas_has(family) else None
        hardware = self.candidates.hardware(family)
        self.extractor = Extractor(hardware, self.gpu, family)
        scout = self.model.scout
        self._scout: Scores | None = scout.on(hardware, self.extractor) if scout else None
        measured = Setting(source.setting.gpu, timed_as(source.setting.family)) == (
            self.gpu.name,
            timed_as(family),
        )
        self.favourites = (_FAVOURITES if measured else _BORROWED_FAVOURITES) if self._scout else len(listed)
        # The scout can misjudge what a copy costs, so its best with a copy and without are both kept.
        in_place = hardware.reads_in_place & ~hardware.pads
        self._ways = () if in_place.all() or self.model.format_1 else (in_place, ~in_place)
        if old := self.model.format_1:
            polynomials = old.polynomials[kind.m_range][[place for place, _ in listed]]
            self._scout = format_1.polynomial_scout(polynomials, hardware, self.extractor)
            fitted = source.setting == kind.setting and not (
                family.batched or self.model.training["initial_model"]
            )
            self.favourites = format_1.FAVOURITES if fitted else format_1.BORROWED_FAVOURITES

    def choose(self, problems: Sequence[Sizes], fit: Array, top_k: int) -> list[Chosen]:
        """For each problem, the best `top_k` of the rows `fit`, or all of them.

        The favourites come first and are ranked alone, so that asking for more never changes the pick.
        """
        scale = scale_of(self.model, self.gpu, self.kind.setting.family, problems)
        described = self.extractor.of_problems(scale.sizes)
        count = self.favourites
        if self._scout and len(fit) > count:
            scores = self._scout(scale.sizes, described)
            scores = scores if len(fit) == scores.shape[1] else scores[:, fit]
            for way in self._ways:
                if len(columns := np.flatnonzero(way[fit])):
                    scores[np.arange(len(scores)), columns[scores[:, columns].argmin(axis=1)]] = 0
            rows = fit[scores.argpartition(count, axis=1)]
        else:
            rows = np.broadcast_to(fit, (len(problems), len(fit)))
        choices = self._ranked(scale, described, np.sort(rows[:, :count], axis=1), top_k)
        if min(top_k, len(fit)) > count:
            others = self._ranked(scale, described, np.sort(rows[:, count:], axis=1), top_k - count)
            choices = [first + rest for first, rest in zip(choices, others, strict=True)]
        cublas_us = [None] * len(problems)
        if cublas := self._cublas:
            log_us = cublas.log_us(described, len(problems))[BACK_TO_BACK, :, None]
            cublas_us = np.exp(scale.log_us(log_us)).ravel().tolist()
        return list(map(Chosen, choices, cublas_us))

    def _ranked(self, scale: Scale, described: Features, rows: Array, top_k: int) -> list[list[Choice]]:
        log_us = self.model.predictor.on_rows(self.extractor, scale.sizes, rows, described)
        return best_of(self.candidates.configs, rows, log_us, scale, top_k, not self.model.format_1)


def best_of(
    configs: Sequence[Config], rows: Array, log_us: Array, scale: Scale, top_k: int, guarded: bool
) -> list[list[Choice]]:
    """For each problem, from its places in `configs` and the ranker's times for them."""
    least = np.minimum.reduce(log_us[BACK_TO_BACK], axis=1, keepdims=True)
    scores = guarded_score(log_us, least) if guarded else pick_score(log_us)
    best = np.arange(len(rows))[:, None], scores.argsort(axis=1, kind="stable")[:, :top_k]
    us = np.exp(scale.log_us(log_us[BACK_TO_BACK][best]))
    chosen = map(configs.__getitem__, rows[best].ravel().tolist())
    choices = list(map(Choice, chosen, scores[best].ravel().tolist(), us.ravel().tolist()))
    each = us.shape[1]
    return [choices[start : start + each] for start in range(0, len(choices), each)]


def shortlist_of(source: Source, kind: Kind) -> Shortlist | None:
    """None if the source has no candidate for such a request."""
    gpu, family = gpu_named(kind.setting.gpu), kind.setting.family
    listed = carried_over(source.catalogue.shortlist(kind.m_range), source.setting.family, family, gpu)
    listed = [(place, config) for place, config in listed if config.backend in kind.backends]
    listed = padded_as_needed(listed, family, kind.padding)
    promised = replace(plainest_problem(family), constant_b=kind.constant_b)
    candidates = Candidates([config for _, config in listed])
    usable = np.array(
        [not reason for reason in candidates.rejections(promised, None, kind.batch_invariant)], bool
    )
    if not source.model.format_1:
        usable &= ~candidates.spill(family)
        usable &= usable.cumsum() <= LONGEST
    return Shortlist(source, kind, list(compress(listed, usable))) if usable.any() else None
