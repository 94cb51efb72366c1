"""Chooses the catalogue from the training data."""

import numpy as np
import pandas as pd

from ..backends.base import Array, Config
from ..gemm.gpu import Gpu
from ..gemm.problem import Problem
from ..gemm.request import MAX_TOP_K
from .candidates import Candidates
from .catalogue import M_EDGES, Catalogue
from .features import Extractor
from .predictor import Predictor, pick_score

SHORTLIST_SIZE = MAX_TOP_K
_ENTRANTS = 700
_PROBLEMS_PER_RANGE = 300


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


def choose_catalogue(
    table: pd.DataFrame, predictor: Predictor, gpu: Gpu, keep: tuple[Config, ...] = ()
) -> Catalogue:
    """For each range of M, the winners that together are predicted to cover it best.

    No problem was timed on every kernel, so the model fills in the rest. It is asked about the training
    problems' own (N, K) pairs, with M drawn from the range. `keep` were verified for an earlier model.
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
    for low, high in zip((0, *M_EDGES), (*M_EDGES, 4 * M_EDGES[-1]), strict=True):
        distance = np.maximum(np.maximum(np.log(low + 1) - log_m, log_m - np.log(high)), 0)
        wins = np.bincount(codes[timed], np.exp(-excess / 0.03 - 2 * distance)[timed], len(configs))
        ranked = [configs[code] for code in np.argsort(-wins, kind="stable") if verified[code]]
        entrants = list(dict.fromkeys([*ranked[:_ENTRANTS], *(c for c in keep if c.kernel not in faulty)]))
        extractor = Extractor(Candidates(entrants).hardware(family), gpu, family)
        scores = []
        for index in random.permutation(len(problems))[:_PROBLEMS_PER_RANGE]:
            m = high if random.random() < 0.2 else int(random.integers(low + 1, high + 1))
            scores.append(pick_score(predictor.log_us(*extractor(m, problems[index].n, problems[index].k))))
        chosen = greedy_cover(np.array(scores), SHORTLIST_SIZE)
        shortlists.append(tuple(places.setdefault(entrants[column], len(places)) for column in chosen))
    return Catalogue(tuple(places), M_EDGES, tuple(shortlists))
