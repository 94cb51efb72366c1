"""Decides once for each kind of call whether a kernel of ours runs it, and counts the calls."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api import File, load_selector
from ..gemm.errors import InputError
from ..gemm.problem import Problem
from ..gemm.request import parse_backends, parse_request
from ..gemm.values import boolean
from . import devices
from .counter import LAUNCHED, Declined, calls
from .kernels import Settings, load_pick
from .launcher import Launcher
from .products import Product

_REMEMBERED_DECISIONS = 32_768


class _Decision(NamedTuple):
    launcher: Launcher | None
    reason: str  # why there is none
    problem: Problem | None


_settings = Settings()
_decisions: dict[tuple[Any, ...], _Decision] = {}
_storing = Lock()


def configure(
    *,
    model: File = None,
    db: File = None,
    backends: Sequence[str] | None = None,
    build: bool = True,
    min_gain: float = 1.0,
) -> None:
    """Replaces all of the process's settings, and forgets the picks made so far.

    `build=False` admits only kernels that are in the cache. A pick runs if it is predicted to be at least
    `min_gain` times as fast as cuBLAS.
    """
    global _settings
    if not isinstance(min_gain, int | float) or not min_gain >= 0:
        raise InputError("min_gain", "must be a number, 0 or more")
    load_selector(model, db)  # a bad file is reported here, and not in the middle of a model
    admitted = None if backends is None else parse_backends(backends)
    with _storing:
        _settings = Settings(model, db, admitted, boolean("build", build), min_gain)
        _decisions.clear()


def save_workload(file: str | Path) -> None:
    """Writes the problems met since `configure`, as JSON Lines for `gemmpick build`."""
    with _storing:
        problems = dict.fromkeys(decision.problem for decision in _decisions.values())
    Path(file).write_text("".join(json.dumps(asdict(problem)) + "\n" for problem in problems if problem))


def try_launch(read: Callable[..., Product], operands: Sequence[Tensor], *options: Any) -> Tensor | None:
    """The result, or None if the call is torch's. `read` is one of products.py's readers."""
    lacks_tf32 = operands[0].dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    key = (read, options, lacks_tf32, *[(t.shape, t.stride(), t.dtype, t.device) for t in operands])
    try:
        launcher, reason, _ = _decisions.get(key) or _decide(key, operands)
        if launcher:
            output = launcher.run(operands)
            calls[LAUNCHED] += 1
            return output
    except Declined as declined:
        reason = declined.args[0]
    calls[reason] += 1
    return None


def _decide(key: tuple[Any, ...], operands: Sequence[Tensor]) -> _Decision:
    read, options, lacks_tf32 = key[:3]
    device, problem = operands[0].device, None
    try:
        gpu = devices.gpu_name(device)
        if any(operand.device != device for operand in operands):
            raise Declined("operands on several devices")
        if not all(operand.numel() for operand in operands):
            raise Declined("an empty operand")
        if lacks_tf32:
            raise Declined("fp32 with TF32 off")
        product = read(operands, *options)
        request = parse_request(product.fields | {"gpu": gpu, "backends": _settings.backends})
        problem = request.problem
        if devices.is_capturing(device.index):
            return _Decision(None, "first met during capture", problem)  # and so not remembered
        launcher = Launcher(product, problem, *load_pick(request, _settings), device.index)
        decision = _Decision(launcher, "", problem)
    except Declined as declined:
        decision = _Decision(None, declined.args[0], problem)
    except InputError as error:
        decision = _Decision(None, f"no kernel for this {error.field}", None)
    with _storing:
        if len(_decisions) >= _REMEMBERED_DECISIONS:
            del _decisions[next(iter(_decisions))]
        _decisions[key] = decision
    return decision
