"""Finds product + residual, an RMSNorm of that sum, and the products that are all that use the norm."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..counter import Declined
from ..torch_private import may_move_scalars, named_arguments
from .linears import Linear, linear_at
from .nodes import (
    CAST,
    is_cast,
    is_constant,
    is_private,
    is_tensor,
    is_vector,
    keeps_rows,
    name_of,
    same,
    source,
    value,
)


class Norm(NamedTuple):
    """An RMSNorm of a sum, however it was written."""

    terms: tuple[Any, ...]  # the two of the sum, or the one product that has an addend
    sums: list[Node]  # the nodes that have the sum in bf16, and which anything may use
    result: Node
    gamma: Node | None
    epsilon: float | Node  # `dynamic=True` makes it an input, on the host
    inner: set[Node]  # all that it replaces, with `result` and without `sums`


class Sandwich(NamedTuple):
    """The products around a norm, and its weight."""

    before: Linear
    residual: Node
    after: list[Linear]
    weight: Node | None  # the norm's, in bf16
    adds_one: bool  # it scales by 1 + weight, as Gemma's does


def find_norm(scale: Node) -> Norm | None:
    """From the node that has each row's root mean square, or its inverse."""
    inner = {scale}
    power = {"aten::rsqrt": -0.5, "aten::sqrt": 0.5}.get(name_of(scale))
    power = scale.args[1] if name_of(scale) == "aten::pow" else power
    if power not in (-0.5, 0.5) or not (mean_square := _mean_square(scale.args[0], inner)):
        return None
    total, epsilon = mean_square
    scaled, factor = _only_user(scale, inner)
    if scaled is None or name_of(scaled) != ("aten::mul" if power < 0 else "aten::div") or scaled.kwargs:
        return None
    if (power > 0 and scaled.args[0] is not factor) or not is_tensor(factor):
        return None
    if not same(value(scaled).shape, value(total).shape) or not same(value(factor).shape, value(total).shape):
        return None
    inner.add(scaled)
    if source(factor, inner) is not total:
        return None
    gamma, passed = None, set[Node]()
    weighted, factor = _only_user(scaled, passed)
    if weighted is not None and name_of(weighted) == "aten::mul" and is_vector(factor, scaled):
        inner.update(passed, [weighted])
        scaled, gamma = weighted, factor
    return norm_of_sum(total, scaled, gamma, epsilon, inner)


def norm_of_sum(
    total: Node, result: Node, gamma: Node | None, epsilon: float | Node, inner: set[Node]
) -> Norm | None:
    """Where `result` is known to be the norm of `total`."""
    if name_of(total) == "aten::add" and len(total.args) == 2 and not total.kwargs:
        terms = tuple(total.args)
    elif name_of(total) == "aten::addmm":
        terms = (total,)
    else:
        return None
    if value(total).dtype == torch.bfloat16:
        # The norm's own casts and reshapes of the sum stay for whatever else uses them.
        views = {each for each in inner if source(each, set()) is total}
        return Norm(terms, [total], result, gamma, epsilon, inner - views)
    sums = [user for user in total.users if is_cast(user) and value(user).dtype == torch.bfloat16]
    return Norm(terms, sums, result, gamma, epsilon, {*inner, total}.difference(sums))


def _mean_square(node: Any, inner: set[Node]) -> tuple[Node, float | Node] | None:
    """The x and the epsilon of mean(x * x) + epsilon."""
    shifted = source(node, inner)
    if name_of(shifted) != "aten::add" or shifted.kwargs or len(shifted.args) != 2:
        return None
    mean, epsilon = source(shifted.args[0], inner), _scalar(shifted.args[1])
    if name_of(mean) != "aten::mean" or epsilon is None:
        return None
    given = named_arguments(mean)
    if not given.get("keepdim") or list(given["dim"] or ()) not in ([-1], [value(mean).dim() - 1]):
        return None
    square = source(given["self"], inner)
    is_power = name_of(square) == "aten::pow" and square.args[1] == 2
    if not (is_power or name_of(square) == "aten::mul"):
        return None
    factors = {source(each, inner) for each in square.args[: 1 if is_power else 2]}
    inner.update((shifted, mean, square))
    total = factors.pop()
    if factors or not is_tensor(total) or not same(value(mean).shape[:-1], value(total).shape[:-1]):
        return None
    return total, epsilon


