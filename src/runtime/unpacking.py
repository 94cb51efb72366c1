"""Turns packed 4-bit weights back into 16-bit ones."""

from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from ..api import load_selector
from ..gemm.errors import InputError
from ..gemm.nibbles import PACKED_DEPTH, SYMMETRIC_ZERO
from ..gemm.operands import operands
from ..gemm.problem import Family
from ..gemm.request import Request
from ..model.features.estimates import LAUNCH_US
from . import dispatch
from .checkpoints import nibbles
from .operators import define
from .packing import unpacked_shape, weight_fields
from .steps import launch_step

WEIGHT_SCHEMA = "Tensor codes, Tensor scales, Tensor? zeros, Tensor? order"
_E2M1_OVER_E4M3 = 2.0**6  # the ratio of their least normal values


def unpack(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The weight as [N, K] or [E, N, K]. Nothing comes from the host, so a CUDA graph can capture this."""
    weight = _by_our_kernel(codes, scales, zeros, dtype)
    weight = _by_torch(codes, scales, zeros, dtype) if weight is None else weight
    if order is None:
        return weight
    shape = unpacked_shape(codes, order)
    return weight.new_empty(shape).scatter_(-1, order.long().unsqueeze(-2).expand(shape), weight)


def unpacking_pays(request: Request) -> bool:
    """Whether unpacking first, and then a 16-bit product, is predicted to beat the 4-bit kernel."""
    chooser, packed = dispatch.chooser, request.problem
    if not chooser.settings.min_gain or not chooser.would_run(request):
        return False
    dense = replace(packed, b_dtype=None, group_size=None, zero_points=False, constant_b=False)
    select = load_selector(chooser.settings.model, chooser.settings.db).select
    try:
        after = select(replace(request, problem=dense))
    except InputError:
        return False
    moved_bytes = operands(packed)["b"].bytes + operands(dense)["b"].bytes
    unpack_us = LAUNCH_US + moved_bytes / request.gpu.dram_bytes_per_us
    dense_us = min(after.best.predicted_us, after.predicted_cublas_us or inf)
    return unpack_us + dense_us < select(request).best.predicted_us


def _by_our_kernel(codes: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    tensors = {"codes": codes, "scales": scales, "zeros": zeros}
    fields = weight_fields(codes, scales, zeros)
    # It is held back with the other 4-bit kernels, until a model has measured them.
    if not dispatch.chooser.may_run(Family(b_dtype=fields["b_dtype"], group_size=PACKED_DEPTH)):
        return None
    if not all(
        each is None or (each.is_contiguous() and not each.data_ptr() % 16) for each in tensors.values()
    ):
        return None
    values = codes.new_empty(unpacked_shape(codes, None), dtype=dtype)
    addresses = {name: 0 if each is None else each.data_ptr() for name, each in tensors.items()}
    sizes = {
        "n": fields["n"],
        "k": fields["k"],
        "groups": scales.shape[-2],
        "experts": codes.shape[:-2].numel(),
    }
    arguments = {"b_dtype": fields["b_dtype"], "values": values.data_ptr(), **addresses, **sizes}
    return values if launch_step("unpack", dtype, codes.device, **arguments) else None


def _by_torch(codes: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
    # As gemm/nibbles.py's unpack_codes, whose list of indexes would be copied from the host.
    words = nibbles(codes).unflatten(-1, (-1, PACKED_DEPTH // 8, 2, 4))
    values = words.movedim(-1, -3).flatten(-4).unflatten(-1, (scales.shape[-2], -1))
    if scales.dtype == torch.uint8:
        # E2M1's sign, exponent and fraction keep their meaning in their places in E4M3, subnormals too.
        values = ((values & 8) << 4 | (values & 7) << 2).view(torch.float8_e4m3fn).float() * _E2M1_OVER_E4M3
        scales = scales.view(torch.float8_e8m0fnu).float()
    else:
        values = values.to(dtype).sub_(SYMMETRIC_ZERO if zeros is None else zeros.mT[..., None])
    return values.mul_(scales.mT[..., None]).to(dtype).flatten(-2)


def _fake(codes: Tensor, _scales: Tensor, _zeros: object, order: Tensor | None, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(unpacked_shape(codes, order), dtype=dtype)


UNPACK = define(f"_unpack({WEIGHT_SCHEMA}, ScalarType dtype) -> Tensor", unpack, _fake)
