"""Plans for the gaps in a catalogue: problems on which the ranker prefers a kernel that was never timed."""

from dataclasses import replace
from itertools import compress

import numpy as np

from gemmpick.gemm.gpu import H100_SXM
from gemmpick.gemm.problem import Family
from gemmpick.model.features.candidates import Candidates
from gemmpick.model.features.extractor import Extractor
from gemmpick.model.features.sizes import sizes_of, stacked
from gemmpick.model.picking.whole_space import search
from gemmpick.model.predictor import pick_score
from gemmpick.model.training.catalogues import greedy_cover
from gemmpick.planning.active import active_plan
from gemmpick.planning.pools import promising_kernels
from gemmpick.planning.sampling import Pool

KERNELS_PER_SEARCH, FINDS, CONTENDERS = 3, 24, 12
LEAST_GAIN, BARRED = 0.005, 1e3


def scores_of(predictor, kernels, problems):
    """As (problem, kernel), when launched early."""
    each, family = Candidates(kernels), problems[0].family
    hardware = replace(each.hardware(family), early_launch=np.ones(len(each), bool))
    sizes = stacked(list(map(sizes_of, problems)))
    scores = pick_score(predictor.on_all(Extractor(hardware, H100_SXM, family), sizes))
    return np.where(each.able(problems, H100_SXM), scores, BARRED).astype(np.float32)


def catalogued(selector, backend, family):
    """The counterparts in that family of its nearest catalogue, and of the plain family's."""
    sources = (selector.sources.nearest(H100_SXM, each, [backend]) for each in (family, Family()))
    return [source.kernels_for(family, H100_SXM) for source in sources]


def usable(backend, configs, family):
    """The back end's kernels among them that neither spill nor pad."""
    each = Candidates(list(dict.fromkeys(config.kernel for config in configs if config.backend == backend)))
    return list(compress(each.configs, ~each.spill(family) & ~each.hardware(family).pads))


def gap_plan(selector, backend, problems, count, random):
    """The `count` kernels that gain most over the catalogue, each on the problem where it gains most.

    The problems are of one family, and none needs padding.
    """
    family, predictor = problems[0].family, selector.model.predictor
    own, plain = catalogued(selector, backend, family)
    known, offered = usable(backend, own, family), [*plain, *promising_kernels([backend], family)]
    for problem in problems[: count // KERNELS_PER_SEARCH]:
        offered += search(
            backend, problem, H100_SXM, lambda given: pick_score(predictor.log_us(given)), FINDS, cuts=True
        )
    new = sorted(set(usable(backend, offered, family)) - set(known), key=lambda kernel: kernel.name)
    listed, scores = scores_of(predictor, known, problems).min(axis=1), scores_of(predictor, new, problems)
    columns = greedy_cover(scores, count, listed)
    gains, winners = listed - scores[:, columns].min(axis=1), scores[:, columns].argmin(axis=1)
    hardest = {winners[row]: row for row in np.argsort(gains) if gains[row] > LEAST_GAIN}
    added = [new[columns[place]] for place in hardest]
    print(
        f"{family.name}: {len(added)} kernels should gain {np.maximum(gains, 0).mean():.1%},"
        f" and over 10% on {(gains > 0.1).mean():.1%} of the problems"
    )
    pool = Pool([*known, *added], H100_SXM, family)
    chosen = [problems[row] for row in hardest.values()]
    return active_plan(predictor, chosen, pool, set(added), CONTENDERS, None, random)
