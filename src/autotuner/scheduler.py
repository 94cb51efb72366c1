"""Compiles, times and profiles the plans in a registry. Also `gemmpick schedule`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gemmpick.autotuner.console import (
    DEFAULT_REGISTRY,
    RegistryOption,
    make_app,
    progress_bars,
    run_app,
    split_commas,
)
from gemmpick.backends.build import TIMEOUT_S
from gemmpick.gemm.errors import GemmpickError
from gemmpick.gemm.values import choice

if TYPE_CHECKING:
    from gemmpick.autotuner.sweep import Tally

CompileJobs = Annotated[int, typer.Option(min=1, help="Compilers at once; each takes up to 8 GB.")]
NumGpus = Annotated[int | None, typer.Option(min=1, help="GPUs to use.", show_default="all")]
TimeLimit = Annotated[
    float | None, typer.Option(min=0, help="Stop after this many seconds; run again to resume.")
]
Replay = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="Answer from recorded timings, with no GPU.")
]
DEFAULT_JOBS = max((os.cpu_count() or 2) - 1, 1)


def schedule(
    phase: Annotated[str, typer.Option(help="compile, eval or ncu; compile,eval overlaps those two.")],
    tag: Annotated[list[str] | None, typer.Option(help="Plans to run.", show_default="all pending")] = None,
    db: RegistryOption = DEFAULT_REGISTRY,
    compile_jobs: CompileJobs = DEFAULT_JOBS,
    num_gpus: NumGpus = None,
    time_limit: TimeLimit = None,
    compile_timeout: Annotated[float, typer.Option(min=0, help="Seconds for one batch.")] = TIMEOUT_S,
    ncu_top_k: Annotated[int, typer.Option(min=1, help="Kernels to profile per problem.")] = 3,
    retry_failed: Annotated[
        bool, typer.Option(help="Forget the plans' failures, and measure them again.")
    ] = False,
    replay: Replay = None,
) -> None:
    """Compile, time and profile what the plans ask for. A stopped run resumes where it was."""
    from gemmpick.autotuner.devices import find_devices
    from gemmpick.autotuner.ncu import profile_fastest
    from gemmpick.autotuner.registry import Registry
    from gemmpick.autotuner.runners import make_runners
    from gemmpick.autotuner.sweep import Settings, run_sweep
    from gemmpick.backends.cache import BuildCache

    phases = {choice("--phase", name, ("compile", "eval", "ncu")) for name in split_commas(phase) or [phase]}
    tags, cache = split_commas(tag), BuildCache()
    runners = make_runners(cache, num_gpus, replay) if "eval" in phases else []
    device = find_devices()[0] if "ncu" in phases else None
    with Registry(db) as registry:
        if retry_failed and runners:
            registry.forget_failures(tags, runners[0].device.gpu)
        if phases & {"compile", "eval"}:
            settings = Settings(compile_jobs * ("compile" in phases), time_limit, compile_timeout)
            with progress_bars() as advance:
                tally = run_sweep(registry, tags, runners, cache, settings, advance)
            report(tally)
        if device:
            print(f"profiled {profile_fastest(registry, tags, device, cache, ncu_top_k)} kernels")


def report(tally: "Tally") -> None:
    print(f"built {tally.built} kernels; {tally.build_failures} failed to build")
    if count := tally.statuses.total():
        statuses = ", ".join(f"{number} {status}" for status, number in tally.statuses.most_common())
        print(f"measured {count} ({statuses}), {count / tally.measuring_s:.0f} a second per worker")
    if tally.problem_errors:
        raise GemmpickError("some problems could not be measured:\n" + "\n".join(tally.problem_errors[:20]))
    if tally.timed_out:
        print(f"stopped at the time limit with {tally.left} measurements left: run again to resume")
    elif tally.left:
        raise GemmpickError(
            f"{tally.left} measurements wait for kernels that are not built: use --phase compile"
        )


if __name__ == "__main__":
    app = make_app("The scheduler.")
    app.command()(schedule)
    run_app(app)
