"""The one selector behind HTTP, Python and the shell."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from functools import lru_cache, partial
from math import exp
from typing import NamedTuple

import numpy as np

from ..backends import BACKENDS, able_backends, parse_config
from ..backends.base import Array, Config
from ..gemm.errors import InputError
from ..gemm.gpu import GPUS, Gpu
from ..gemm.problem import Family, Problem
from ..gemm.request import Request
from .answers import Pick, Ranked, Ranking, Rejected, Selection
from .candidates import Candidates
from .caveats import Caveats
from .features import Extractor
from .predictor import pick_score
from .rankers.base import BACK_TO_BACK
from .scout import Scout
from .store import Model
from .whole_space import search

MAX_CANDIDATES = 10_000
_FAVOURITES = 16  # of a shortlist, that the scout hands to the ranker
_FINDS = 500  # of the whole space, that one member hands to the ensemble
# The best-looking of 200,000 unmeasured kernels is partly the model's luckiest error, so one of them must
# be predicted this much faster than the catalogue's to displace it.
_UNVERIFIED_MARGIN = 0.03
_REMEMBERED_SHORTLISTS = 64

LookUp = Callable[[Problem, Gpu], tuple[Sequence[tuple[Config, float]], tuple[str, ...]]]
"""The checked configurations for a problem, best first, with their back-to-back times, and warnings."""


class _Choice(NamedTuple):
    config: Config
    score: float
    us: float
    features: Array


class _Shortlist(NamedTuple):
    candidates: Candidates
    scout: Scout
    extractor: Extractor


class Selector:
    def __init__(self, model: Model, look_up: LookUp | None = None) -> None:
        self.model = model
        self.look_up = look_up
        self._warnings = Caveats(model)
        self._shortlist = lru_cache(maxsize=_REMEMBERED_SHORTLISTS)(self._make_shortlist)

    def select(self, request: Request) -> Selection:
        problem, gpu, options = request.problem, request.gpu, request.options
        backends, m_range = self._pickable(request), self.model.catalogue.range_of(problem.m)
        shortlist = self._shortlist(gpu.name, problem.family, m_range, backends, problem.constant_b)
        candidates, choices = shortlist.candidates, self._best_of(shortlist, request)
        if options.scope == "full":
            beyond = self._beyond(candidates, request, backends)
            compared = (
                choices[:_FAVOURITES] + beyond[:_FAVOURITES],
                choices[_FAVOURITES:] + beyond[_FAVOURITES:],
            )
            choices = [
                choice for group in compared for choice in sorted(group, key=lambda choice: choice.score)
            ]
        if not choices:
            field = max("MNK", key=lambda size: getattr(problem, size.lower()))
            raise InputError(field, f"too large for any kernel ({candidates.rejections(problem)[0]})")

        first = choices[0]
        picks = [_pick(choice.config, choice.us, "model") for choice in choices[: options.top_k]]
        warnings = self._warnings(problem, gpu)
        if self.look_up:
            timings, notes = self.look_up(problem, gpu)
            warnings += notes
            reasons = Candidates([config for config, _ in timings]).rejections(problem)
            measured = [
                _pick(config, us, "measured")
                for (config, us), reason in zip(timings, reasons, strict=True)
                if config.backend in backends and not reason
            ]
            known = {pick.config for pick in measured}
            picks = [*measured, *(pick for pick in picks if pick.config not in known)][: options.top_k]
        if (
            options.scope == "full"
            and picks[0].source == "model"
            and first.config not in self.model.catalogue.configs
        ):
            warnings += ("the pick is outside the catalogue: check its result before relying on it",)
        cublas = self.model.cublas
        cublas_us = round(exp(cublas.log_us(first.features)), 3) if cublas else None
        return Selection(problem, picks[0], tuple(picks[1:]), cublas_us, warnings, self.model.name)

    def rank(self, request: Request, given: object) -> Ranking:
        if isinstance(given, str) or not isinstance(given, Sequence):
            raise InputError("candidates", "must be a list of configurations")
        if len(given) > MAX_CANDIDATES:
            raise InputError("candidates", f"has {len(given)} entries, and the limit is {MAX_CANDIDATES}")
        problem, backends = (
            request.problem,
            able_backends(request.options.backends or BACKENDS, request.problem),
        )
        reasons: dict[int, str] = {}
        configs: dict[int, Config] = {}
        for index, entry in enumerate(given):
            try:
                configs[index] = _read_candidate(entry, backends)
            except InputError as error:
                reasons[index] = str(error)
        broken = Candidates(list(configs.values())).rejections(problem)
        reasons |= {index: reason for index, reason in zip(configs, broken, strict=True) if reason}
        valid = [index for index in configs if index not in reasons]
        us = (
            np.exp(self.log_us([configs[i] for i in valid], problem, request.gpu)[BACK_TO_BACK])
            if valid
            else []
        )
        return Ranking(
            ranked=tuple(
                Ranked(valid[row], round(float(us[row]), 3)) for row in np.argsort(us, kind="stable")
            ),
            rejected=tuple(Rejected(*item) for item in sorted(reasons.items())),
            warnings=self._warnings(problem, request.gpu),
            model=self.model.name,
        )

    def log_us(self, configs: Sequence[Config], problem: Problem, gpu: Gpu) -> Array:
        """Of valid configurations, as (timing style, candidate)."""
        return self.model.predictor.log_us(*_features(configs, problem, gpu))

    def _best_of(self, shortlist: _Shortlist, request: Request) -> list[_Choice]:
        """The best `top_k` of the candidates that can run the problem."""
        problem, top_k = request.problem, request.options.top_k
        scores = shortlist.scout(problem)
        rows = scores.argpartition(_FAVOURITES) if len(scores) > _FAVOURITES else np.arange(len(scores))
        if (unfit := shortlist.candidates.unfit(problem)) is not None:
            scores[unfit] = np.inf
            rows = scores.argsort()[: len(scores) - len(unfit)]

        def describe(group: Array) -> tuple[list[Config], Array, Array]:
            configs = [shortlist.candidates.configs[row] for row in group.tolist()]
            return configs, *shortlist.extractor(problem.m, problem.n, problem.k, rows=group)

        return self._ranked_in_groups(describe, rows, top_k)

    def _ranked_in_groups(
        self, describe: Callable[[Array], tuple[list[Config], Array, Array]], rows: Array, top_k: int
    ) -> list[_Choice]:
        """The favourites come first and are ranked alone, so that asking for more never changes the pick."""
        chosen: list[_Choice] = []
        for group in rows[:_FAVOURITES], rows[_FAVOURITES:]:
            if len(chosen) < top_k and len(group):
                chosen += self._ranked(*describe(group), top_k - len(chosen))
        return chosen

    def _ranked(
        self, configs: Sequence[Config], matrix: Array, log_estimate: Array, count: int
    ) -> list[_Choice]:
        log_us = self.model.predictor.log_us(matrix, log_estimate)
        score = pick_score(log_us)
        return [
            _Choice(configs[row], score.item(row), exp(log_us.item(BACK_TO_BACK, row)), matrix[:, row])
            for row in score.argsort(kind="stable")[:count].tolist()
        ]

    def _beyond(self, shortlist: Candidates, request: Request, backends: tuple[str, ...]) -> list[_Choice]:
        """The best of the whole space that are not on the shortlist."""
        problem, gpu, known = request.problem, request.gpu, set(shortlist.configs)
        score = partial(self.model.teacher.member_score, 0)
        found = [c for name in backends for c in search(name, problem, gpu, score, _FINDS) if c not in known]
        if not found:
            return []
        top_k, (matrix, log_estimate) = request.options.top_k, _features(found, problem, gpu)
        order = pick_score(self.model.teacher.log_us(matrix, log_estimate)).argsort()
        choices = self._ranked_in_groups(
            lambda rows: ([found[row] for row in rows.tolist()], matrix[:, rows], log_estimate[rows]),
            order,
            top_k,
        )
        return [choice._replace(score=choice.score + _UNVERIFIED_MARGIN) for choice in choices]

    def _make_shortlist(
        self, gpu_name: str, family: Family, m_range: int, backends: tuple[str, ...], constant_b: bool
    ) -> _Shortlist:
        catalogue, gpu = self.model.catalogue, GPUS[gpu_name]
        listed = catalogue.shortlist(m_range)
        rows = np.flatnonzero([config.backend in backends for config in listed])
        hardware = Candidates([listed[row] for row in rows]).hardware(family)
        admitted = ~hardware.early_b | constant_b
        rows, hardware = rows[admitted], hardware.take(admitted)
        scout = Scout(hardware, gpu, catalogue.scouts[m_range][rows])
        return _Shortlist(Candidates([listed[row] for row in rows]), scout, Extractor(hardware, gpu, family))

    def _pickable(self, request: Request) -> tuple[str, ...]:
        able, known, layout = (
            able_backends(request.options.backends or BACKENDS, request.problem),
            self.model.catalogue.backends,
            request.problem.layout,
        )
        if backends := tuple(
            name for name in able if name in known and layout in BACKENDS[name].picked_layouts
        ):
            return backends
        if any(layout in BACKENDS[name].picked_layouts for name in able):
            raise InputError("backends", f"the model {self.model.name} has no kernel from {', '.join(able)}")
        raise InputError(
            "layout", f"{layout} is not supported yet with {', '.join(able)}; admit triton, or use TN"
        )


def _features(configs: Sequence[Config], problem: Problem, gpu: Gpu) -> tuple[Array, Array]:
    return Extractor(Candidates(configs).hardware(problem.family), gpu, problem.family)(
        problem.m, problem.n, problem.k
    )


def _pick(config: Config, us: float, source: str) -> Pick:
    return Pick(config.name, config, round(us, 3), source)


def _read_candidate(entry: object, backends: tuple[str, ...]) -> Config:
    fields = asdict(entry) if is_dataclass(entry) and not isinstance(entry, type) else entry
    if not isinstance(fields, Mapping):
        raise InputError("candidate", "must be an object with a configuration's fields")
    config = parse_config(fields)
    if config.backend not in backends:
        raise InputError("backend", f"{config.backend} is not admitted, or cannot take this problem")
    return config
