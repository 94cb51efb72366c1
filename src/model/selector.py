"""The one selector behind HTTP, Python and the shell."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from math import exp

import numpy as np

from ..backends import BACKENDS, backend_named, parse_config
from ..backends.base import Array, Config
from ..gemm.dtype import ELEMENT_BYTES
from ..gemm.errors import InputError
from ..gemm.gpu import Gpu
from ..gemm.problem import Family, Problem
from ..gemm.request import Request
from .answers import Pick, Ranked, Ranking, Rejected, Selection
from .candidates import Candidates
from .features import Extractor
from .predictor import pick_score
from .rankers.base import BACK_TO_BACK
from .store import Model
from .whole_space import search

MAX_CANDIDATES = 10_000
# The best-looking of 200,000 unmeasured kernels is partly the model's luckiest error, so one of them must
# be predicted this much faster than the catalogue's to displace it.
_UNVERIFIED_MARGIN = 0.03
# Both 16-bit types run the same instructions at the same rate.
_TIMED_ALIKE = {"bf16": "fp16", "fp16": "bf16"}

LookUp = Callable[[Problem, Gpu], Sequence[tuple[Config, float]]]
"""The checked configurations for a problem, best first, with their back-to-back times."""


class Selector:
    def __init__(self, model: Model, look_up: LookUp | None = None) -> None:
        self.model = model
        self.look_up = look_up
        self._size_limits = list(
            zip("MNK", model.sizes.min(axis=0).tolist(), model.sizes.max(axis=0).tolist(), strict=True)
        )
        self._shortlists: dict[tuple[str, Family, int, tuple[str, ...]], tuple[Candidates, Extractor]] = {}

    def select(self, request: Request) -> Selection:
        problem, gpu, options = request.problem, request.gpu, request.options
        backends = _able_backends(request)
        candidates, extractor = self._shortlist(request, backends)
        verified_count = len(candidates)
        if options.scope == "full":
            found = [c for name in backends for c in search(name, problem, gpu, self._score, options.top_k)]
            candidates = Candidates(list(dict.fromkeys([*candidates.configs, *found])))
            extractor = Extractor(candidates.hardware(problem.family), gpu, problem.family)
        matrix, log_estimate = extractor(problem.m, problem.n, problem.k)
        log_us = self.model.predictor.log_us(matrix, log_estimate)
        score = pick_score(log_us)
        if (unfit := candidates.unfit(problem)) is not None:
            score[unfit] = np.inf
        if options.scope == "full":
            score[verified_count:] += _UNVERIFIED_MARGIN
        rows = [row for row in score.argsort(kind="stable")[: options.top_k].tolist() if score[row] < np.inf]
        if not rows:
            field = "M" if problem.m >= problem.n else "N"
            raise InputError(field, f"too large for any kernel ({candidates.rejections(problem)[0]})")

        times = [exp(log_us[BACK_TO_BACK, row]) for row in rows]
        picks = [_pick(candidates.configs[row], us, "model") for row, us in zip(rows, times, strict=True)]
        warnings = self._warnings(problem, gpu)
        if self.look_up:
            measured = [
                _pick(c, us, "measured") for c, us in self.look_up(problem, gpu) if c.backend in backends
            ]
            known = {pick.config for pick in measured}
            picks = [*measured, *(pick for pick in picks if pick.config not in known)][: options.top_k]
        if rows[0] >= verified_count and picks[0].source == "model":
            warnings += ("the pick is outside the catalogue: check its result before relying on it",)
        cublas = self.model.cublas
        cublas_us = round(times[0] * exp(cublas.log_ratio(matrix[:, rows[0]])), 3) if cublas else None
        return Selection(problem, picks[0], tuple(picks[1:]), cublas_us, warnings, self.model.name)

    def rank(self, request: Request, given: object) -> Ranking:
        if isinstance(given, str) or not isinstance(given, Sequence):
            raise InputError("candidates", "must be a list of configurations")
        if len(given) > MAX_CANDIDATES:
            raise InputError("candidates", f"has {len(given)} entries, and the limit is {MAX_CANDIDATES}")
        problem, backends = request.problem, _able_backends(request)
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
        extractor = Extractor(Candidates(configs).hardware(problem.family), gpu, problem.family)
        return self.model.predictor.log_us(*extractor(problem.m, problem.n, problem.k))

    def _score(self, matrix: Array, log_estimate: Array) -> Array:
        return pick_score(self.model.predictor.log_us(matrix, log_estimate))

    def _shortlist(self, request: Request, backends: tuple[str, ...]) -> tuple[Candidates, Extractor]:
        family, m_range = request.problem.family, self.model.catalogue.range_of(request.problem.m)
        key = request.gpu.name, family, m_range, backends
        if key not in self._shortlists:
            candidates = Candidates(
                [c for c in self.model.catalogue.shortlist(m_range) if c.backend in backends]
            )
            if not candidates.configs:
                raise InputError(
                    "backends", f"the model {self.model.name} has no kernel from {', '.join(backends)}"
                )
            self._shortlists[key] = candidates, Extractor(candidates.hardware(family), request.gpu, family)
        return self._shortlists[key]

    def _warnings(self, problem: Problem, gpu: Gpu) -> tuple[str, ...]:
        model, family = self.model, problem.family
        warnings = []
        if gpu.name != model.gpu:
            warnings.append(
                f"{gpu.name} was not measured: times are scaled from {model.gpu} by its descriptor"
            )
        if family.name not in model.families:
            twin = _TIMED_ALIKE.get(family.dtype, family.dtype)
            if family._replace(dtype=twin, out_dtype=twin).name not in model.families:
                warnings.append(f"{family.dtype} in {family.layout} was not measured")
        for (name, low, high), size in zip(self._size_limits, (problem.m, problem.n, problem.k), strict=True):
            if not low <= size <= high:
                warnings.append(f"{name} = {size} lies outside the measured range, {low} to {high}")
        in_bytes = (problem.m + problem.n) * problem.k * ELEMENT_BYTES[problem.dtype]
        if in_bytes + problem.m * problem.n * ELEMENT_BYTES[problem.out_dtype] > gpu.memory_bytes:
            warnings.append(f"the operands do not fit in the memory of one {gpu.name}")
        return tuple(warnings)


def _pick(config: Config, us: float, source: str) -> Pick:
    return Pick(config.name, config, round(us, 3), source)


def _able_backends(request: Request) -> tuple[str, ...]:
    """The admitted back ends that take the problem. If none does, the first one's refusal is raised."""
    able, refusals = [], []
    for name in request.options.backends or BACKENDS:
        backend = backend_named(name, "backends")
        try:
            backend.check_problem(request.problem)
            able.append(name)
        except InputError as refusal:
            refusals.append(refusal)
    if not able:
        raise refusals[0]
    return tuple(able)


def _read_candidate(entry: object, backends: tuple[str, ...]) -> Config:
    fields = asdict(entry) if is_dataclass(entry) and not isinstance(entry, type) else entry
    if not isinstance(fields, Mapping):
        raise InputError("candidate", "must be an object with a configuration's fields")
    config = parse_config(fields)
    if config.backend not in backends:
        raise InputError("backend", f"{config.backend} is not admitted, or cannot take this problem")
    return config
