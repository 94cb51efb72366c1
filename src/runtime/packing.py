"""The one layout in which 4-bit weights are kept, whichever checkpoint they came from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..gemm.errors import InputError
from ..gemm.nibbles import MOST_SCALE_EXPONENT, PACKED_DEPTH, PACKED_LAYOUT, SYMMETRIC_ZERO, pack_codes
from ..gemm.values import boolean, integer
from .checkpoints import Layer, read_layer, split_stack

ACTIVATION_TYPES = torch.bfloat16, torch.float16
_EXPERT = "{}"
_EXPONENT_BIAS = 127


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A weight of N outputs and K inputs, or a stack of them, whose tensors all have a side for the experts.

    Only `bias` is public. The other tensors mean something only under `layout`.
    """

    codes: Tensor  # uint8 [N, K / 2], in the order of gemm/nibbles.py
    scales: tuple[Tensor, ...]  # [groups, N]: int4's in each dtype that they serve, or MXFP4's exponents
    zeros: Tensor | None  # uint8 [groups, N], unless all are SYMMETRIC_ZERO
    # int32 [K]: the input of each column of `codes`, if they are out of order or padding follows them
    order: Tensor | None
    bias: Tensor | None = None  # the checkpoint's, in the order of the packed rows
    layout: int = PACKED_LAYOUT

    @property
    def shape(self) -> tuple[int, ...]:
        return unpacked_shape(self.codes, self.order)

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        device = torch.device(device)
        moved: dict[str, Any] = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, scales=tuple(each.to(device) for each in self.scales), **moved)


def unpacked_shape(codes: Tensor, order: Tensor | None) -> tuple[int, ...]:
    return *codes.shape[:-1], 2 * codes.shape[-1] if order is None else order.shape[-1]


