"""Chooses a catalogue from the training data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np
import pandas as pd

from ...backends.base import Array, Config
from ...gemm.gpu import Gpu, gpu_named
from ...gemm.problem import Problem
from ..catalogue import Catalogue, Setting
from ..features.candidates import Candidates
from ..features.extractor import Extractor
from ..features.sizes import sizes_of, stacked, within_reach
from ..picking.shortlist import LONGEST
from ..predictor import Predictor, pick_score
from .probes import M_RANGES, odd_sides, probes
from .table import problem_numbers

_FEWEST = 128  # of a back end on a shortlist; it has more for as long as they gain anything
_SPARE = 1.5  # problems that the probes did not include will want others
_HOPELESS = 0.6  # it does not matter how much further than this a log time is from the best
# Both grow with the data, since a catalogue from few timings has few kernels to tell apart.
_ENTRANTS, _PROBES = (300, 1200), (240, 1000)
_TIMINGS_PER_ENTRANT, _TIMINGS_PER_PROBE = 32, 45
_TREES_SLOWER = 6


def greedy_cover(log_us: Array, count: int, incumbent: Array | None = None) -> list[int]:
    """Columns of (problem, candidate), each the one that most lowers the mean of the row minima so far."""
    best = log_us.max(axis=1) if incumbent is None else incumbent
    # Once nothing lowers the minima, the candidate that is closest to them most often comes next.
    nearness = 1e-4 * np.exp((log_us.min(axis=1, keepdims=True) - log_us) / 0.02).mean(axis=0)
    chosen: list[int] = []
    for _ in range(min(count, log_us.shape[1])):
        merit = nearness - np.minimum(log_us, best[:, None]).mean(axis=0, dtype=np.float64)
        merit[chosen] = -np.inf
        chosen.append(int(merit.argmax()))
        best = np.minimum(best, log_us[:, chosen[-1]])
    return chosen


def _scores(entrants: Candidates, asked: Sequence[Problem], predictor: Predictor, gpu: Gpu) -> Array:
    """As (problem, entrant), for entrants of one back end. Infinite where one cannot run the problem."""
    family, fit = asked[0].family, entrants.able(asked, gpu)
    hardware = entrants.hardware(family)
    if hardware.pads.any():
        fit &= ~np.array([entrants.pad_needlessly(problem) for problem in asked])
    scores = np.full(fit.shape, np.inf, dtype=np.float32)
    if len(taken := np.flatnonzero(fit.any(axis=1))):
        sizes = stacked([within_reach(sizes_of(asked[row]), family.in_bytes) for row in taken])
        scores[taken] = pick_score(predictor.on_all(Extractor(hardware, gpu, family), sizes))
    return np.where(fit, scores, np.inf)


def _excess(scores: Array) -> Array:
    return np.minimum(scores - np.nan_to_num(scores.min(axis=1, keepdims=True), posinf=0), _HOPELESS)


def _shortlist(
    entrants: Sequence[list[Config]], asked: Sequence[Problem], predictor: Predictor, gpu: Gpu
) -> list[Config]:
    """A cover by all back ends together, and then by each alone, since a request may admit no other."""
    scores = [_scores(Candidates(own), asked, predictor, gpu) for own in entrants]
    covers = []
    for own, excess in zip(entrants, map(_excess, scores), strict=True):
        columns = greedy_cover(excess, LONGEST)
        loss = np.minimum.accumulate(excess[:, columns], axis=1).mean(axis=0)
        useful = round(_SPARE * np.count_nonzero(loss > loss[-1] + 1e-5))
        covers.append([own[column] for column in columns[: max(_FEWEST, useful)]])
    together = []
    if (contested := np.sum([np.isfinite(each).any(axis=1) for each in scores], axis=0) > 1).any():
        everyone = list(chain(*entrants))
        together = [
            everyone[column] for column in greedy_cover(_excess(np.hstack(scores)[contested]), LONGEST)
        ]
    return list(dict.fromkeys([*together, *filter(None, chain(*zip_longest(*covers)))]))


def choose_catalogue(
    table: pd.DataFrame, setting: Setting, predictor: Predictor, earlier: Catalogue | None = None
) -> Catalogue:
    """For each range of M, the kernels near the best in `table` that together are predicted to cover it.

    No problem was timed on every kernel, so the ranker fills in the rest. Those of `earlier` stay eligible.
    """
    random, gpu, family = np.random.default_rng(0), gpu_named(setting.gpu), setting.family
    codes, configs = pd.factorize(table["config"])
    faulty = {config.kernel for config in table.loc[table["faulty"], "config"].unique()}
    score = np.log(table["us"] * table["spaced_us"].fillna(table["us"] + 2)) / 2
    rivals = [problem_numbers(table), np.array([config.backend for config in configs])[codes]]
    excess = (score - score.groupby(rivals).transform("min")).to_numpy()
    timed = ~np.isnan(excess)
    verified = np.bincount(codes[timed], minlength=len(configs)) > 0
    problem_codes, problems = pd.factorize(table["problem"])
    log_m = np.log([sizes_of(problem).m for problem in problems])[problem_codes]
    known = Candidates([*configs, *(earlier.configs if earlier else ())])
    sound = {
        c
        for c, spills in zip(known.configs, known.spill(family), strict=True)
        if not spills and c.kernel not in faulty
    }
    # Each way to load or to divide the work has its own places, which older measurements cannot crowd.
    h = known.hardware(family)
    ways = dict(zip(known.configs, zip(h.pads, h.cuts_last_wave, h.reads_in_place, strict=True), strict=True))
    most = int(np.clip(len(table) // _TIMINGS_PER_ENTRANT, *_ENTRANTS))
    count = int(np.clip(len(table) // _TIMINGS_PER_PROBE, *_PROBES))
    count //= _TREES_SLOWER if predictor.ranker.storage == "trees" else 1

    shortlists = []
    for m_range, (low, high) in enumerate(M_RANGES):
        distance = np.maximum(np.maximum(np.log(low + 1) - log_m, log_m - np.log(high)), 0)
        wins = np.bincount(codes[timed], np.exp(-excess / 0.04 - 2 * distance)[timed], len(configs))
        ranked = [configs[code] for code in np.argsort(-wins, kind="stable") if verified[code]]
        entered, chosen = Counter[object](), []
        for config in filter(sound.__contains__, ranked):
            entered[config.backend, ways[config]] += 1
            chosen += [config] * (entered[config.backend, ways[config]] <= most)
        entrants: dict[object, list[Config]] = {}  # no problem is open to both those that pad and the others
        for config in (*chosen, *filter(sound.__contains__, earlier.shortlist(m_range) if earlier else ())):
            entrants.setdefault((config.backend, ways[config][0]), []).append(config)
        asked = probes(family, m_range, count, random, list(problems))
        for _ in range(4):
            asked += probes(family, m_range, count // 12, random, list(problems), odd_sides(family, random))
        # Most M admit only the kernels that copy A, so no draw may leave them out.
        if family.layout[0] == "N":
            asked += probes(family, m_range, count // 3, np.random.default_rng(m_range), list(problems), "m")
        asked[::3] = [replace(problem, constant_b=True) for problem in asked[::3]]
        shortlists.append(
            _shortlist([list(dict.fromkeys(own)) for own in entrants.values()], asked, predictor, gpu)
        )
    return Catalogue.of(shortlists)
