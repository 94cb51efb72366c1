"""The source of one kernel: for NVRTC, or with a launcher for a user to keep."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ...gemm.problem import Family, Problem
from ..base import BAND_BYTES, BAND_ROWS, Source
from ..nvcc import build_command
from ..nvrtc import NVRTC
from ..templates import emitted_signature, template
from .config import CudaConfig
from .launcher import alignments
from .parameters import COPY, parameters, prefetches
from .problems import size_steps
from .resources import MOST_EXPERTS, layout_of
from .workspace import ARRIVAL_BYTES, LEAST_PART_STEPS, MOST_PARTS, MOST_SMS

_HERE = Path(__file__).parent
_ELEMENTS = {"bf16": "bf16", "fp16": "f16", "fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2", "fp32": "tf32"}
_SHAPE = ("tile_m", "tile_n", "tile_k", "cluster_m", "cluster_n", "split_k", "stages")
_EPILOGUE = ("fusion", "store_direct", "store_staged", "epilogue")


@cache
def _header(name: str) -> str:
    return (_HERE / f"{name}.cuh").read_text()


def _text(symbol: str, config: CudaConfig, family: Family) -> str:
    placed = layout_of(config.kernel, family)
    in_registers = family.unpacks_b or (family.in_bytes == 4 and placed["row_strip"] > 0)
    elements = [_ELEMENTS[family.dtype], _ELEMENTS[family.dtype if family.unpacks_b else family.b_format]]
    spec = template(_HERE / "spec.cuh.jinja").render(
        symbol=symbol,
        config=config,
        family=family,
        in_registers=in_registers,
        elements=elements[:: -1 if config.swap_ab else 1],
        half="f16" if family.out_dtype == "fp16" else "bf16",
        flags={
            "swap": config.swap_ab,
            "staged": config.epilogue_schedule == "tma",
            "any_alignment": config.any_alignment,
            "transposes_a": config.copy_a,
            "stream_k": config.stream_k,
            "batched": family.batched,
            "grouped": family.grouped,
            "gather": family.gather,
            "gated": family.fusion.is_gated,
            "starts_norm": bool(family.fusion.side_outputs),
            "prefetches": prefetches(family),
            "half_inputs": family.dtype == "fp16",
            "zeros": family.zero_points,
        },
        constants={name: getattr(config, name) for name in _SHAPE}
        | {"input_bytes": family.in_bytes, "most_experts": MOST_EXPERTS}
        | {"group_size": max(family.group_size or 0, 0)}
        | placed,
    )
    records = [parameters(config.kernel, family), *[COPY] * config.may_prepare]
    structs = template(_HERE / "parameters.cuh.jinja").render(records=records)
    scheduler = "scheduler_experts" if family.grouped else "scheduler"
    multiply: tuple[str, ...] = ("multiply_registers",) if in_registers else ("operands", "multiply")
    if placed["partials"]:
        multiply = (
            "operands",
            "partials",
            "multiply_overlapped" if placed["overlaps"] else "multiply_partials",
        )
    parts = ("pipeline", scheduler, "copiers", "loader", *_EPILOGUE, *multiply, "mainloop", "kernel")
    return "\n".join([_header("ptx"), spec, structs, *map(_header, (*parts, *["copy"] * config.may_prepare))])


def translation_unit(configs: Sequence[CudaConfig], family: Family) -> Source:
    (config,) = configs
    symbol = f"{config.kernel.name}_{family.name}"
    return Source(NVRTC, _text(symbol, config, family), (symbol,))


def emit(config: CudaConfig, problem: Problem, file_name: str, sm_count: int) -> str:
    return template(_HERE / "standalone.cu.jinja").render(
        emitted_signature(problem),
        config=config,
        sm_count=sm_count,
        size_steps=size_steps(problem.family),
        members=parameters(config.kernel, problem.family).offsets,
        addresses={
            name: alignment
            for name, alignment in alignments(config, problem.family).items()
            if name != "c"  # which may be null
        },
        command=build_command(file_name, "-cudart=static"),
        band_bytes=BAND_BYTES,
        band_rows=BAND_ROWS,
        stream_k={
            "arrival_bytes": ARRIVAL_BYTES,
            "steps": LEAST_PART_STEPS,
            "parts": MOST_PARTS,
            "sms": MOST_SMS,
        },
        text=_text("gemmpick", config, problem.family),
    )
