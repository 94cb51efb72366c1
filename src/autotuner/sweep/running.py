"""Runs the compile and eval phases of plans, overlapped when both are asked for."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from threading import Event, Lock, Timer

from ...backends import processes
from ...backends.base import Config
from ...backends.build import TIMEOUT_S
from ...backends.cache import Build, BuildCache
from ...baselines.cublaslt import DEFAULT_CUBLAS
from ..records import (
    BUILD_FAILED,
    CRASH,
    HANG,
    SKIPPED,
    Advance,
    Contender,
    Device,
    Job,
    Outcome,
    Runner,
    Tally,
)
from ..registry import Registry, Result, Task
from ..timing.worker import HANG_AFTER_S, JobError, Worker
from .backlog import Backlog
from .compiling import Built, Unit, build_rows, compile_units, look_up, units_of


@dataclass(frozen=True)
class Settings:
    compile_jobs: int = 0  # 0 leaves the compile phase out
    time_limit_s: float | None = None
    compile_timeout_s: float = TIMEOUT_S
    hang_after_s: float = HANG_AFTER_S


def run_sweep(
    registry: Registry,
    tags: Sequence[str],
    runners: Sequence[Runner],
    cache: BuildCache,
    settings: Settings,
    advance: Advance = lambda *_: None,
) -> Tally:
    """With no runners it only compiles. Whatever has no result in the registry is still to do."""
    return run_tasks(registry, tasks_to_run(registry, tags, runners), runners, cache, settings, advance)


def tasks_to_run(registry: Registry, tags: Sequence[str], runners: Sequence[Runner]) -> list[Task]:
    gpu = runners[0].device.gpu if runners else None
    # Named plans are compiled whole, since their next GPU may not be one that has measured them.
    return _without_repeats(registry.tasks(tags, gpu, pending=bool(runners) or not tags))


def run_tasks(
    registry: Registry,
    tasks: list[Task],
    runners: Sequence[Runner],
    cache: BuildCache,
    settings: Settings,
    advance: Advance,
) -> Tally:
    return _Sweep(registry, tasks, runners, cache, settings, advance).run()


def _without_repeats(tasks: Sequence[Task]) -> list[Task]:
    claimed: dict[object, set[Config]] = {}
    distinct = []
    for task in tasks:
        taken = claimed.setdefault((task.problem, task.protocol), set())
        if configs := tuple(config for config in task.configs if config not in taken):
            distinct.append(replace(task, configs=configs))
            taken.update(configs)
    return distinct


class _Sweep:
    def __init__(
        self,
        registry: Registry,
        tasks: list[Task],
        runners: Sequence[Runner],
        cache: BuildCache,
        settings: Settings,
        advance: Advance,
    ) -> None:
        self._registry, self._runners, self._cache = registry, runners, cache
        self._settings, self._advance = settings, advance
        self._total = sum(len(task.configs) for task in tasks)
        self._tally = Tally(left=self._total if runners else 0)
        self._lock, self._stop = Lock(), Event()

        needs_builds = any(runner.needs_builds for runner in runners)
        first_tag: dict[Unit, str] = {}
        for task in tasks:
            for unit in units_of(task):
                first_tag.setdefault(unit, task.tag)
        # cuBLASLt's wrapper is linked against the timing machine's own cuBLAS, so it is built there.
        stand_ins = {
            unit: Built(Build(), "none", "none")
            for unit in first_tag
            if not needs_builds and (unit[0] == DEFAULT_CUBLAS or not settings.compile_jobs)
        }
        built = look_up(first_tag.keys() - stand_ins.keys(), cache)
        registry.record_builds(build_rows(built))
        self._to_build: dict[str, list[Unit]] = {}
        for unit, tag in first_tag.items():
            if (
                unit not in built
                and unit not in stand_ins
                and (settings.compile_jobs or unit[0] == DEFAULT_CUBLAS)
            ):
                self._to_build.setdefault(tag, []).append(unit)
        self._backlog = Backlog(tasks if runners else (), built | stand_ins, compiling=bool(self._to_build))

    def run(self) -> Tally:
        limit = Timer(self._settings.time_limit_s or 0, self._time_out)
        if self._settings.time_limit_s is not None:
            limit.start()
        with ThreadPoolExecutor(len(self._runners) + 1) as pool:
            try:
                futures = [pool.submit(self._guarded, self._measure_all, runner) for runner in self._runners]
                self._compile()
                for future in futures:
                    future.result()
            finally:
                limit.cancel()
                self._halt()
        return self._tally

    def _time_out(self) -> None:
        self._tally.timed_out = True
        self._halt()

    def _halt(self) -> None:
        self._stop.set()
        self._backlog.close()
        processes.stop_all()

    def _guarded(self, work: Callable[[Runner], None], runner: Runner) -> None:
        try:
            work(runner)
        except BaseException:
            self._halt()
            raise

    def _compile(self) -> None:
        groups = list(self._to_build.values())
        jobs, total = max(self._settings.compile_jobs, 1), sum(map(len, groups))
        for built in compile_units(groups, self._cache, jobs, self._settings.compile_timeout_s, self._stop):
            self._registry.record_builds(build_rows(built))
            self._backlog.add_builds(built)
            failures = sum(bool(entry.build.error) for entry in built.values())
            self._tally.built += len(built) - failures
            self._tally.build_failures += failures
            self._advance("compile", len(built), total)
        self._backlog.end_compiling()

    def _measure_all(self, runner: Runner) -> None:
        worker = Worker(runner, self._settings.hang_after_s)
        # One job's results are stored while the GPU runs the next.
        with ThreadPoolExecutor(1) as recorder, closing(worker):
            stored = recorder.submit(lambda: None)
            while task := self._backlog.take():
                worker.start()
                started = time.monotonic()
                try:
                    outcomes = self._measure(worker, task)
                except JobError as error:
                    self._tally.problem_errors.append(f"{task.problem}: {error}")
                    continue
                # A signal to the whole process group ends the worker too, which is no fault of a kernel's.
                if self._stop.is_set() and any(each.status == CRASH for each, _ in outcomes.values()):
                    break
                stored.result()
                stored = recorder.submit(
                    self._record, task, outcomes, runner.device, time.monotonic() - started
                )
            stored.result()

    def _measure(self, worker: Worker, task: Task) -> dict[Config, tuple[Outcome, Built]]:
        family = task.problem.family
        built = {
            config: self._backlog.built[config.kernel, family] for config in (DEFAULT_CUBLAS, *task.configs)
        }
        outcomes: dict[Config, Outcome] = {}
        contenders = []
        for config, entry in built.items():
            build = entry.build
            if build.error:
                outcomes[config] = Outcome(BUILD_FAILED, error=build.error)
            elif self._backlog.is_quarantined(config, family):
                outcomes[config] = Outcome(SKIPPED, error="the kernel crashed or hung on earlier problems")
            else:
                contenders.append(Contender(config, self._cache.library(build), build.symbol))
        measured = worker.measure(Job(task.problem, task.protocol, tuple(contenders)))
        for contender, outcome in zip(contenders, measured, strict=True):
            outcomes[contender.config] = outcome
            if outcome.status in (CRASH, HANG):
                self._backlog.note_crash(contender.config, family)
        return {config: (outcome, built[config]) for config, outcome in outcomes.items()}

    def _record(
        self, task: Task, outcomes: dict[Config, tuple[Outcome, Built]], device: Device, seconds: float
    ) -> None:
        results = [
            Result(c, outcome, built.toolchain, built.source_hash) for c, (outcome, built) in outcomes.items()
        ]
        self._registry.record(task, results, outcomes[DEFAULT_CUBLAS][0].us, device)
        with self._lock:
            self._tally.statuses.update(outcomes[config][0].status for config in task.configs)
            self._tally.left -= len(task.configs)
            self._tally.measuring_s += seconds
        self._advance("eval", len(task.configs), self._total)
