"""The families and GPUs that the training rounds measure, by the names of their data's folders."""

from functools import cache

from gemmpick.autotuner.registry.datasets import DATASETS, REFERENCE_SUITE
from gemmpick.gemm.errors import GemmpickError
from gemmpick.gemm.request import parse_request

FP8 = {"dtype": "fp8_e4m3"}
BLOCK, INT4, MXFP4 = FP8 | {"scaling": "block"}, {"b_dtype": "int4"}, {"b_dtype": "mxfp4"}
SWIGLU, EXPERTS = {"epilogue": "swiglu"}, {"experts": 8}
GATE_UP = EXPERTS | SWIGLU | {"gather": True}
SETTINGS = {
    "plain": {},
    "tt": {"layout": "TT"},
    "nn": {"layout": "NN"},
    "nt": {"layout": "NT"},
    "fp8": FP8,
    "fp8_fast": FP8 | {"fast_accum": True},
    "fp8_row": FP8 | {"scaling": "row"},
    "fp8_row_fast": FP8 | {"scaling": "row", "fast_accum": True},
    "fp8_row_bias": FP8 | {"scaling": "row", "epilogue": "bias"},
    "fp32": {"dtype": "fp32"},
    "fp32_tt": {"dtype": "fp32", "layout": "TT"},
    "fp32_nn": {"dtype": "fp32", "layout": "NN"},
    "fp32_nt": {"dtype": "fp32", "layout": "NT"},
    "bias": {"epilogue": "bias"},
    "bias_tt": {"epilogue": "bias", "layout": "TT"},
    "bias_gelu": {"epilogue": "bias_gelu"},
    "residual": {"epilogue": "residual"},
    "batched": {"batch": 4},
    "batched_tt": {"batch": 4, "layout": "TT"},
    "batched_nt": {"batch": 4, "layout": "NT"},
    "wide": {"out_dtype": "fp32"},
    "wide_nt_residual": {"out_dtype": "fp32", "layout": "NT", "epilogue": "residual"},
    "e5m2": {"dtype": "fp8_e5m2", "b_dtype": "fp8_e4m3"},
    "swiglu": SWIGLU,
    "fp8_row_swiglu": FP8 | SWIGLU | {"scaling": "row"},
    "residual_norm": {"epilogue": "residual_norm"},
    "rms": {"scaling": "rms"},
    "rms_swiglu": SWIGLU | {"scaling": "rms"},
    "block": BLOCK,
    "block_swiglu": BLOCK | SWIGLU,
    "experts": EXPERTS,
    "experts_gate_up": GATE_UP,
    "experts_tt": EXPERTS | {"layout": "TT"},
    "experts_row": EXPERTS | FP8 | {"scaling": "row"},
    "experts_block": EXPERTS | BLOCK,
    "experts_block_gate_up": GATE_UP | BLOCK,
    "int4": INT4,
    "int4_zeros": INT4 | {"zero_points": True},
    "int4_g32": INT4 | {"group_size": 32},
    "int4_swiglu": INT4 | SWIGLU,
    "mxfp4": MXFP4,
    "experts_int4": EXPERTS | INT4,
    "experts_int4_gate_up": GATE_UP | INT4,
    "experts_mxfp4": EXPERTS | MXFP4 | {"epilogue": "bias"},
    "experts_mxfp4_gate_up": GATE_UP | MXFP4 | {"epilogue": "bias_clamped_swiglu"},
    "sm116": {"sm_count": 116},
    "h200": {"gpu": "h200"},
}
FAMILY_DATA = DATASETS / "families"
SUITES = [REFERENCE_SUITE, *sorted((DATASETS / "suites").glob("*.csv"))]


def request_of(name):
    return parse_request({"m": 64, "n": 64, "k": 64, **SETTINGS[name]})


@cache
def setting_of(gpu, family):
    """The setting of that family on that GPU, or else the family's first, whose folder they then share."""
    alike = [name for name in SETTINGS if request_of(name).problem.family == family]
    if not alike:
        raise GemmpickError(f"{family.name} has no folder in datasets/: add it to SETTINGS")
    return next((name for name in alike if request_of(name).gpu.name == gpu), alike[0])