def tensors_for(
    x: Tensor, weight: PackedWeight, name: str = "weight"
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The codes, scales, zeros and order that multiply `x`. `name` is the weight's in an error."""
    if not isinstance(weight, PackedWeight):
        raise InputError(name, f"must come from pack_weight, and is a {type(weight).__name__}")
    if weight.layout != PACKED_LAYOUT:
        raise InputError(
            name, f"has layout {weight.layout}, and this release reads {PACKED_LAYOUT}: pack it again"
        )
    if x.dtype not in ACTIVATION_TYPES:
        raise InputError("x", f"must be torch.bfloat16 or torch.float16, not {x.dtype}")
    if weight.codes.device != x.device:
        raise InputError(name, f"is on {weight.codes.device}, and x on {x.device}: move it with `to`")
    for scales in weight.scales:
        if scales.dtype in (x.dtype, torch.uint8):
            return weight.codes, scales, weight.zeros, weight.order
    raise InputError(name, f"was packed for {weight.scales[0].dtype}, and x is {x.dtype}")


def weight_fields(codes: Tensor, scales: Tensor, zeros: Tensor | None) -> dict[str, Any]:
    """What a request says of a packed weight."""
    n, k = unpacked_shape(codes, None)[-2:]
    b_dtype, group_size = "mxfp4" if scales.dtype == torch.uint8 else "int4", k // scales.shape[-2]
    return {"n": n, "k": k, "b_dtype": b_dtype, "group_size": group_size, "zero_points": zeros is not None}


def pack_weight(
    tensors: Mapping[str, Tensor],
    format: str,
    prefix: str | Sequence[str] = "",
    *,
    experts: int | None = None,
    interleaved: bool = False,
    dtype: torch.dtype | None = None,
) -> PackedWeight:
    """One layer's weight, from those of a checkpoint's tensors whose names start with `prefix`.

    Several prefixes join their layers' outputs, as for a gate and an up layer. With `experts`, "{}" in a
    prefix stands for each one's number; tensors that are stacked already need neither. `interleaved` says
    that gate and up rows alternate, as gpt-oss's do. `dtype` keeps scales for only those activations.
    """
    prefixes = [prefix] if isinstance(prefix, str) else prefix
    if not (isinstance(prefixes, Sequence) and prefixes and all(isinstance(each, str) for each in prefixes)):
        raise InputError("prefix", "must be a string, or a list of them")
    if not isinstance(tensors, Mapping):
        raise InputError("tensors", "must be a dict of a checkpoint's tensors by name")
    if dtype is not None and dtype not in ACTIVATION_TYPES:
        raise InputError("dtype", f"must be torch.bfloat16 or torch.float16, not {dtype}")
    if any((_EXPERT in each) != (experts is not None) for each in prefixes):
        raise InputError("experts", "must be given if, and only if, each prefix has {} for their numbers")
    interleaved = boolean("interleaved", interleaved)

    def pack(given: Mapping[str, Tensor], names: Iterable[str]) -> PackedWeight:
        layer = _joined([read_layer(given, format, name) for name in names])
        return pack_layer(_gate_first(layer) if interleaved else layer, dtype)

    if experts is not None:
        numbers = map(str, range(integer("experts", experts)))
        return stacked([pack(tensors, [each.replace(_EXPERT, n) for each in prefixes]) for n in numbers])
    if (slices := split_stack(tensors, prefixes)) is not None:
        return stacked([pack(each, prefixes) for each in slices])
    return pack(tensors, prefixes)


def pack_layer(layer: Layer, dtype: torch.dtype | None) -> PackedWeight:
    codes, order, zeros = layer.codes, None, layer.zeros
    is_exponent = layer.scales.dtype == torch.uint8
    exponents = layer.scales.int() - _EXPONENT_BIAS if is_exponent else layer.scales.float().abs().log2()
    if (exponents > MOST_SCALE_EXPONENT).any():
        raise InputError("tensors", f"must have no scale above 2^{MOST_SCALE_EXPONENT}")
    if layer.groups is not None and (layer.groups.diff() < 0).any():
        order = layer.groups.argsort(stable=True).int()
        codes = codes[:, order]
    if padding := -codes.shape[1] % PACKED_DEPTH:  # only with one group
        order = torch.arange(codes.shape[1], dtype=torch.int32, device=codes.device)
        codes = functional.pad(codes, (0, padding))
    types = [torch.uint8] if is_exponent else [dtype] if dtype else ACTIVATION_TYPES
    return PackedWeight(
        pack_codes(codes).contiguous(),
        tuple(layer.scales.T.to(each, copy=True, memory_format=torch.contiguous_format) for each in types),
        None if zeros is None or (zeros == SYMMETRIC_ZERO).all() else zeros.T.contiguous(),
        order,
        None if layer.bias is None else layer.bias.clone(memory_format=torch.contiguous_format),
    )


def stacked(weights: Sequence[PackedWeight]) -> PackedWeight:
    kinds = {(each.shape, each.scales[0].shape, each.codes.device, each.bias is None) for each in weights}
    if len(kinds) > 1:
        raise InputError("tensors", "must have the same sizes, groups and device for every expert")
    first = weights[0]
    in_order = torch.arange(first.shape[-1], dtype=torch.int32, device=first.codes.device)
    symmetric = torch.full_like(first.scales[0], SYMMETRIC_ZERO, dtype=torch.uint8)
    return PackedWeight(
        torch.stack([each.codes for each in weights]),
        tuple(map(torch.stack, zip(*(each.scales for each in weights), strict=True))),
        _stack([each.zeros for each in weights], symmetric),
        _stack([each.order for each in weights], in_order),
        _stack([each.bias for each in weights], None),
    )


def _stack(tensors: Sequence[Tensor | None], default: Tensor | None) -> Tensor | None:
    if all(each is None for each in tensors):
        return None
    return torch.stack([default if each is None else each for each in tensors])


def _joined(layers: Sequence[Layer]) -> Layer:
    first = layers[0]
    if len(layers) == 1:
        return first

    def kind(layer: Layer) -> tuple[Any, ...]:
        absent = [each is None for each in layer]
        return layer.codes.shape[1], layer.scales.shape[1], layer.codes.device, *absent

    if len(set(map(kind, layers))) > 1:
        raise InputError("prefix", "joins only layers with the same inputs, groups, tensors and device")
    if first.groups is not None and not all(torch.equal(first.groups, each.groups) for each in layers):
        raise InputError("prefix", "joins only layers whose inputs are in the same groups")
    rows = (None if parts[0] is None else torch.cat(parts) for parts in zip(*layers, strict=True))
    return Layer._make(rows)._replace(groups=first.groups)


def _gate_first(layer: Layer) -> Layer:
    if len(layer.codes) % 2:
        raise InputError("interleaved", f"needs an even number of outputs, not {len(layer.codes)}")
    rows = (None if each is None else torch.cat((each[::2], each[1::2])) for each in layer)
    return Layer._make(rows)._replace(groups=layer.groups)
