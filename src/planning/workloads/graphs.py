"""The MatMul and Gemm nodes of an ONNX model."""

from collections.abc import Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ...gemm.errors import GemmpickError, InputError, import_extra
from .entries import Entry, Fields, Given, entry

_TYPES = {"FLOAT": "fp32", "FLOAT16": "fp16", "BFLOAT16": "bf16", "FLOAT8E4M3FN": "fp8_e4m3"}


def read_onnx(path: Path, given: Given) -> Iterator[Entry]:
    onnx = import_extra("onnx", "onnx")
    try:
        model = onnx.load(path, load_external_data=False)
    except import_extra("google.protobuf.message", "onnx").DecodeError as error:
        raise GemmpickError(f"{path} is not an ONNX model: {error}") from error
    symbolic = [
        dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim if dim.dim_param
    ]
    if missing := sorted({dim.dim_param for dim in symbolic} - set(given.dims)):
        raise InputError("--dim", f"the model needs a size for {', '.join(missing)}")
    for dim in symbolic:
        dim.dim_value = given.dims[dim.dim_param]
    del model.graph.value_info[:]  # they still have the symbolic sizes
    try:
        model = import_extra("onnx.inliner", "onnx").inline_local_functions(model)
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
        raise GemmpickError(f"{path}: ONNX cannot infer its shapes: {error}") from error
    functions = {(function.domain, function.name) for function in model.functions}
    tensors = {tensor.name: (list(tensor.dims), tensor.data_type) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        tensors.setdefault(value.name, ([dim.dim_value for dim in tensor.shape.dim], tensor.elem_type))

    def fields_of(node: Any) -> Fields:
        (a, element), (b, _) = (tensors.get(name, ([], 0)) for name in node.input[:2])
        if not (a and b and all(a + b)):
            raise InputError("shape", "ONNX's shape inference did not find it")
        c = tensors.get(node.input[2], ([], 0))[0] if any(node.input[2:]) else None
        stored = onnx.TensorProto.DataType.Name(element)
        return {"dtype": given.defaults.get("dtype") or _TYPES.get(stored, stored)} | _sizes(node, a, b, c)

    for index, node in enumerate(graph.node):
        place = f"node {node.name or index}"
        if node.op_type in ("MatMul", "Gemm"):
            yield entry(place, partial(fields_of, node), given)
        elif (node.domain, node.op_type) in functions or any(each.HasField("g") for each in node.attribute):
            yield Entry(place, f"the graphs inside {node.op_type} are not read")
        elif any(word in node.op_type for word in ("MatMul", "Gemm", "Einsum", "Attention")):
            yield Entry(place, f"{node.op_type} is not read")


def _sizes(node: Any, a: list[int], b: list[int], c: list[int] | None) -> Fields:
    if node.op_type == "Gemm":
        if (len(a), len(b)) != (2, 2):
            raise InputError("shape", f"Gemm takes two matrices, not {a} and {b}")
        flags = {attribute.name: attribute.i for attribute in node.attribute}
        trans_a, trans_b = (bool(flags.get(name)) for name in ("transA", "transB"))
        sizes = {
            "m": a[trans_a],
            "n": b[not trans_b],
            "k": a[not trans_a],
            "layout": "TN"[trans_a] + "TN"[trans_b],
        }
        return sizes | {"epilogue": "none" if c is None else "residual" if prod(c[:-1]) > 1 else "bias"}
    if len(b) <= 2:
        return {"m": prod(a[:-1]), "n": prod(b[1:]), "k": a[-1], "layout": "TT"}
    try:
        batch = prod(np.broadcast_shapes(tuple(a[:-2]), tuple(b[:-2])))
    except ValueError as error:
        raise InputError("batch", f"{a[:-2]} and {b[:-2]} do not broadcast") from error
    return {"m": prod(a[-2:-1]), "n": b[-1], "k": a[-1], "layout": "TT", "batch": batch}
