"""Runs compilers as processes that a time-out or a stopped sweep can end."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from .base import CompileError

_running: set[int] = set()


def run_compiler(
    command: Sequence[str], scratch: Path, timeout_s: float, environment: Mapping[str, str] = {}
) -> tuple[int, str]:
    """The exit status and the log."""
    # A process group of its own lets a time-out reach the children. Timing workers keep their priority.
    with subprocess.Popen(
        ["nice", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
        env={**os.environ, "TMPDIR": str(scratch), **environment},
    ) as process:
        _running.add(process.pid)
        try:
            log, _ = process.communicate(timeout=timeout_s)
        except subprocess.TimeoutExpired:
            raise CompileError(f"the compiler took more than {timeout_s:g} s", repeatable=False) from None
        finally:
            _running.discard(process.pid)
            _kill_group(process.pid)
    return process.returncode, log


def stop_all() -> None:
    """Ends the compilations that this process has in flight."""
    for group in list(_running):
        _kill_group(group)


def _kill_group(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
