"""Distils an ensemble into a scout: networks small enough to run on a whole shortlist in every pick.

The scout only decides which few candidates the ensemble looks at. No time that it predicts is shown.
"""

from collections.abc import Sequence

import numpy as np

from ..backends.base import Array
from ..gemm.gpu import Gpu
from ..gemm.problem import Problem
from .candidates import Candidates
from .catalogue import Catalogue
from .features import FEATURES, Extractor
from .predictor import Predictor
from .promotion import probes
from .rankers.base import Examples, Recipe
from .rankers.mlp import fit_mlp

_PROBLEMS_PER_RANGE = 600
_RECIPE = Recipe("mlp", hidden=(40,), epochs=14, members=4)


def distil_scout(
    teacher: Predictor, catalogue: Catalogue, problems: Sequence[Problem], gpu: Gpu
) -> Predictor:
    random, family = np.random.default_rng(1), problems[0].family
    lessons: list[tuple[Array, ...]] = []
    for m_range in range(len(catalogue.shortlists)):
        extractor = Extractor(Candidates(catalogue.shortlist(m_range)).hardware(family), gpu, family)
        for sizes in probes(problems, m_range, _PROBLEMS_PER_RANGE, random):
            matrix, log_estimate = extractor(*sizes)
            group = np.full(len(log_estimate), len(lessons))
            lessons.append((matrix.T, log_estimate, teacher.log_us(matrix, log_estimate).T, group < 0, group))
    examples = Examples(*map(np.concatenate, zip(*lessons, strict=True)))
    return Predictor(fit_mlp(examples, _RECIPE, None), FEATURES, examples.limits)
