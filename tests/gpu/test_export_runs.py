"""An export, built by its own CMake file and called on both sides of every edge."""

import ctypes
import shutil
from dataclasses import asdict

import pytest
from exports import LLAMA_3_8B, build_with_cmake, call, edges, problem_of, read_table, run_export
from products import Product

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not on PATH")]

EXPORTS = {
    "llama": (LLAMA_3_8B, "--tp", 8, "--constant-b"),
    # So few tiles and so long a K call for a kernel with a workspace.
    "deep": (
        [{"m": 64, "n": 256, "k": 65536}, {"m": 1024, "n": 2048, "k": 512}],
        *("--backends", "cutlass", "--max-kernels", 2),
    ),
    "mixed": (
        [
            {"m": 40, "n": 776, "k": 520, "epilogue": "bias_gelu"},
            {"m": 300, "n": 776, "k": 520, "dtype": "fp16", "lda": 640, "ldd": 896},
        ],
        *("--backends", "cuda"),
    ),
    "families": (
        [
            {"m": 301, "n": 776, "k": 520, "layout": "NN"},
            {"m": 40, "n": 784, "k": 528, "dtype": "fp8_e4m3", "scaling": "row"},
            {"m": 72, "n": 264, "k": 136, "batch": 5, "epilogue": "residual"},
        ],
        *("--backends", "cuda"),
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_bucket_computes_the_product(name, tmp_path):
    import torch

    run_export(tmp_path, *EXPORTS[name], "--name", name)
    table, library = read_table(tmp_path), ctypes.CDLL(str(build_with_cmake(tmp_path, name)))
    assert table["skipped"] == []
    ran, largest_workspace = set(), 0
    for shape in table["shapes"]:
        given = [p for p in table["problems"] if p["problem"] == asdict(problem_of(shape, p["problem"]["m"]))]
        assert given
        for m, kernel in sorted({*edges(shape), *((p["problem"]["m"], p["kernel"]) for p in given)}):
            problem = problem_of(shape, m)
            product, size = Product(problem), call(library, shape, problem, "_workspace_bytes")
            workspace = torch.full((max(size, 1),), 255, device="cuda", dtype=torch.uint8)
            operands = ("a", "b", "c", "d", "bias", "scale_a", "scale_b")
            memory = {operand: getattr(product, operand).data_ptr() for operand in operands}
            memory |= {"workspace": workspace.data_ptr(), "workspace_bytes": size, "stream": None}
            memory |= {"alpha": product.alpha, "beta": product.beta}
            torch.cuda.synchronize()  # constant_b promises that B is written
            assert call(library, shape, problem, "_kernel") == kernel
            assert call(library, shape, problem, **memory) == 0, problem
            assert product.is_right(), (problem, table["kernels"][kernel]["name"])
            assert product.memory.isnan().sum() == product.memory.numel() - product.d.numel(), problem
            ran.add(kernel)
            largest_workspace = max(largest_workspace, size)
    assert ran == set(range(len(table["kernels"])))
    print(f"{name}: {len(ran)} kernels are right; the largest workspace has {largest_workspace} bytes")
