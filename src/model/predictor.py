"""A ranker with the features that it was trained on: from features to times."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..backends.base import Array
from .features.extractor import Extractor, Features
from .features.sizes import Sizes
from .rankers.base import ALL_MEMBERS, BACK_TO_BACK, SPACED, Ranker

AT_ONCE = 1024  # candidates whose features are made together, which spreads NumPy's cost per call
_IN_CACHE = 160  # and those in one call of a ranker
_MOST_GIVEN_UP = 0.03


def corrects_estimate(features: tuple[str, ...]) -> bool:
    """The structural set is an ablation, and must not get the estimate through its target either."""
    return "log_floor_us" in features


@dataclass(frozen=True)
class Predictor:
    ranker: Ranker
    features: tuple[str, ...]
    limits: Array  # (2, feature, 1): the least and the greatest value in training
    _rows: dict[tuple[str, ...], Array | slice] = field(default_factory=dict, init=False, compare=False)

    def outputs(self, given: Features, which: slice = ALL_MEMBERS, lists: int = 1) -> Array:
        """The ranker's own. It finds its features by name, and the other arguments are the ranker's."""
        if (rows := self._rows.get(given.names)) is None:
            places, count = np.array([given.names.index(name) for name in self.features]), len(self.features)
            rows = self._rows[given.names] = slice(count) if given.names[:count] == self.features else places
        found = given.matrix[rows] if isinstance(rows, slice) else given.matrix.take(rows, axis=0)
        # Past what it has seen, the ranker's correction stays level and the estimate carries on alone.
        inputs = np.maximum(found, self.limits[0])
        return self.ranker.predict(np.minimum(inputs, self.limits[1], out=inputs), which, lists)

    def has_seen(self, feature: str) -> bool:
        """Whether the feature was ever above 0 in training."""
        return feature in self.features and self.limits[1, self.features.index(feature), 0] > 0

    def members(self, given: Features, which: slice = ALL_MEMBERS, lists: int = 1) -> Array:
        """Log times as (ensemble member, timing style, candidate)."""
        log_us = self.outputs(given, which, lists)
        log_us = log_us + given.log_estimate if self._corrects_estimate else log_us
        return log_us if given.log_least is None else np.maximum(log_us, given.log_least)

    @cached_property
    def _corrects_estimate(self) -> bool:
        return corrects_estimate(self.features)

    def log_us(self, given: Features, lists: int = 1) -> Array:
        """As (timing style, candidate)."""
        members = self.members(given, lists=lists)
        return members[0] if len(members) == 1 else np.add.reduce(members) / len(members)

    def on_rows(self, extractor: Extractor, sizes: Sizes, rows: Array, of_problems: Features) -> Array:
        """As (timing style, problem, candidate). `rows` has the extractor's candidates for each problem."""
        (problems, each), described = rows.shape, of_problems.matrix
        if isinstance(sizes.m, np.ndarray):
            sizes, described = (
                Sizes._make(field.repeat(each) for field in sizes),
                described.repeat(each, axis=1),
            )
        features, step = extractor(sizes, rows.ravel(), described), max(_IN_CACHE // each, 1)
        if problems <= step:
            return self.log_us(features, problems).reshape(-1, problems, each)
        parts = (features.take(slice(at * each, (at + step) * each)) for at in range(0, problems, step))
        log_us = [self.log_us(part, len(part.log_estimate) // each) for part in parts]
        return np.concatenate(log_us, axis=1).reshape(-1, problems, each)

    def on_all(self, extractor: Extractor, sizes: Sizes) -> Array:
        """The same for every candidate on every problem."""
        rows = np.arange(extractor.of_kernels.shape[1])[None]
        if np.ndim(sizes.m) == 0:
            return self.on_rows(extractor, sizes, rows, extractor.of_problems(sizes))
        step, described = max(AT_ONCE // rows.size, 1), extractor.of_problems(sizes)
        parts = []
        for start in range(0, len(sizes.m), step):
            part = sizes.take(taken := slice(start, start + step))
            parts.append(
                self.on_rows(extractor, part, rows.repeat(len(part.m), axis=0), described.take(taken))
            )
        return np.concatenate(parts, axis=1)

    def member_score(self, turn: int, given: Features) -> Array:
        """The pick score from one member, taken in turn: rougher than the ensemble's, and quicker."""
        member = turn % self.ranker.size
        return pick_score(self.members(given, slice(member, member + 1))[0])


def pick_score(log_us: Array) -> Array:
    """The log of the geometric mean of the two styles, which are the first axis. The lowest is picked."""
    return (log_us[BACK_TO_BACK] + log_us[SPACED]) / 2


def guarded_score(log_us: Array, least: Array) -> Array:
    """The time that a user is shown is back to back, so a pick seldom gives up much of the `least` such."""
    return pick_score(log_us) + 4 * np.maximum(log_us[BACK_TO_BACK] - (least + _MOST_GIVEN_UP), 0)
