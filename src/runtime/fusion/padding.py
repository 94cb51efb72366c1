"""Finds the products whose M Inductor has padded. One timing decides that, and noise can tip it."""

from torch.fx import Node

from .linears import Linear, with_bias_at
from .nodes import is_packed, name_of, same, value


def unpadded_at(node: Node) -> Linear | None:
    """The product that gives this slice directly. Padding a row-major A's M aligns nothing."""
    if name_of(node) != "aten::slice" or node.args[1:3] != (0, 0):
        return None
    linear = with_bias_at(node.args[0], set())
    if not linear or name_of(linear.node) not in ("aten::mm", "aten::addmm") or linear.addend:
        return None
    if name_of(linear.x) != "aten::constant_pad_nd" or list(linear.x.args[1][:3]) != [0, 0, 0]:
        return None
    x, result = linear.x.args[0], value(node)
    has_its_rows = same(result.shape[:1], value(x).shape[:1]) and result.dtype == value(x).dtype
    return linear._replace(x=x) if has_its_rows and is_packed(x) and is_packed(node) else None
