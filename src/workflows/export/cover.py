"""Chooses a few columns of a matrix, so that the sum of each row's least cost among them is small."""

import numpy as np

from ...backends.base import Array

# Random restarts get about this many cells of the matrix to look at, and are no more than _RESTARTS.
_RESTART_CELLS, _RESTARTS = 2e8, 200
_NO_GAIN = 1e-9


def choose_columns(costs: Array, limit: int) -> list[int]:
    """At most `limit`, by local search. A row is left with an infinite cost only as a last resort."""
    finite = np.isfinite(costs)
    costs = np.where(finite, costs, 2 * np.where(finite, costs, 0).max(axis=1).sum())
    if len(favourites := sorted(set(costs.argmin(axis=1).tolist()))) <= limit:
        return favourites
    random, best = np.random.default_rng(0), _settle(costs, [], limit)
    for _ in range(min(int(_RESTART_CELLS / (costs.size * limit)), _RESTARTS)):
        kept = random.permutation(best)[3:].tolist()
        other = _settle(costs, [*kept, int(random.choice(favourites))], limit)
        best = min(best, other, key=lambda chosen: _total(costs, chosen))
    return sorted(set(best))


def _settle(costs: Array, chosen: list[int], limit: int) -> list[int]:
    """Fills the set greedily, and then exchanges one column at a time for as long as that helps."""
    while len(chosen) < limit:
        chosen = [*chosen, _best_addition(costs, chosen)]
    unchanged = 0
    while unchanged < limit:
        other = [*chosen[1:], _best_addition(costs, chosen[1:])]
        helps = _total(costs, other) < _total(costs, chosen) * (1 - _NO_GAIN)
        chosen, unchanged = (other, 0) if helps else ([*chosen[1:], chosen[0]], unchanged + 1)
    return chosen


def _best_addition(costs: Array, chosen: list[int]) -> int:
    least = costs[:, chosen].min(axis=1, initial=np.inf, keepdims=True)
    return int(np.minimum(costs, least).sum(axis=0).argmin())


def _total(costs: Array, chosen: list[int]) -> float:
    return float(costs[:, chosen].min(axis=1).sum())
