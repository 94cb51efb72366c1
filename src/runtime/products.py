"""Reads a call's sizes, strides and types as a problem. What torch would refuse is left for it to refuse."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .counter import Declined

_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_SHAPES, _DTYPES, _STRIDES = "unsupported shapes", "unsupported dtypes", "unsupported strides"


class Product(NamedTuple):
    fields: dict[str, Any]  # of a request
    operands: tuple[str, ...]  # each tensor's name in Call
    shape: tuple[int, ...]  # of the output
    dtype: torch.dtype
    packs_a: bool  # A is copied first, as torch would copy it


class _Matrix(NamedTuple):
    order: str
    pitch: int


def read_matmul(operands: Sequence[Tensor], constant_b: bool) -> Product:
    a, b = operands
    read = _batched if b.dim() > 2 else _folded
    return read(a, b, {"dtype": _shared_type(operands), "constant_b": constant_b})


def read_linear(operands: Sequence[Tensor], constant_b: bool) -> Product:
    x, weight, *bias = operands
    if weight.dim() != 2:
        raise Declined(_SHAPES)
    product = _folded(x, weight.t(), {"dtype": _shared_type(operands), "constant_b": constant_b})
    return _with_bias(product, *bias) if bias else product


def read_scaled_mm(
    operands: Sequence[Tensor], out_dtype: torch.dtype, fast_accum: bool, constant_b: bool
) -> Product:
    a, b, scale_a, scale_b, *bias = operands
    types = a.dtype, b.dtype, scale_a.dtype, scale_b.dtype
    if types != (torch.float8_e4m3fn,) * 2 + (torch.float32,) * 2 or out_dtype not in _TYPES:
        raise Declined(_DTYPES)
    if a.dim() != 2 or b.dim() != 2 or b.shape[0] % 16 or b.shape[1] % 16:
        raise Declined(_SHAPES)
    if scale_a.numel() == scale_b.numel() == 1:
        scaling = "tensor"
    elif (scale_a.shape, scale_b.shape) == ((a.shape[0], 1), (1, b.shape[1])):
        scaling = "row"
    else:
        raise Declined("unsupported scales")
    if a.stride(1) != 1 or b.stride(0) != 1 or not (scale_a.is_contiguous() and scale_b.is_contiguous()):
        raise Declined(_STRIDES)
    fields = {"dtype": "fp8_e4m3", "out_dtype": _TYPES[out_dtype], "scaling": scaling}
    product = _folded(a, b, fields | {"fast_accum": fast_accum, "constant_b": constant_b})
    product = product._replace(operands=("a", "b", "scale_a", "scale_b"), dtype=out_dtype)
    return _with_bias(product, *bias) if bias else product


def _shared_type(operands: Sequence[Tensor]) -> str:
    dtype = operands[0].dtype
    if dtype not in _TYPES or any(operand.dtype != dtype for operand in operands):
        raise Declined(_DTYPES)
    return _TYPES[dtype]


def _folded(a: Tensor, b: Tensor, fields: dict[str, Any]) -> Product:
    """All of A's sides but the last are M."""
    if a.dim() < 1 or b.dim() != 2 or a.shape[-1] != b.shape[0]:
        raise Declined(_SHAPES)
    m, (k, n) = prod(a.shape[:-1]), b.shape
    if not (right := _matrix(k, n, *b.stride())):
        raise Declined(_STRIDES)
    row_stride = _joint_stride(a.shape[:-1], a.stride()[:-1])
    given = None if row_stride is None else _matrix(m, k, row_stride, a.stride(-1))
    fields = fields | _sizes(m, n, k, given or _Matrix("T", k), right)
    return Product(fields, ("a", "b"), (*a.shape[:-1], n), a.dtype, packs_a=not given)


def _batched(a: Tensor, b: Tensor, fields: dict[str, Any]) -> Product:
    if a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise Declined(_SHAPES)
    (m, k), n = a.shape[-2:], b.shape[-1]
    fields = fields | _sizes(m, n, k, _stacked(a), _stacked(b)) | {"batch": prod(a.shape[:-2])}
    return Product(fields, ("a", "b"), (*a.shape[:-1], n), a.dtype, packs_a=False)


def _with_bias(product: Product, bias: Tensor) -> Product:
    if bias.shape != product.shape[-1:] or bias.dtype != product.dtype or not bias.is_contiguous():
        raise Declined("unsupported bias")
    return product._replace(
        fields=product.fields | {"epilogue": "bias"}, operands=(*product.operands, "bias")
    )


def _sizes(m: int, n: int, k: int, a: _Matrix, b: _Matrix) -> dict[str, Any]:
    return {"m": m, "n": n, "k": k, "layout": a.order + b.order, "lda": a.pitch, "ldb": b.pitch}


def _matrix(rows: int, columns: int, row_stride: int, column_stride: int) -> _Matrix | None:
    """The stride of a side of one is arbitrary, so it is not read."""
    if (column_stride == 1 or columns == 1) and (rows == 1 or row_stride >= columns):
        return _Matrix("T", columns if rows == 1 else row_stride)
    if (row_stride == 1 or rows == 1) and (columns == 1 or column_stride >= rows):
        return _Matrix("N", rows if columns == 1 else column_stride)
    return None


def _stacked(tensor: Tensor) -> _Matrix:
    """Kernels take each matrix of a batch to follow the one before."""
    rows, columns = tensor.shape[-2:]
    if matrix := _matrix(rows, columns, *tensor.stride()[-2:]):
        extent = matrix.pitch * (rows if matrix.order == "T" else columns)
        if prod(tensor.shape[:-2]) == 1 or _joint_stride(tensor.shape[:-2], tensor.stride()[:-2]) == extent:
            return matrix
    raise Declined(_STRIDES)


def _joint_stride(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """The one stride that steps through all these sides, if there is one."""
    sides = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(sides)):
        return None
    return sides[-1][1] if sides else 1
