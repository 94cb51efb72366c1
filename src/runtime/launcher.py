"""Launches one kernel on one kind of call, and remembers its bindings by their addresses."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.base import Config
from ..backends.launch import UNSUPPORTED, Call, Kernel, describe_status, make_call, new_binding
from ..gemm.problem import Problem
from . import devices
from .counter import Declined
from .products import Product

_REMEMBERED_BINDINGS = 4096


class _ThreadState(threading.local):
    """A launch writes to its binding, and a thread's first bind gives it a context."""

    def __init__(self) -> None:
        self.bindings: dict[tuple[Any, ...], tuple[int, Any]] = {}


_thread = _ThreadState()


class Launcher:
    def __init__(
        self, product: Product, problem: Problem, config: Config, kernel: Kernel, index: int
    ) -> None:
        self._product, self._problem, self._config = product, problem, config
        self._kernel, self._launch, self._index = kernel, kernel.launch, index
        self._workspace_bytes: int | None = None

    def run(self, operands: Sequence[Tensor]) -> Tensor:
        index, product = self._index, self._product
        if devices.current_index() != index:
            with torch.cuda.device(index):
                return self.run(operands)
        if product.packs_a:
            operands = (operands[0].contiguous(), *operands[1:])
        output = operands[0].new_empty(product.shape, dtype=product.dtype)
        addresses = (*map(Tensor.data_ptr, operands), output.data_ptr())
        if self._workspace_bytes is None:
            self._workspace_bytes = self._kernel.workspace_bytes(self._call(addresses))
        if self._workspace_bytes:
            # torch's allocator keeps streams apart, and keeps what a graph captured for as long as the graph.
            workspace = output.new_empty(self._workspace_bytes, dtype=torch.uint8)
            addresses += (workspace.data_ptr(),)
        binding, _storage = _thread.bindings.get((self, addresses)) or self._bind(addresses)
        if status := self._launch(binding, devices.current_stream(index)):
            raise self._failure(status)
        return output

    def _call(self, addresses: tuple[int, ...]) -> Call:
        memory = dict(zip((*self._product.operands, "d", "workspace"), addresses, strict=False))
        single = ("scale_a", "scale_b") if self._problem.scaling == "tensor" else ()
        if any(address % 16 for name, address in memory.items() if name not in single):
            raise Declined("a misaligned view")
        devices.ensure_context(self._index)
        size = self._workspace_bytes or 0
        return make_call(self._problem, self._config.launch_arguments, workspace_bytes=size, **memory)

    def _bind(self, addresses: tuple[int, ...]) -> tuple[int, Any]:
        call, (binding, storage) = self._call(addresses), new_binding()
        if status := self._kernel.bind(call, binding):
            raise Declined("the kernel refused the call") if status == UNSUPPORTED else self._failure(status)
        # A launch copies its parameters, so no stream or graph needs a binding afterwards.
        if len(_thread.bindings) >= _REMEMBERED_BINDINGS:
            _thread.bindings.clear()
        _thread.bindings[self, addresses] = binding, storage
        return binding, storage

    def _failure(self, status: int) -> RuntimeError:
        return RuntimeError(f"{self._config.name} on {self._problem}: {describe_status(status)}")
