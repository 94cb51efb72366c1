"""Chooses each request's kernel, within a budget of the program's time.

A choice takes from one to tens of milliseconds. A caller that must not wait gets one only while the budget
lasts. Its other requests are chosen by a thread that keeps to the same budget, since it shares the GIL.
"""

import atexit
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from threading import Lock, RLock, Thread
from typing import NamedTuple

from ..api import load_selector
from ..backends import BACKENDS, able_backends, can_take
from ..gemm.errors import GemmpickError, InputError
from ..gemm.problem import Family, Problem, plainest_problem
from ..gemm.request import Request
from ..model.picking.answers import Pick, Selection
from ..model.picking.installed import is_installed
from ..model.picking.selector import Selector
from ..model.picking.sharing import built_within, share
from ..model.picking.unfused import passes_us, unfused
from ..model.traits import is_fused
from .kernels import Kernels
from .notices import warn_once
from .settings import Settings

_REMEMBERED_CHOICES = 32_768
_SHARE_OF_TIME, _SAVED_S = 0.1, 1.0

# Neither a fork nor the interpreter's exit may catch a thread in the middle of a choice.
_choosing = RLock()
atexit.register(lambda: _choosing.acquire(timeout=_SAVED_S))


class Wish(NamedTuple):
    request: Request
    exact: bool  # the kernel must not depend on which others are built


class Choice(NamedTuple):
    pick: Pick | None
    reason: str = ""  # why there is none
    cublas_us: float | None = None
    stand_in: Pick | None = None  # a built kernel that serves until the pick is built


class _Verdict(NamedTuple):
    choice: Choice
    request: Request  # with only the back ends that may run it
    selection: Selection | None = None
    limit_us: float = inf  # a slower kernel would not be worth running


class Budget:
    """Seconds that may be spent. They come in as a share of the time that passes, up to a limit."""

    def __init__(self) -> None:
        self._spent_until = -inf  # the moment by which all spending has been earned

    def wait_s(self) -> float:
        return max(self._spent_until - time.monotonic(), 0)

    def spend(self, seconds: float) -> None:
        earliest = time.monotonic() - _SAVED_S / _SHARE_OF_TIME
        self._spent_until = max(self._spent_until, earliest) + seconds / _SHARE_OF_TIME

    def drop_savings(self) -> None:
        self._spent_until = max(self._spent_until, time.monotonic())


