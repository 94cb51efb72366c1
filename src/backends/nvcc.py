"""Builds shared libraries with nvcc, and loads them."""

import ctypes
import re
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

from ..gemm.errors import GemmpickError
from .base import CompileError, Compiler, Source, Usage
from .launch import Kernel
from .processes import run_compiler
from .templates import harmless

_COMMON_FLAGS = (
    "-std=c++17",
    "-O2",
    "-DNDEBUG",
    "-gencode=arch=compute_90a,code=sm_90a",
    "-shared",
    # Many libraries share a process, and must not share the statics of their templates.
    "-Xcompiler=-fPIC,-fno-gnu-unique,-fvisibility=hidden",
)
# One CUDA runtime serves all of the cached libraries; ptxas reports registers and spills.
_CACHED_FLAGS = (*_COMMON_FLAGS, "-cudart=shared", "-Xptxas=-v")

_REPORT = re.compile(
    r"Function properties for (\w+)_entry\n.*?(\d+) bytes spill stores.*\n.*?Used (\d+) registers"
)


def executable() -> str:
    found = shutil.which("nvcc")
    if found is None:
        raise GemmpickError("nvcc is not on PATH: building kernels needs the CUDA toolkit")
    return found


@cache
def version() -> str:
    banner = subprocess.run([executable(), "--version"], capture_output=True, text=True, check=True).stdout
    return "nvcc " + re.findall(r"V(\d[\d.]+)", banner)[0]


@cache
def runtime_library() -> Path:
    """The toolkit's libcudart, wherever nvcc's own links find it."""
    plan = subprocess.run([executable(), "--dryrun", "x.o"], capture_output=True, text=True).stderr
    for folder in re.findall(r'"-L([^"]+)"', plan):
        if (Path(folder) / "libcudart.so").exists():
            return Path(folder) / "libcudart.so"
    raise GemmpickError(f"the CUDA toolkit of {executable()} has no libcudart.so")


@cache
def load_library(path: Path) -> ctypes.CDLL:
    # A cached library names no folder for the CUDA runtime, so that it can move between machines.
    ctypes.CDLL(str(runtime_library()))
    return ctypes.CDLL(str(path))


def load_kernel(library: Path, symbol: str, *_: object) -> Kernel:
    return Kernel.in_dll(load_library(library), symbol)


def build_command(file_name: str, options: str) -> str:
    """The shell command that makes a library of an emitted file."""
    source = harmless(file_name)
    files = [*(() if source.endswith(".cu") else ("-x", "cu")), source, "-o", f"lib{Path(source).stem}.so"]
    return f"nvcc {shlex.join(_COMMON_FLAGS)} {options} {shlex.join(files)}"


def ptxas_usage(log: str) -> dict[str, Usage]:
    return {symbol: Usage(int(registers), int(spills)) for symbol, spills, registers in _REPORT.findall(log)}


def _compile(source: Source, library: Path, timeout_s: float) -> dict[str, Usage]:
    unit = library.with_suffix(".cu")
    unit.write_text(source.text)
    command = [
        executable(),
        *_CACHED_FLAGS,
        *source.search_flags,
        str(unit),
        *source.flags,
        "-o",
        str(library),
    ]
    status, log = run_compiler(command, library.parent, timeout_s)
    if status:
        errors = [
            line for line in log.splitlines() if re.search(r"error\b(?! detected)", line, re.IGNORECASE)
        ] or log.splitlines()[-3:]
        message = "\n".join(line.rpartition("/include/")[2][:300] for line in errors[:3])
        repeatable = bool(re.search(r"\(\d+\): error|^ptxas.*error", log, re.MULTILINE))
        raise CompileError(message or f"nvcc ended with status {status}", repeatable)
    # Only a library with device functions has sizes to read. The others may need a GPU to load.
    return {
        symbol: usage._replace(smem_bytes=load_kernel(library, symbol).smem_bytes)
        for symbol, usage in ptxas_usage(log).items()
    }


NVCC = Compiler(version, _CACHED_FLAGS, ".so", _compile)
