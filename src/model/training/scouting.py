"""Teaches the scout to name the candidates that the ranker will like best."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ...backends import BACKENDS
from ...backends.base import Array
from ...gemm.errors import InputError, import_extra
from ...gemm.gpu import gpu_named
from ...gemm.request import Options, Request
from ..features.extractor import PROBLEM_FEATURES
from ..features.sizes import sizes_of, stacked, within_reach
from ..model import Model
from ..picking.routes import Router
from ..picking.sources import Sources
from ..predictor import Predictor, pick_score
from ..rankers.descent import FRESH_RATE, descend, layers_of, make_network
from ..rankers.network import Network, standardiser
from ..scout import (
    KERNEL_INPUTS,
    TERMS,
    Counts,
    Scout,
    kernel_inputs,
    total_cost,
    typical_log_costs,
    values_of_a,
)
from .probes import M_RANGES, any_setting, odd_sides, probes

_DESCRIPTION = 48  # numbers that describe a problem
_PROBLEM_WIDTHS, _KERNEL_WIDTHS = (96, 64, _DESCRIPTION), (160, 160, _DESCRIPTION * TERMS)
_PROBLEMS_PER_LESSON, _LESSONS_PER_STEP = 96, 3
_LESSONS_PER_SETTING, _FEWEST_LESSONS = 56, 90
_NEAR = 0.12  # a candidate matters if either network puts its log time about this close to the best
_TUNING_RATE = 1e-3


class Lesson(NamedTuple):
    """The ranker's verdict on one shortlist, for some problems."""

    problems: Array  # (problem, feature)
    kernels: Array  # (candidate, input)
    typical: Array  # (term, 1, candidate)
    counts: Array  # (count, problem, candidate)
    values: Array  # (problem, 1)
    fit: Array  # (problem, candidate)
    excess: Array  # (problem, candidate): the score over the problem's best


def _lessons(model: Model, random: np.random.Generator) -> Iterator[Lesson]:
    """Mostly on the settings that the model has measured, and on requests that admit every back end."""
    route, settings = Router(Sources(model)), list(model.catalogues)
    shares = np.array([each.backends.total() for each in model.catalogues.values()]) ** 0.8
    while True:
        setting = settings[random.choice(len(settings), p=shares / shares.sum())]
        gpu, family = (
            any_setting(random) if random.random() < 0.25 else (gpu_named(setting.gpu), setting.family)
        )
        odd = odd_sides(family, random) if random.random() < 0.15 else ""
        if family.layout[0] == "N" and random.random() < 0.3:
            odd = "m"  # kernels that copy A compete with those that load it unaligned
        asked = probes(family, int(random.integers(len(M_RANGES))), _PROBLEMS_PER_LESSON, random, odd=odd)
        first = min(asked, key=lambda problem: problem.n * problem.k)
        first = replace(first, constant_b=bool(random.random() < 0.3))
        only = (str(random.choice(list(BACKENDS))),) if random.random() < 0.2 else None
        try:
            found = route(Request(first, gpu, Options(random.random() < 0.08, only)), sizes_of(first))
        except InputError:
            continue
        candidates, extractor = found.shortlist.candidates, found.shortlist.extractor
        fit = np.array([candidates.fit(problem, gpu) for problem in asked])
        if len(found.fit) < 8 or not (taken := fit.any(axis=1)).any():
            continue
        sizes = stacked([within_reach(sizes_of(problem), family.in_bytes) for problem in asked]).take(taken)
        scores = np.where(fit[taken], pick_score(model.predictor.on_all(extractor, sizes)), np.inf)
        hardware = candidates.hardware(family)
        yield Lesson(
            extractor.of_problems(sizes).matrix.T,
            kernel_inputs(extractor).matrix.T,
            typical_log_costs(hardware, extractor)[:, None],
            Counts(hardware, gpu, family.grouped)(sizes),
            values_of_a(sizes),
            fit[taken],
            np.minimum(scores - scores.min(axis=1, keepdims=True), 5),
        )


def _loss(torch: Any, predicted: Any, lesson: Lesson) -> Any:
    """Squares the errors, since one lost winner costs more than many that are slightly out of order."""
    near = torch.exp(-lesson.excess / _NEAR) * lesson.fit
    error = predicted - lesson.excess
    error = error - (near * error).sum(1, keepdim=True) / near.sum(1, keepdim=True)
    hoped = torch.exp(-(lesson.excess + error.detach()).clamp(min=0) / _NEAR)
    weight = (near + 0.3 * hoped + 0.002) * lesson.fit
    return ((weight * error.square()).sum(1) / near.sum(1).sqrt()).mean()


def fit_scout(model: Model, epochs: int, seed: int, initial: Scout | None) -> Scout:
    """Its lessons are the model's own predictions, so it can be taught on sizes that nobody has measured."""
    torch, random = import_extra("torch", "torch"), np.random.default_rng(seed)
    torch.manual_seed(seed)
    count = max(_LESSONS_PER_SETTING * len(model.catalogues), _FEWEST_LESSONS)
    lessons = list(islice(_lessons(model, random), count))
    # Like a ranker, a scout that is fine-tuned keeps the features that it had.
    names = (
        (initial.problems.features, initial.kernels.features)
        if initial
        else (PROBLEM_FEATURES, KERNEL_INPUTS)
    )
    problems, kernels = [
        list(map(PROBLEM_FEATURES.index, names[0])),
        list(map(KERNEL_INPUTS.index, names[1])),
    ]
    lessons = [
        each._replace(problems=each.problems[:, problems], kernels=each.kernels[:, kernels])
        for each in lessons
    ]

    towers, scalings, limits = [], [], []
    for side, widths in enumerate((_PROBLEM_WIDTHS, _KERNEL_WIDTHS)):
        inputs = np.concatenate([lesson[side] for lesson in lessons])
        start = (initial.problems, initial.kernels)[side].ranker if initial else None
        known = isinstance(start, Network) and start
        scalings.append((known.mean, known.scale) if known else standardiser(inputs))
        towers.append(make_network([inputs.shape[1], *widths], known.member(0) if known else ()))
        limits.append(np.array([inputs.min(axis=0), inputs.max(axis=0)])[..., None])
    for index, lesson in enumerate(lessons):
        scaled = ((inputs - mean) / scale for inputs, (mean, scale) in zip(lesson, scalings, strict=False))
        lessons[index] = Lesson(*(torch.tensor(each, dtype=torch.float32) for each in (*scaled, *lesson[2:])))

    def loss(batch: Array) -> Any:
        total = 0
        for lesson in map(lessons.__getitem__, batch):
            weights = towers[1](lesson.kernels).T.reshape(-1, TERMS, len(lesson.kernels)).swapaxes(0, 1)
            costs = torch.exp((towers[0](lesson.problems) @ weights + lesson.typical).clamp(max=30))
            total += _loss(torch, torch.log(total_cost(costs, lesson.counts, lesson.values)), lesson)
        return total

    steps = epochs * count // _LESSONS_PER_STEP
    batches = random.integers(count, size=(steps, _LESSONS_PER_STEP))
    descend(towers, loss, batches, steps, _TUNING_RATE if initial else FRESH_RATE / 4, 0.3)
    networks = (
        Network.of(*scaling, [layers_of(tower)]) for tower, scaling in zip(towers, scalings, strict=True)
    )
    return Scout(*map(Predictor, networks, names, limits))