def _scalar(given: Any) -> float | Node | None:
    if isinstance(given, int | float):
        return float(given)
    while name_of(given) == CAST and value(given).dtype in (torch.float32, torch.float64):
        given = given.args[0]
    is_on_host = is_tensor(given) and value(given).dim() == 0 and value(given).is_cpu
    return given if is_on_host and is_constant(given) and not may_move_scalars() else None


def _only_user(node: Node, passed: set[Node]) -> tuple[Node | None, Any]:
    """The one operator of two operands that uses the node, past any casts, and its other operand."""
    while len(node.users) == 1 and is_cast(user := next(iter(node.users))):
        passed.add(node := user)
    if len(node.users) != 1 or len((user := next(iter(node.users))).args) != 2:
        return None, None
    return user, user.args[user.args[0] is node]


def sandwich_of(norm: Norm) -> Sandwich:
    """Raises Declined."""
    inner = set(norm.inner)
    before, residual = _product_and_residual(norm.terms, inner)
    after = _products_of(norm.result, inner)
    weight, adds_one = _weight(norm.gamma)
    if before is None or residual is None:
        raise Declined("its input is not a residual plus a product that has no bias and no other use")
    if not after:
        raise Declined("no linear layer in the same graph reads it directly")
    if norm.gamma and not weight:
        raise Declined("its weight is not a constant in bf16")
    # The norm's scale is applied after the second product, whose sums fp16 might not hold.
    if any(
        value(each).dtype != torch.bfloat16 for each in (residual, *(each.x for each in (before, *after)))
    ):
        raise Declined("the activations around it are not bf16")
    # The later products move up to the first, so nothing between may make their weights.
    if not all(
        is_constant(tensor) or _joins_constants(tensor)
        for each in after
        for tensor in filter(None, each.weights)
    ):
        raise Declined("the graph computes the weights of a layer after it")
    inner.difference_update(norm.sums)
    if not is_private(inner, [*norm.sums, *(each.node for each in after)]):
        raise Declined("something besides linear layers needs it, or one of its intermediate values")
    return Sandwich(before, residual, after, weight, adds_one)


def _joins_constants(node: Node) -> bool:
    return name_of(node) == "aten::cat" and value(node).dim() == 1 and all(map(is_constant, node.args[0]))


def _product_and_residual(terms: tuple[Any, ...], inner: set[Node]) -> tuple[Linear | None, Node | None]:
    if len(terms) == 1:
        linear = linear_at(terms[0])
        inner.add(terms[0])
        return linear, linear.addend if linear else None
    for product, residual in terms[::-1], terms:
        passed: set[Node] = set()
        linear = linear_at(source(product, passed))
        if not linear or linear.bias or linear.addend or linear.activation or not is_tensor(residual):
            continue
        if same(value(product).shape, value(residual).shape) and len(linear.node.users) == 1:
            while is_cast(residual) and value(residual).dtype == torch.float32:
                residual = residual.args[0]
            if source(residual, set()) is not linear.node:
                inner.update(passed, [linear.node])
                return linear, residual
    return None, None


def _products_of(node: Node, inner: set[Node]) -> list[Linear]:
    products = []
    for user in node.users:
        if is_cast(user) or keeps_rows(user):
            inner.add(user)
            products += _products_of(user, inner)
        elif (linear := linear_at(user)) and linear.x is node and not linear.addend:
            products.append(linear)
    return products


def _weight(gamma: Node | None) -> tuple[Node | None, bool]:
    """The weight as the model holds it, unless that is not in bf16, and whether 1 is added to it."""
    weight = source(gamma, set())
    if adds_one := name_of(weight) == "aten::add" and not weight.kwargs and weight.args[1:] == (1,):
        weight = source(weight.args[0], set())
    is_held = weight is not None and is_constant(weight) and value(weight).dtype == torch.bfloat16
    return weight if is_held and value(weight).dim() == 1 else None, adds_one
