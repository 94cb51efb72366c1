"""What a user does with a pick, on a real GPU."""

import ctypes

import pytest
from helpers import build_emitted

import gemmpick

pytestmark = pytest.mark.gpu


def test_an_emitted_kernel_computes_the_product(tmp_path):
    import torch

    selection = gemmpick.select(16, 4096, 4096, backends=["cutlass"])
    library = build_emitted(selection.best.config, selection.problem, tmp_path)
    library.gemmpick_workspace_bytes.restype = ctypes.c_size_t
    for m, n, k in [(16, 4096, 4096), (5, 72, 200)]:
        a, b = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
        d = torch.full((m, n), float("nan"), device="cuda", dtype=torch.bfloat16)
        workspace = torch.empty(library.gemmpick_workspace_bytes(m, n, k), device="cuda", dtype=torch.uint8)
        *operands, scratch = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (a, b, d, workspace))
        assert library.gemmpick_gemm(*operands, m, n, k, scratch, ctypes.c_size_t(len(workspace)), None) == 0
        torch.testing.assert_close(d.float(), a.float() @ b.float().T, rtol=0.01, atol=0.1)
    assert library.gemmpick_gemm(*operands, 5, 71, 200, None, ctypes.c_size_t(0), None) == -1
