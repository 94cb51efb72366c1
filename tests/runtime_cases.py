"""Calls of every form that our kernels take, for the tests with and without a GPU."""

from contextlib import contextmanager

import torch
from torch.nn import functional

from gemmpick import runtime


def normal(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


@contextmanager
def tf32(allowed):
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def assert_near(got, expected):
    """`expected` is in fp32. The margin is bf16's rounding, several times over."""
    assert got.is_contiguous()
    torch.testing.assert_close(got.float(), expected, rtol=0.02, atol=0.05 * expected.std().item())


# Each makes its operands with a function like `normal`, and names the fields that they are read as.
PRODUCTS = {
    "linear": ("linear", lambda t: (t(24, 256), t(136, 256)), {"layout": "TN", "m": 24}),
    "bias": ("linear", lambda t: (t(2, 12, 256), t(136, 256), t(136)), {"epilogue": "bias", "m": 24}),
    "vector": ("linear", lambda t: (t(256), t(136, 256)), {"m": 1, "lda": 256}),
    "last token": ("linear", lambda t: (t(24, 5, 256)[:, -1:], t(136, 256)), {"m": 24, "lda": 1280}),
    "sliced": ("linear", lambda t: (t(24, 512)[:, 256:], t(136, 320)[:, :256]), {"lda": 512, "ldb": 320}),
    "permuted": ("linear", lambda t: (t(12, 2, 256).transpose(0, 1), t(136, 256)), {"m": 24, "lda": 256}),
    "expanded": ("linear", lambda t: (t(1, 256).expand(24, 256), t(136, 256)), {"lda": 256}),
    "odd": ("linear", lambda t: (t(7, 30), t(41, 30)), {"k": 30}),
    "fp16": ("matmul", lambda t: (t(24, 256).half(), t(136, 256).half().T), {"dtype": "fp16"}),
    "TT": ("matmul", lambda t: (t(24, 256), t(256, 136)), {"layout": "TT", "ldb": 136}),
    "NN": ("matmul", lambda t: (t(256, 24).T, t(136, 256).T), {"layout": "NN", "lda": 24}),
    "NT": ("matmul", lambda t: (t(256, 24).T, t(256, 136)), {"layout": "NT"}),
    "batch": ("matmul", lambda t: (t(2, 3, 24, 256), t(2, 3, 136, 256).mT), {"batch": 6, "layout": "TN"}),
    "tf32": ("linear", lambda t: (t(24, 256).float(), t(136, 256).float()), {"dtype": "fp32"}),
}
TORCHS = {"linear": functional.linear, "matmul": torch.matmul}


def check_product(name, device):
    function, make, _ = PRODUCTS[name]
    operands = make(lambda *shape: normal(*shape, device=device))
    got = getattr(runtime, function)(*operands)
    assert got.dtype == operands[0].dtype
    assert_near(got, TORCHS[function](*(operand.float() for operand in operands)))


def scaled_operands(scaling, device):
    a, b = (normal(rows, 256, device=device, dtype=torch.float8_e4m3fn) for rows in (24, 144))
    if scaling == "tensor":
        scales = torch.tensor([0.0, 0.5, 3.0], device=device)  # single scales need not start on 16 bytes
        return a, b.T, scales[1], scales[2]
    return a, b.T, torch.rand(24, 1, device=device) + 0.5, torch.rand(1, 144, device=device) + 0.5


def check_scaled(scaling, with_bias, device, out_dtype=torch.bfloat16, **options):
    a, b, scale_a, scale_b = operands = scaled_operands(scaling, device)
    bias = 16 * normal(144, device=device, dtype=out_dtype) if with_bias else None
    got = runtime.scaled_mm(*operands, bias, out_dtype=out_dtype, **options)
    assert got.dtype == out_dtype
    assert_near(got, (a.float() * scale_a) @ (b.float() * scale_b) + (bias if with_bias else 0))


def check_operators(device):
    for name in "bias", "NT":
        function, make, _ = PRODUCTS[name]
        operands = [each.requires_grad_() for each in make(lambda *shape: normal(*shape, device=device))]
        torch.library.opcheck(getattr(torch.ops.gemmpick, function), operands)
    # test_schema looks for changed inputs with allclose, which torch lacks for fp8.
    torch.library.opcheck(
        torch.ops.gemmpick.scaled_mm,
        (*scaled_operands("row", device), None, torch.bfloat16),
        test_utils=("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"),
    )


def small_model(device="cpu"):
    layers = torch.nn.Linear(256, 136), torch.nn.Tanh(), torch.nn.Linear(136, 256, bias=False)
    return torch.nn.Sequential(*layers).to(device, torch.bfloat16)
