"""A flat request, read into its three records."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from .errors import InputError
from .gpu import Gpu, parse_gpu
from .problem import PROBLEM_FIELDS, Problem, contiguous_sizes, parse_problem
from .values import boolean, choice, integer, reject_unknown

BACKEND_NAMES = ("cutlass", "cuda", "triton", "tile")
SCOPES = ("verified", "full")
MAX_TOP_K = 100


@dataclass(frozen=True, slots=True)
class Options:
    batch_invariant: bool = False
    backends: tuple[str, ...] | None = None  # None admits all
    top_k: int = 1
    scope: str = "verified"


@dataclass(frozen=True, slots=True)
class Request:
    problem: Problem
    gpu: Gpu
    options: Options


REQUEST_FIELDS = ("M", "N", "K", *PROBLEM_FIELDS, "gpu", "sm_count", *(f.name for f in fields(Options)))
_KNOWN = dict.fromkeys(REQUEST_FIELDS)


def parse_request(flat: Mapping[str, object]) -> Request:
    """Reads a request, in which a null stands for the default."""
    reject_unknown(flat, _KNOWN)
    given = {field.lower(): value for field, value in flat.items() if value is not None}
    for size in "MNK":
        if flat.get(size) is not None and flat.get(size.lower()) is not None:
            raise InputError(size, f"is given twice, as {size} and as {size.lower()}")
    problem = parse_problem(given)
    gpu = parse_gpu(given.get("gpu", "h100-sxm"))
    options = Options(
        batch_invariant=boolean("batch_invariant", given.get("batch_invariant", False)),
        backends=parse_backends(given["backends"]) if "backends" in given else None,
        top_k=integer("top_k", given.get("top_k", 1), high=MAX_TOP_K),
        scope=choice("scope", given.get("scope", "verified"), SCOPES),
    )
    _require_built(problem)
    if integer("sm_count", given.get("sm_count", gpu.sm_count), high=gpu.sm_count) != gpu.sm_count:
        raise InputError("sm_count", f"a budget below the GPU's {gpu.sm_count} SMs is not supported yet")
    if options.batch_invariant:
        raise InputError("batch_invariant", "true is not supported yet")
    return Request(problem, gpu, options)


def _require_built(problem: Problem) -> None:
    """Refuses, by name, the values that no kernel is built and checked for yet."""
    if problem.dtype not in ("bf16", "fp16"):
        raise InputError("dtype", f"{problem.dtype} is not supported yet; use bf16 or fp16")
    if problem.epilogue == "residual":
        raise InputError("epilogue", "residual is not supported yet")
    _require(problem, {"out_dtype": problem.dtype, "batch": 1}, "is not supported yet")


def require_measurable(problem: Problem) -> None:
    """The timer makes packed operands, and no bias."""
    _require_built(problem)
    packed = {field: getattr(problem, size) for field, size in contiguous_sizes(problem.layout).items()}
    _require(problem, {"epilogue": "none", **packed}, "cannot be timed yet")


def _require(problem: Problem, working: Mapping[str, object], cause: str) -> None:
    for field, value in working.items():
        if getattr(problem, field) != value:
            raise InputError(field, f"{getattr(problem, field)} {cause}; use {value}")


def parse_backends(value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not value:
        raise InputError("backends", f"must be a list of one or more of {', '.join(BACKEND_NAMES)}")
    return tuple(dict.fromkeys(choice("backends", name, BACKEND_NAMES) for name in value))
