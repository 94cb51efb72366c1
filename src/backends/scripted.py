"""Builds kernels that are written in Python. The source is a script that compiles itself to a cubin.

The script ends the file with one line of JSON, for what a launch needs and only the compiler knows. The
driver reads an ELF file by its headers, and never reaches that line.
"""

import json
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ..gemm.errors import GemmpickError
from .base import CompileError, Compiler, Source, Usage
from .processes import run_compiler


def script_compiler(extra: str, *packages: str) -> Compiler:
    @cache
    def version() -> str:
        try:
            return ", ".join(f"{package} {metadata.version(package)}" for package in packages)
        except metadata.PackageNotFoundError as error:
            raise GemmpickError(f"this needs {error.name}: install gemmpick's `{extra}` extra") from error

    return Compiler(version, (), ".cubin", _compile)


def launch_facts(cubin: Path) -> dict[str, Any]:
    return dict(json.loads(cubin.read_bytes().rpartition(b"\n")[2]))


def _compile(source: Source, cubin: Path, timeout_s: float) -> dict[str, Usage]:
    script = cubin.with_suffix(".py")
    script.write_text(source.text)
    environment = {"TRITON_CACHE_DIR": str(cubin.parent), "TRITON_INTERPRET": "0"}
    status, log = run_compiler(
        [sys.executable, str(script), str(cubin)], cubin.parent, timeout_s, environment
    )
    if status:
        # A traceback does not say whether the source or the machine is at fault, and a build takes seconds.
        message = "\n".join(log.replace(str(cubin.parent), "").splitlines()[-3:])
        raise CompileError(message or f"the compiler ended with status {status}", repeatable=False)
    facts = launch_facts(cubin)
    return {source.symbols[0]: Usage(*(facts.get(name, 0) for name in Usage._fields))}
