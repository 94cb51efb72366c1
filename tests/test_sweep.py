import os

import pytest
from helpers import ROOT, ScriptedRunner, gemmpick_command, narrow
from test_build import BROKEN, TINY

from gemmpick.autotuner.records import SWEEP
from gemmpick.autotuner.registry import Registry, Task
from gemmpick.autotuner.sweep import Settings, run_sweep
from gemmpick.autotuner.sweep.backlog import Backlog
from gemmpick.autotuner.sweep.compiling import units_of
from gemmpick.backends.cache import BuildCache
from gemmpick.baselines import BUILDERS
from gemmpick.gemm.errors import GemmpickError
from gemmpick.gemm.problem import make_problem

SCHEDULER = (ROOT / "src/autotuner/scheduler.py",)
PROBLEMS = [make_problem(m, 64, 64) for m in range(1, 5)]


@pytest.fixture
def registry(tmp_path):
    with Registry(tmp_path / "registry.db", create=True) as opened:
        opened.add_plan("plan", {problem: [narrow(stages) for stages in range(2, 8)] for problem in PROBLEMS})
        yield opened


def sweep(registry, *runners, **settings):
    return run_sweep(registry, [], runners, BuildCache(registry.path.parent / "cache"), Settings(**settings))


def statuses(registry, config):
    table = registry.measurements()
    return table.loc[table["config"] == config, "status"].tolist()


def test_faults_are_recorded_against_their_kernels_and_the_sweep_goes_on(registry):
    tally = sweep(registry, ScriptedRunner({3: "exit", 4: "hang", 5: "wrong", 6: "raise"}), hang_after_s=1.5)
    assert tally.left == 0
    assert statuses(registry, narrow(2)) == statuses(registry, narrow(7)) == ["ok"] * 4
    assert (
        statuses(registry, narrow(3))
        == statuses(registry, narrow(6))
        == ["crash", "crash", "skipped", "skipped"]
    )
    assert statuses(registry, narrow(4)) == ["hang", "hang", "skipped", "skipped"]
    assert statuses(registry, narrow(5)) == ["wrong"] * 4
    table = registry.measurements()
    assert table.loc[table["status"] != "ok", "us"].isna().all()

    registry.forget_failures([], "h100-sxm")
    assert sweep(registry, ScriptedRunner()).statuses == {"ok": 16}


def test_a_problem_that_cannot_be_set_up_blames_no_kernel(registry):
    tally = sweep(registry, ScriptedRunner({"memory": 2}))
    assert (tally.statuses, tally.problem_errors) == ({"ok": 18}, ["2x64x64 bf16 TN: out of memory"])
    assert [task.problem.m for task in registry.tasks()] == [2]


def test_a_worker_that_cannot_start_stops_the_sweep(registry):
    with pytest.raises(GemmpickError, match="did not start: no torch"):
        sweep(registry, ScriptedRunner({"start": "no torch"}))
    assert registry.measurements().empty


def test_workers_share_the_work_and_overlapping_plans_are_measured_once(registry):
    registry.add_plan("again", {PROBLEMS[0]: [narrow(2), narrow(8)]})
    assert sweep(registry, ScriptedRunner(index=0), ScriptedRunner(index=1)).statuses == {"ok": 25}
    assert len(registry.measurements()) == 25 + len(PROBLEMS)  # and cuBLASLt on every problem


def test_a_plan_comes_with_cublas_though_another_timed_it_first(registry):
    registry.add_plan("later", {PROBLEMS[0]: [narrow(8)]})
    sweep(registry, ScriptedRunner())
    assert sorted(config.name for config in registry.measurements(["later"])["config"]) == [
        "cublaslt",
        narrow(8).name,
    ]


def test_a_time_limit_leaves_the_rest_pending(registry):
    tally = sweep(registry, ScriptedRunner(pause_s=1), time_limit_s=0.5)
    assert tally.timed_out
    assert tally.left == sum(len(task.configs) for task in registry.tasks()) >= 18


@pytest.mark.nvcc
def test_compile_and_eval_together(registry, monkeypatch):
    monkeypatch.setitem(BUILDERS, "cutlass", TINY)
    registry.add_plan("broken", {PROBLEMS[0]: [BROKEN]})
    tally = sweep(registry, ScriptedRunner(), compile_jobs=2)
    assert (tally.built, tally.build_failures, tally.statuses) == (6, 1, {"ok": 24, "build_failed": 1})
    assert (registry.builds()["registers"] > 0).sum() == 6


def test_timing_starts_while_kernels_still_compile():
    waiting = Task("plan", SWEEP, PROBLEMS[0], tuple(narrow(stages) for stages in range(2, 102)))
    whole = Task("plan", SWEEP, PROBLEMS[1], (narrow(2),))
    backlog = Backlog([waiting, whole], dict.fromkeys(units_of(waiting)[:61]), compiling=True)
    assert backlog.take() == whole
    assert backlog.take().configs == waiting.configs[:60]
    backlog.add_builds(dict.fromkeys(units_of(waiting)))
    assert backlog.take().configs == waiting.configs[60:]
    assert backlog.take() is None


def test_eval_without_a_gpu_says_so(registry):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = gemmpick_command(
        "--db", registry.path, "--phase", "eval", program=SCHEDULER, status=1, env=hidden
    )
    assert "no SM90 GPU" in output


def test_a_worker_that_ends_as_the_sweep_is_stopped_blames_no_kernel(registry):
    assert sweep(registry, ScriptedRunner({3: "exit"}, pause_s=1), time_limit_s=0.5).timed_out
    assert "crash" not in set(registry.measurements()["status"])