class Chooser:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.kernels = settings, Kernels()
        self.choices: dict[Wish, Choice] = {}
        self._foreseen: dict[Request, Pick | None] = {}
        self._postponed: dict[Wish, None] = {}
        self._postponing = Lock()
        self._installed: dict[str, bool] = {}
        self._budget = Budget()

    def prepare(self) -> None:
        """Loads the model and finds the compilers, which the first product would otherwise wait for."""
        self._selector()
        for name in self.settings.backends or BACKENDS:
            self._can_build(name)

    def choose(self, wish: Wish, wait: bool) -> Choice | None:
        """Without `wait`, the pick's build is started, and None means that the choice will come later."""
        if (choice := self.choices.get(wish)) is not None:
            return choice
        if wait or not (self._postponed or self._budget.wait_s()):
            return self._choose(wish, in_background=not wait)
        with self._postponing:
            is_first, self._postponed[wish] = not self._postponed, None
        if is_first:
            Thread(target=self._catch_up, args=[True], name="gemmpick-choose", daemon=True).start()
        return None

    def may_run(self, family: Family) -> bool:
        """Whether our kernels run any product of the family. It makes no pick, so it suits unknown sizes."""
        problem, admitted = plainest_problem(family), self.settings.backends or BACKENDS
        return bool(self._trusted(problem, [name for name in admitted if can_take(name, problem)]))

    def would_run(self, request: Request) -> bool:
        """Whether `choose` would give a kernel. It starts no build."""
        return self._foresee(request) is not None

    def fusion_pays(self, *requests: Request) -> bool:
        """Whether these would all run, and beat the same products unfused, on cuBLAS or on our kernels.

        Pass the two products around a norm together, since they take in one kernel between them.
        """
        picks = [pick for request in requests if (pick := self._foresee(request))]
        if len(picks) < len(requests):
            return False
        if not self._weighs(requests[0]):
            return True
        apart_us = passes_us([request.problem for request in requests], requests[0].gpu)
        for request in requests:
            if plain := self._unfused(request):
                apart_us += min(plain.best.predicted_us, plain.predicted_cublas_us or inf)
            else:
                return False
        return sum(pick.predicted_us for pick in picks) * self.settings.min_gain <= apart_us

    def is_postponed(self, wish: Wish) -> bool:
        return wish in self._postponed

    def finish(self) -> None:
        self._catch_up(paced=False)
        self.kernels.finish()

    def _catch_up(self, paced: bool) -> None:
        while wishes := list(self._postponed):
            for wish in wishes:
                time.sleep(self._budget.wait_s() * paced)
                self._choose(wish, in_background=True)
                with self._postponing:
                    self._postponed.pop(wish, None)

    def _choose(self, wish: Wish, in_background: bool) -> Choice:
        with _choosing:
            if (choice := self.choices.get(wish)) is None:
                started = time.thread_time()
                try:
                    choice = self._best(wish, in_background)
                except InputError as error:
                    choice = Choice(None, f"no kernel for this {error.field}")
                except Exception as error:  # such as a registry that has gone; torch can still run the call
                    warn_once(str(error), f"gemmpick leaves {wish.request.problem} to torch: {error}")
                    choice = Choice(None, "the choice failed")
                self._budget.spend((time.thread_time() - started) * in_background)
                if len(self.choices) >= _REMEMBERED_CHOICES:
                    del self.choices[next(iter(self.choices))]
                self.choices[wish] = choice
            return choice

    def _selector(self) -> Selector:
        return load_selector(self.settings.model, self.settings.db)

    def _trusted(self, problem: Problem, backends: Sequence[str]) -> tuple[str, ...]:
        """Where the model has measured none of the kernel code, its pick is neither checked nor fast."""
        if not self.settings.min_gain:
            return tuple(backends)
        return tuple(name for name in backends if self._selector().sources.has_tried(name, problem))

    def _weighs(self, request: Request) -> bool:
        # Leaving only some M to cuBLAS would make a row's bits depend on M.
        return bool(self.settings.min_gain) and not request.options.batch_invariant

    def _unfused(self, request: Request) -> Selection | None:
        try:
            return self._selector().select(replace(request, problem=unfused(request.problem)))
        except InputError:
            return None

    def _torchs_us(self, request: Request, selection: Selection) -> float | None:
        """None where cuBLASLt does not do torch's multiplying, as for experts and 4-bit weights."""
        if not is_fused(request.problem.family):
            return selection.predicted_cublas_us
        plain = self._unfused(request)
        product_us = plain.predicted_cublas_us if plain else None
        return product_us and product_us + passes_us([request.problem], request.gpu)

    def _weigh(self, wish: Wish) -> _Verdict:
        settings, request = self.settings, wish.request
        able = able_backends(request.options.backends or BACKENDS, request.problem)
        if not (trusted := self._trusted(request.problem, able)):
            return _Verdict(Choice(None, "the model has not measured this kind of product"), request)
        if trusted != able:
            request = replace(request, options=replace(request.options, backends=trusted))
        max_loss = 0 if wish.exact else settings.max_loss
        if (
            shared := share(self._selector(), request, self.kernels.built, max_loss, self._can_build)
        ) is None:
            return _Verdict(Choice(None, "no kernel is built"), request)
        cublas_us = shared.selection.predicted_cublas_us
        torchs_us = self._torchs_us(request, shared.selection) if self._weighs(request) else None
        limit_us = inf if torchs_us is None else torchs_us / settings.min_gain
        if shared.pick.predicted_us > limit_us:
            return _Verdict(Choice(None, "cuBLAS is predicted to be faster", cublas_us), request)
        return _Verdict(Choice(shared.pick, "", cublas_us), request, shared.selection, limit_us)

    def _foresee(self, request: Request) -> Pick | None:
        with _choosing:
            if request not in self._foreseen:
                if len(self._foreseen) >= _REMEMBERED_CHOICES:
                    self._foreseen.clear()
                try:
                    self._foreseen[request] = self._weigh(Wish(request, exact=False)).choice.pick
                except GemmpickError:
                    self._foreseen[request] = None
            return self._foreseen[request]

    def _best(self, wish: Wish, in_background: bool) -> Choice:
        choice, request, selection, limit_us = self._weigh(wish)
        pick, family, built = choice.pick, request.problem.family, self.kernels.built
        if pick is None or selection is None:
            return choice
        if in_background and not built.has(pick.config, family):
            self.kernels.start(pick.config, family)
            self._budget.drop_savings()  # a cache that lacks one kernel will lack many
        built.add(pick.config, family)
        stand_in = None
        if self.kernels.is_building(pick.config, family) and self.kernels.any_loaded(family):
            others = built_within(self._selector(), request, built, selection, limit_us)
            stand_in = next(
                (each for each in others if not self.kernels.is_building(each.config, family)), None
            )
        return choice._replace(stand_in=stand_in)

    def _can_build(self, name: str) -> bool:
        if name not in self._installed:
            self._installed[name] = is_installed(BACKENDS[name])
        return self.settings.build and BACKENDS[name].quick_build and self._installed[name]


def _renew_lock() -> None:
    global _choosing
    _choosing = RLock()


os.register_at_fork(
    before=lambda: _choosing.acquire(),
    after_in_parent=lambda: _choosing.release(),
    after_in_child=_renew_lock,
)
