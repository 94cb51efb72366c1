"""Puts our operators in place of the gates and norms of a graph, where they are predicted to be faster."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .. import dispatch
from ..counter import Declined
from ..fused_operators import AROUND_NORM, GATED_LINEAR, gate_call, norm_calls
from ..fused_products import Form, Tensors, is_steady, pays, present, request_at
from ..torch_private import example_size, named_arguments, sort_graph
from .editing import Editor
from .gates import Gate, find_gate
from .linears import Linear, linear_at
from .nodes import is_constant, is_input, is_tensor, value
from .norms import Norm, Sandwich, find_norm, sandwich_of
from .padding import unpadded_at

_SOME_ROWS = 16, 512  # that stand for a symbolic M: a step of decoding, and a prompt
_ODD_LAYOUT = "a result is not contiguous, or has sizes that are unknown while compiling"
_FUSED = "fused"
_aten = torch.ops.aten


def fuse(
    graph: Graph,
    gate_finders: Sequence[Callable[[Node], Gate | None]] = (),
    norm_finders: Sequence[Callable[[Node], Norm | None]] = (),
) -> list[str]:
    """Returns what became of the patterns that it found, as lines for a log.

    The finders are for a program's own operators. A pattern that does not pay is left as it is.
    """
    editor, outcomes = Editor(graph), Counter[tuple[str, str]]()
    for node in list(graph.nodes):
        if linear := _first(node, (unpadded_at,)):
            _drop_padding(editor, node, linear)
    for node in list(graph.nodes):
        if gate := _first(node, (find_gate, *gate_finders)):
            outcomes["gate", _outcome(partial(_fuse_gate, editor, gate))] += 1
    gammas = _Gammas(editor)
    for node in list(graph.nodes):
        if norm := _first(node, (find_norm, *norm_finders)):
            outcomes["norm", _outcome(partial(_fuse_norm, editor, norm, gammas))] += 1
    if any(outcome == _FUSED for _, outcome in outcomes):
        gammas.finish()
        sort_graph(graph)
        _chain_prefetches(graph)
        sort_graph(graph)
        graph.lint()
    return [f"{count} {kind}{'s' * (count > 1)} {outcome}" for (kind, outcome), count in outcomes.items()]


def _outcome(rewrite: Callable[[], None]) -> str:
    """A rewrite declines before it changes the graph."""
    try:
        rewrite()
    except Declined as reason:
        return f"left alone: {reason}"
    return _FUSED


def _first(node: Node, finders: Sequence[Callable[[Node], Any]]) -> Any:
    """A node that has been removed has no users."""
    return (
        next(filter(None, (find(node) for find in finders)), None) if node.users and is_tensor(node) else None
    )


def _example(node: Node | None, transposed: bool = False) -> Tensor | None:
    """A tensor with no memory, and the sizes with which the graph was traced."""
    if node is None:
        return None
    sizes, strides = (
        [example_size(each) for each in side] for side in (value(node).shape, value(node).stride())
    )
    example = torch.empty_strided(sizes, strides, dtype=value(node).dtype, device="meta")
    return example.t() if transposed else example


def _examples(linear: Linear) -> list[Tensor | None]:
    return [_example(linear.b, linear.transposed), *map(_example, linear.weights[1:])]


def _require_gain(calls: Sequence[tuple[Tensors, Form]], x: Node) -> None:
    """Raises Declined, unless fusing pays at one of the graph's numbers of rows."""
    sides, device = value(x).shape[:-1], value(x).device
    all_rows = [torch.Size(sides).numel()] if all(isinstance(each, int) for each in sides) else _SOME_ROWS
    if not any(pays(calls, rows, device) for rows in all_rows):
        raise Declined("; ".join(_why_no_gain(calls, rows, device) for rows in all_rows))


def _why_no_gain(calls: Sequence[tuple[Tensors, Form]], rows: int, device: torch.device) -> str:
    requests = [request_at(rows, given, form, device) for given, form in calls]
    if refused := [each.problem for each in requests if not dispatch.chooser.would_run(each)]:
        return f"no measured kernel is predicted to beat torch on {refused[0]}"
    return f"{' and '.join(str(each.problem) for each in requests)} would be slower fused than apart"


def _has_examples(*linears: Linear) -> bool:
    """A size that depends on data has none."""
    tensors = (each for linear in linears for each in (linear.x, *linear.weights) if each)
    return all(example_size(size) is not None for each in tensors for size in value(each).shape)


def _may_load_early(linear: Linear) -> bool:
    """If the graph computes the input, the kernel before this one is the graph's, and writes no weight."""
    return (linear.constant_b or not is_input(linear.x)) and all(
        map(is_constant, filter(None, (linear.b, linear.up, linear.scale_b, linear.zeros)))
    )


