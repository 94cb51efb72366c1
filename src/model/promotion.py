"""Chooses the catalogue from the training data."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from ..backends.base import Array, Config
from ..gemm.gpu import Gpu
from ..gemm.problem import Problem
from .candidates import Candidates
from .catalogue import M_EDGES, Catalogue
from .features import Extractor
from .predictor import Predictor, pick_score

SHORTLIST_SIZE = 128
_ENTRANTS = 700
_PROBLEMS_PER_RANGE = 500
_M_RANGES = list(pairwise((0, *M_EDGES, 4 * M_EDGES[-1])))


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


def probes(
    problems: Sequence[Problem], m_range: int, count: int, random: np.random.Generator
) -> Iterator[tuple[int, int, int]]:
    """Sizes to ask the model about: the training problems' own (N, K) pairs, with M drawn from the range."""
    low, high = _M_RANGES[m_range]
    for index in random.permutation(len(problems))[:count]:
        m = high if random.random() < 0.2 else int(random.integers(low + 1, high + 1))
        yield m, problems[index].n, problems[index].k


def choose_catalogue(
    table: pd.DataFrame, predictor: Predictor, gpu: Gpu, keep: tuple[Config, ...] = ()
) -> Catalogue:
    """For each range of M, the winners that together are predicted to cover it best.

    No problem was timed on every kernel, so the model fills in the rest. `keep` were verified for an
    earlier model.
    """
    random = np.random.default_rng(0)
    codes, configs = pd.factorize(table["config"])
    faulty = {config.kernel for config in table.loc[table["faulty"], "config"].unique()}
    sound = np.array([config.kernel not in faulty for config in configs])
    score = np.log(table["us"] * table["spaced_us"].fillna(table["us"] + 2)) / 2
    excess = (score - score.groupby(pd.factorize(table["problem"])[0]).transform("min")).to_numpy()
    timed = ~np.isnan(excess)
    verified = sound & (np.bincount(codes[timed], minlength=len(configs)) > 0)
    log_m = np.log([problem.m for problem in table["problem"]])
    problems: list[Problem] = list(table["problem"].unique())
    family = problems[0].family

    places: dict[Config, int] = {}
    shortlists = []
    for m_range, (low, high) in enumerate(_M_RANGES):
        distance = np.maximum(np.maximum(np.log(low + 1) - log_m, log_m - np.log(high)), 0)
        wins = np.bincount(codes[timed], np.exp(-excess / 0.03 - 2 * distance)[timed], len(configs))
        ranked = [configs[code] for code in np.argsort(-wins, kind="stable") if verified[code]]
        entrants = list(dict.fromkeys([*ranked[:_ENTRANTS], *(c for c in keep if c.kernel not in faulty)]))
        extractor = Extractor(Candidates(entrants).hardware(family), gpu, family)
        asked = probes(problems, m_range, _PROBLEMS_PER_RANGE, random)
        scores = [pick_score(predictor.log_us(*extractor(*sizes))) for sizes in asked]
        chosen = greedy_cover(np.array(scores), SHORTLIST_SIZE)
        shortlists.append(tuple(places.setdefault(entrants[column], len(places)) for column in chosen))
    return Catalogue(tuple(places), M_EDGES, tuple(shortlists))
