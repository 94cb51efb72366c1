"""Builds cubins in this process with NVRTC, which needs no CUDA toolkit."""

from functools import cache
from pathlib import Path
from typing import Any

from ..gemm.errors import GemmpickError, import_extra
from .base import CompileError, Compiler, Source, Usage
from .nvcc import ptxas_usage

_FLAGS = ("--std=c++17", "--gpu-architecture=sm_90a", "--ptxas-options=-v")


def _nvrtc() -> Any:
    return import_extra("cuda.bindings.nvrtc", "cuda")


@cache
def _version() -> str:
    try:
        _, major, minor = _nvrtc().nvrtcVersion()
    except RuntimeError as error:  # the bindings came without the library
        raise GemmpickError("this needs NVRTC: install gemmpick's `cuda` extra") from error
    return f"NVRTC {major}.{minor}"


def _compile(source: Source, cubin: Path, _timeout_s: float) -> dict[str, Usage]:
    nvrtc, flags = _nvrtc(), [flag.encode() for flag in (*_FLAGS, *source.flags)]
    _, program = nvrtc.nvrtcCreateProgram(source.text.encode(), b"kernel.cu", 0, [], [])

    def fetch(size: Any, read: Any) -> bytearray:
        read(program, contents := bytearray(size(program)[1]))
        return contents

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status:
            errors = [line for line in log.splitlines() if "error" in line.lower()]
            raise CompileError("\n".join(errors[:3]) or status.name, status.name == "NVRTC_ERROR_COMPILATION")
        cubin.write_bytes(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return ptxas_usage(log)


NVRTC = Compiler(_version, _FLAGS, ".cubin", _compile)