def _drop_padding(editor: Editor, result: Node, linear: Linear) -> None:
    """On our kernels it only costs a copy, and it would hide the patterns around the product."""
    x, bias = linear.x, linear.bias
    if not (_has_examples(linear) and isinstance(rows := value(x).shape[0], int)):
        return
    given = present(a=_example(x), b=_examples(linear)[0], bias=_example(bias))
    try:
        if not dispatch.chooser.would_run(request_at(rows, given, Form(), value(x).device)):
            return
    except Declined:
        return
    b = linear.b if linear.transposed else editor.call(result, _aten.permute.default, linear.b, [1, 0])
    product = (_aten.addmm.default, bias) if bias else (_aten.mm.default,)
    editor.replace(result, editor.call(result, *product, x, b))
    editor.remove([result])


def _fuse_gate(editor: Editor, gate: Gate) -> None:
    first, second, result = gate.gate, gate.up, gate.result
    if not (editor.can_replace(result) and _has_examples(*filter(None, (first, second)))):
        raise Declined(_ODD_LAYOUT)
    b, up, bias, *scales = _examples(first)
    if second:
        up, bias = _examples(second)[0], None if bias is None else bias.new_empty(2 * len(bias))
    constant_b = _may_load_early(first._replace(up=second.b, constant_b=False) if second else first)
    options = gate.activation, first.out_dtype, first.fast_accum, constant_b
    call = gate_call(_example(first.x), [b, up, bias, *scales], _example(first.scale_a), *options)
    _require_gain([call], first.x)
    weights = editor.weights(first)
    if second:
        weights[1] = editor.weights(second)[0]
        weights[2] = first.bias and editor.call(result, _aten.cat.default, [first.bias, second.bias])
    editor.replace(result, editor.call(result, GATED_LINEAR, None, first.x, weights, first.scale_a, *options))
    editor.remove([result])


def _fuse_norm(editor: Editor, norm: Norm, gammas: "_Gammas") -> None:
    if is_steady():
        raise Declined("results must be batch-invariant or deterministic")
    sandwich = sandwich_of(norm)
    before, residual = sandwich.before, sandwich.residual
    after, near = sorted(sandwich.after, key=lambda each: each.node), before.node
    replaced = [*norm.sums, *(each.node for each in after)]
    if not (all(map(editor.can_replace, replaced)) and _has_examples(before, *after)):
        raise Declined(_ODD_LAYOUT)
    held, epsilon = (norm.epsilon, 0.0) if isinstance(norm.epsilon, Node) else (None, norm.epsilon)
    options = epsilon, [each.activation for each in after], _may_load_early(before)
    weights = [tensor for each in (before, *after) for tensor in _examples(each)]
    packed = torch.empty([*map(example_size, value(residual).shape)], dtype=torch.bfloat16, device="meta")
    calls = norm_calls(_example(before.x), weights, packed, packed.new_empty(packed.shape[-1]), *options)
    _require_gain(calls, before.x)
    nodes = [tensor for each in (before, *after) for tensor in editor.weights(each)]
    fused = editor.call(
        near, AROUND_NORM, None, held, before.x, nodes, residual, gammas.of(sandwich), *options
    )
    for old, index in (
        *((each, 0) for each in norm.sums),
        *((each.node, 1 + i) for i, each in enumerate(after)),
    ):
        editor.replace(old, editor.item(near, fused, index))
    editor.remove(replaced)


class _Gammas:
    """A norm's weight that the model does not hold as such. A kernel for each would undo the gain."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self._ones, self._sums = editor, dict[Any, Node](), list[Node]()

    def of(self, sandwich: Sandwich) -> Node:
        near, like = sandwich.before.node, value(sandwich.residual)
        if sandwich.weight is None:
            if (key := (like.shape[-1], like.device)) not in self._ones:
                placed = {"dtype": like.dtype, "device": like.device}
                self._ones[key] = self._editor.call(near, _aten.full.default, [like.shape[-1]], 1, **placed)
            return self._ones[key]
        if not sandwich.adds_one:
            return sandwich.weight
        self._sums.append(self._editor.call(near, _aten.add.Tensor, sandwich.weight, 1))
        return self._sums[-1]

    def finish(self) -> None:
        """Inductor makes one kernel of a `foreach`."""
        if len(self._sums) > 1:
            near, editor = min(self._sums), self._editor
            together = editor.call(near, _aten._foreach_add.Scalar, [each.args[0] for each in self._sums], 1)
            for index, each in enumerate(self._sums):
                editor.replace(each, editor.item(near, together, index))
            editor.remove(self._sums)


def _first_weight(node: Node) -> Node | None:
    if node.target is AROUND_NORM:
        return named_arguments(node)["weights"][0]
    return linear.b if (linear := linear_at(node)) else None


def _chain_prefetches(graph: Graph) -> None:
    products = [(node, weight) for node in graph.nodes if (weight := _first_weight(node))]
    for (node, own), (_, weight) in pairwise(products):
        is_ours = node.target in (GATED_LINEAR, AROUND_NORM)
        if is_ours and is_constant(weight) and value(weight).device == value(own).device:
            node.update_arg(0, weight)
