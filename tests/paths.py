"""Cases that together take every path of the `cuda` kernel, and their check on a GPU or the interpreter."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gemmpick.autotuner.timing.operands import make_operands, tolerances
from gemmpick.autotuner.timing.reference import reference_side_outputs
from gemmpick.backends import BACKENDS, can_take
from gemmpick.backends.base import take
from gemmpick.backends.cuda.config import CudaConfig
from gemmpick.backends.cuda.problems import is_plain, size_steps
from gemmpick.gemm.dtype import FORMATS
from gemmpick.gemm.epilogue import EPILOGUES
from gemmpick.gemm.errors import InputError
from gemmpick.gemm.problem import LAYOUTS, make_problem, packed_strides, resized
from gemmpick.gemm.request import require_supported


class Case(NamedTuple):
    config: CudaConfig
    kind: dict
    sizes: tuple[int, int, int]

    @property
    def problem(self):
        return make_problem(*self.sizes, constant_b=True, **self.kind)

    @property
    def name(self):
        return f"{self.config.name}_{self.problem.family.name}"

    def grown(self, times):
        """With that many times the tiles along each side, and the same remainders."""
        return resized(self.problem, *(size + 256 * (times - 1) for size in self.sizes))


def case(tile, sizes, *options, **kind):
    fields = {name: value for option in options for name, value in option.items()}
    config = CudaConfig(tile_m=tile[0], tile_n=tile[1], tile_k=tile[2], stages=3, early_launch=True)
    return Case(replace(config, **fields), kind, sizes)


SWAP, STAGED, EARLY = {"swap_ab": True}, {"epilogue_schedule": "tma"}, {"early_b": True}
PINGPONG, COOPERATIVE = {"schedule": "pingpong"}, {"schedule": "cooperative"}
SPLIT, TALL, WIDE = {"split_k": 3}, {"cluster_m": 2}, {"cluster_n": 2}
ANY, STREAM, COPY = {"any_alignment": True}, {"stream_k": True}, {"copy_a": True}
BLOCK, ROW = {"dtype": "fp8", "scaling": "block"}, {"dtype": "fp8", "scaling": "row"}
INT4, MXFP4, GATHER = {"b_dtype": "int4"}, {"b_dtype": "mxfp4"}, {"experts": 5, "gather": True}

CASES = [
    # Misaligned rows, and fp32 in any layout.
    case((64, 72, 64), (70, 131, 77), ANY, STAGED, EARLY, epilogue="bias_gelu"),
    case((64, 80, 64), (203, 141, 136), ANY, STAGED, SWAP, PINGPONG, layout="TT", batch=2),
    case((64, 16, 64), (19, 67, 333), ANY, SWAP, SPLIT, layout="NN", epilogue="residual"),
    case((64, 32, 128), (33, 45, 130), ANY, dtype="fp8_e5m2", b_dtype="fp8", out_dtype="fp32"),
    case((64, 32, 64), (131, 72, 200), COPY, layout="NT", batch=2),
    case((128, 96, 32), (150, 264, 104), SWAP, COOPERATIVE, WIDE, dtype="fp32", layout="TT"),
    case((64, 24, 64), (72, 40, 200), SPLIT, dtype="fp32", layout="NN", epilogue="bias"),
    case((128, 64, 32), (67, 131, 70), SWAP, PINGPONG, COPY, ANY, dtype="fp32", layout="NT"),
    # Stream-K, and accumulation in fp32.
    case((64, 64, 64), (64, 440, 1100), STREAM, PINGPONG, STAGED, EARLY, layout="NT", epilogue="bias"),
    case((128, 64, 64), (200, 56, 840), STREAM, COOPERATIVE, TALL, out_dtype="fp32", epilogue="residual"),
    # Gates.
    case((64, 8, 128), (5, 208, 520), SWAP, SPLIT, EARLY, epilogue="bias_swiglu"),
    case((64, 160, 64), (140, 432, 136), STAGED, PINGPONG, TALL, epilogue="bias_geglu", dtype="fp16"),
    case((128, 72, 64), (150, 304, 72), STAGED, SWAP, PINGPONG, WIDE, epilogue="swiglu"),
    case((64, 48, 128), (70, 112, 144), **ROW, epilogue="bias_swiglu"),
    # Norms.
    case((64, 16, 128), (13, 144, 520), SWAP, SPLIT, epilogue="residual_norm"),
    case((128, 40, 64), (45, 160, 320), SWAP, STAGED, scaling="rms", epilogue="swiglu"),
    case((64, 8, 128), (3, 80, 256), SWAP, **INT4, scaling="rms", epilogue="residual_norm"),
    # Block scales.
    case((64, 8, 256), (5, 200, 912), SWAP, SPLIT, EARLY, **BLOCK, epilogue="bias"),
    case((128, 160, 128), (270, 328, 400), STAGED, COOPERATIVE, TALL, **BLOCK),
    case((128, 128, 128), (130, 512, 256), STAGED, PINGPONG, **BLOCK, epilogue="swiglu"),
    case((64, 128, 128), (140, 264, 1168), STAGED, PINGPONG, EARLY, {"stages": 4}, **BLOCK),
    case((64, 72, 128), (76, 136, 1280), SWAP, {"split_k": 2, "stages": 2}, **BLOCK),
    case((64, 40, 512), (41, 256, 640), SWAP, **BLOCK, epilogue="geglu"),
    # Experts.
    case((64, 16, 64), (70, 136, 264), SWAP, SPLIT, experts=7, epilogue="bias"),
    case((64, 96, 64), (400, 200, 136), STAGED, PINGPONG, WIDE, experts=3, layout="TT"),
    case((128, 72, 128), (300, 272, 144), STAGED, SWAP, COOPERATIVE, **ROW, **GATHER, epilogue="bias_swiglu"),
    case((128, 128, 128), (500, 256, 272), STAGED, PINGPONG, **BLOCK, **GATHER, epilogue="swiglu"),
    case((128, 64, 128), (204, 144, 400), STAGED, SWAP, COOPERATIVE, WIDE, **BLOCK, experts=3),
    case((64, 8, 128), (9, 64, 200), SWAP, experts=512, gather=True, epilogue="swiglu"),
    # 4-bit weights.
    case((64, 8, 256), (3, 144, 1152), SWAP, SPLIT, EARLY, **INT4, epilogue="bias"),
    case((128, 24, 128), (30, 272, 416), SWAP, WIDE, **INT4, group_size=32, zero_points=True, dtype="fp16"),
    case(
        (128, 136, 64), (280, 144, 192), SWAP, STAGED, COOPERATIVE, **INT4, group_size=-1, epilogue="swiglu"
    ),
    case((256, 32, 128), (70, 288, 320), SWAP, **INT4, group_size=64, zero_points=True, **GATHER),
    case((64, 16, 256), (40, 160, 352), SWAP, **MXFP4, **GATHER, epilogue="bias_clamped_swiglu"),
    case((64, 32, 64), (33, 80, 96), SWAP, PINGPONG, **MXFP4, dtype="fp16"),
]


def random_case(seed, longest=400):
    """Any family that the kernel takes, with any valid configuration, on awkward sizes and strides."""
    draw, cuda = np.random.default_rng(seed), BACKENDS["cuda"]

    def one_of(values, usually=None):
        return usually if usually and draw.random() < 0.5 else list(values)[draw.integers(len(values))]

    while True:
        number = FORMATS[dtype := one_of(FORMATS)]
        kind = {
            "dtype": dtype,
            "b_dtype": one_of((dtype, *number.partners)),
            "out_dtype": one_of(number.outputs),
            "layout": one_of(LAYOUTS, "TN"),
            "epilogue": one_of(EPILOGUES),
            "scaling": one_of(number.scalings),
            "fast_accum": number.short_sums and draw.random() < 0.3,
            **one_of([{}, {}, {"batch": 2}, {"experts": one_of([2, 9, 40]), "gather": draw.random() < 0.5}]),
        }
        if kind["b_dtype"] == "int4":
            kind |= {"group_size": one_of([32, 64, 128, -1]), "zero_points": draw.random() < 0.5}
        try:
            require_supported(plain := make_problem(256, 256, 256, **kind))
        except InputError:
            continue
        if can_take("cuda", plain):
            break
    family = plain.family
    unit = one_of([1, 16]) if is_plain(family) else 16
    steps = (unit if family.layout[0] == "N" else 1, *(max(unit, step) for step in size_steps(family)))
    sizes = tuple(step * -(-int(longest ** draw.uniform(0.2, 1) * 1.5) // step) for step in steps)
    for stride, least in packed_strides(*sizes, family.layout, family.epilogue).items():
        kind[stride] = least + one_of([0, 2 * unit])
    kernels = cuda.kernels(family)
    fits = cuda.fits(kernels, make_problem(*sizes, **kind))
    usable = np.ones(len(kernels["stages"]), dtype=bool) if fits is None else fits
    # Most of the space has large clusters, so the schedule and the size of the cluster are drawn first.
    for column in kernels["schedule"], kernels["cluster_m"] * kernels["cluster_n"], kernels["split_k"] > 1:
        usable &= column == one_of(np.unique(column[usable])[:3])
    (config,) = cuda.from_columns(take(kernels, draw.choice(np.flatnonzero(usable), 1)))
    return Case(replace(config, early_launch=True, early_b=bool(draw.integers(2))), kind, sizes)


def operands_of(problem, device, expert_rows=()):
    made = make_operands(problem, device, expert_rows=expert_rows)
    made.tensors["workspace"][: 2**16] = 0xFF  # a kernel may not count on zeros there
    return made


def mistakes(problem, made):
    """The outputs that are wrong, or were written outside their rows."""
    relative, absolute = tolerances(problem)
    expected = {"d": (made.reference, absolute)}
    if problem.family.fusion.side_outputs:
        d = made.tensors["d"][0, : problem.m * problem.ldd].view(problem.m, -1)[:, : problem.n].float()
        expected |= {name: (x, 0) for name, x in reference_side_outputs(d, made.values["gamma"]).items()}
    wrong = []
    for name, (wanted, slack) in expected.items():
        found, wanted = made.tensors[name][0].float(), wanted.flatten()
        right = found[: len(wanted)].allclose(wanted, relative, slack, equal_nan=True)
        if not (right and found[len(wanted) :].isnan().all()):
            wrong.append(name)
    return wrong
