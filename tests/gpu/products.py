"""Runs one kernel on real operands, and checks its result and the memory around it."""

from math import sqrt

from gemmpick.backends import BACKENDS
from gemmpick.backends.build import build_and_load
from gemmpick.backends.cache import BuildCache
from gemmpick.backends.launch import make_call, run

GUARD = 4096
WORKSPACE_BYTES = 2**26
CACHE = BuildCache()


class Product:
    """Every operand lies in NaN: before it, after it and between its rows."""

    def __init__(self, problem):
        import torch

        self.problem, p = problem, problem
        self.dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[p.dtype]
        self.a = self._matrix(p.m, p.k, p.lda, p.layout[0])[1].normal_()
        self.b = self._matrix(p.k, p.n, p.ldb, p.layout[1])[1].normal_()
        self.bias = self._matrix(1, p.n, p.n, "T")[1].normal_(0, sqrt(p.k))
        self.memory, self.d = self._matrix(p.m, p.n, p.ldd, "T")
        self.workspace = torch.empty(WORKSPACE_BYTES, device="cuda", dtype=torch.uint8)

    def _matrix(self, rows, columns, pitch, order):
        import torch

        lines, strides = (rows, (pitch, 1)) if order == "T" else (columns, (1, pitch))
        memory = torch.full((lines * pitch + 2 * GUARD,), float("nan"), device="cuda", dtype=self.dtype)
        return memory, memory.as_strided((rows, columns), strides, GUARD)

    def expected(self, rows=slice(None)):
        from torch.nn import functional

        sums = self.a[rows].float() @ self.b.float()
        activations = {
            "bias_relu": functional.relu,
            "bias_gelu": lambda x: functional.gelu(x, approximate="tanh"),
            "bias_silu": functional.silu,
        }
        epilogue = self.problem.epilogue
        return sums if epilogue == "none" else activations.get(epilogue, lambda x: x)(sums + self.bias)

    def launch(self, config):
        self.memory.fill_(float("nan"))
        kernel = build_and_load(BACKENDS[config.backend], config, self.problem.family, CACHE)
        memory = {name: getattr(self, name).data_ptr() for name in ("a", "b", "bias", "d", "workspace")}
        run(
            kernel,
            make_call(self.problem, config.launch_arguments, workspace_bytes=WORKSPACE_BYTES, **memory),
        )

    def is_right(self, rows=slice(None)):
        tolerance = {"bf16": 0.01, "fp16": 0.002}[self.problem.dtype]
        return self.d[rows].float().allclose(self.expected(rows), tolerance, tolerance * sqrt(self.problem.k))

    def passes(self, config):
        self.launch(config)
        return self.is_right() and self.memory.isnan().sum() == self.memory.numel() - self.d.numel()
