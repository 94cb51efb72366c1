"""PyTorch's TunableOp files and cuBLASLt's logs. Both are column-major, and are read as streams."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial

from ...gemm.errors import InputError
from .entries import Entry, Fields, Given, entry, from_column_major

TUNABLE_LINE = re.compile(r"(Validator|\w+TunableOp_\w+),")
CUBLAS_LINE = re.compile(r"\[cublasLt\]\[\d+\]\[\w+\]")
_OPERATOR = re.compile(r"(Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp_(\w+)_[TN]{2}")
_SIGNATURE = re.compile(
    r"([tn])([tn])_(\d{1,18})_(\d{1,18})_(\d{1,18})(?:_B_(\d{1,18}))?(?:_ld_(\d{1,18})_(\d{1,18})_(\d{1,18}))?(_\w*)?"
)
_TRACE = re.compile(r"\[cublasLt\]\[\d+\]\[Trace\]\[cublasLt[A-Z]*Matmul\]")
_DESCRIPTOR = re.compile(r"\b([ABD]desc|computeDesc)=\[([^\]]*)\]")
_ADDRESS, _BETA = re.compile(r"0[xX][0-9a-fA-F]+"), re.compile(r"\bbeta=(\S+)")
_CUBLAS_TYPES = {"R_16BF": "bf16", "R_16F": "fp16", "R_32F": "fp32", "R_8F_E4M3": "fp8_e4m3"}
_CUBLAS_SCALINGS = {"SCALAR_32F": "tensor", "OUTER_VEC_32F": "row"}
_CUBLAS_EPILOGUES = {"DEFAULT": "none", "BIAS": "bias", "RELU_BIAS": "bias_relu", "GELU_BIAS": "bias_gelu"}


def read_tunable(lines: Iterable[str], given: Given) -> Iterator[Entry]:
    @lru_cache(maxsize=4096)
    def read(operator: str, signature: str) -> Entry:
        return entry("", partial(_tunable_fields, operator, signature), given)

    for number, line in enumerate(lines, start=1):
        operator, signature, *_ = [cell.strip() for cell in line.split(",", 2)] + [""]
        if (operator or signature) and operator != "Validator":
            yield read(operator, signature)._replace(place=f"line {number}")


def _tunable_fields(operator: str, signature: str) -> Fields:
    if not (named := _OPERATOR.fullmatch(operator)) or not (sizes := _SIGNATURE.fullmatch(signature)):
        raise InputError("line", "is not a GEMM operator with its sizes")
    m, n, k, batch, lda, ldb, ldc = (size and int(size) for size in sizes.groups()[2:9])
    fields = from_column_major(m, n, k, sizes[1] == "t", sizes[2] == "t") | {"batch": batch or 1}
    fields |= {"lda": ldb, "ldb": lda, "ldd": ldc} if ldc else {}
    if named[1] != "ScaledGemm":
        return fields | {"dtype": named[2], "epilogue": "bias" if named[1] == "GemmAndBias" else "none"}
    types, tail = re.findall(r"Float8_[^_]+|[^_]+", named[2]), sizes[10] or ""
    if len(types) != 3 or types[0] != types[1]:
        raise InputError("dtype", f"A and B must have one type, not {named[2]}")
    fields |= {"dtype": types[0], "out_dtype": types[2], "scaling": "row" if "_rw_1" in tail else "tensor"}
    return fields | {"epilogue": "bias" if re.search(r"_bias_(?!None)", tail) else "none"}


def read_cublas(lines: Iterable[str], given: Given) -> Iterator[Entry]:
    @lru_cache(maxsize=4096)
    def read(call: str) -> Entry:
        return entry("", partial(_cublas_fields, call), given)

    for number, line in enumerate(lines, start=1):
        if trace := _TRACE.search(line):
            yield read(_ADDRESS.sub("", line[trace.end() :]))._replace(place=f"line {number}")


def _cublas_fields(call: str) -> Fields:
    found = {name: dict(re.findall(r"(\w+)=(\S+)", text)) for name, text in _DESCRIPTOR.findall(call)}
    try:
        a, b, d, compute = (found[name] for name in ("Adesc", "Bdesc", "Ddesc", "computeDesc"))
        transa, transb = (compute.get(name, "OP_N") != "OP_N" for name in ("transa", "transb"))
        fields = from_column_major(
            int(d["rows"]), int(d["cols"]), int(a["rows" if transa else "cols"]), transa, transb
        )
        fields |= {
            "lda": int(b["ld"]),
            "ldb": int(a["ld"]),
            "ldd": int(d["ld"]),
            "batch": int(d.get("batchCount", 1)),
        }
        types = [_CUBLAS_TYPES.get(matrix["type"], matrix["type"]) for matrix in (a, b, d)]
    except (KeyError, ValueError) as error:
        raise InputError("line", f"is cut short or garbled, at {error}") from error
    if any(matrix.get("order", "ORDER_COL") != "ORDER_COL" for matrix in (a, b, d)):
        raise InputError("order", "only column-major calls are read")
    if types[0] != types[1]:
        raise InputError("dtype", f"A and B must have one type, not {types[0]} and {types[1]}")
    epilogue = compute.get("epilogue", "DEFAULT").removeprefix("EPILOGUE_")
    epilogue = _CUBLAS_EPILOGUES.get(epilogue, epilogue)
    if (beta := _BETA.search(call)) and beta[1].strip("0.-"):
        epilogue = "residual" if epilogue == "none" else f"{epilogue} with a residual"
    if types[0] == "fp8_e4m3":
        modes = {compute.get(name, "SCALAR_32F") for name in ("aScaleMode", "bScaleMode")}
        scaling = " and ".join(sorted(_CUBLAS_SCALINGS.get(mode, mode) for mode in modes))
        fields |= {"scaling": scaling, "fast_accum": compute.get("fastAccumulationFlag", "0") != "0"}
    return fields | {"dtype": types[0], "out_dtype": types[2], "epilogue": epilogue}
