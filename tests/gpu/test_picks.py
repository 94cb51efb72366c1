"""What a user does with a pick, on a real GPU."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
from helpers import build_emitted, gemmpick_command
from products import CACHE, Product

import gemmpick
from gemmpick.backends import BACKENDS
from gemmpick.backends.build import build_batch, make_batches
from gemmpick.gemm.problem import Family, make_problem
from gemmpick.model.candidates import Candidates
from gemmpick.model.store import load_model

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


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_catalogue_kernel_is_right_on_awkward_sizes(backend):
    """1, primes (times 8 where TMA needs it), one past every tile, and K shorter than any tile."""
    sizes = [(1, 8, 8), (769, 776, 24), (131, 8 * 131, 8 * 67), (1, 1, 1), (257, 1031, 523)]
    products = [Product(make_problem(*each, constant_b=True)) for each in sizes]
    launches = {c.kernel: c for c in load_model().catalogue.configs if c.backend == backend}
    build = partial(build_batch, BACKENDS[backend], family=Family(), cache=CACHE)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, make_batches(BACKENDS[backend], launches)))
    for product in products:
        with suppress(gemmpick.InputError):
            BACKENDS[backend].check_problem(product.problem)
            reasons = Candidates(list(launches.values())).rejections(product.problem)
            able = [config for config, reason in zip(launches.values(), reasons, strict=True) if not reason]
            assert [config.name for config in able if not product.passes(config)] == []
            print(f"{len(able)} {backend} kernels are right on {product.problem}")


@pytest.mark.parametrize("layout", ["TT", "NN", "NT"])
def test_every_triton_kernel_is_right_in_the_other_layouts(layout):
    product = Product(make_problem(264, 776, 8 * 67, layout=layout))
    kernels = [config for config in load_model().catalogue.configs if config.backend == "triton"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda k: build_batch(BACKENDS["triton"], [k], product.problem.family, CACHE), kernels))
    assert [config.name for config in kernels if not product.passes(config)] == []


@pytest.mark.parametrize("sizes", [(1, 50257, 768), (4096, 50257, 768), (512, 13653, 4096)])
def test_the_pick_for_an_odd_size_is_right(sizes):
    selection = gemmpick.select(*sizes)
    assert Product(selection.problem).passes(selection.best.config)


def test_cutlass_writes_an_output_of_more_than_2_to_the_31_elements():
    selection = gemmpick.select(40960, 128256, 64, backends=["cutlass"])
    product = Product(selection.problem)
    product.launch(selection.best.config)
    assert all(product.is_right(slice(start, start + 4096)) for start in range(0, 40960, 4096))


def test_tune_gives_the_service_a_measured_pick(tmp_path):
    gemmpick_command("tune", 24, 1536, 1536, "--backends", "cuda", "--db", tmp_path / "tuned.db")
    selection = gemmpick.select(24, 1536, 1536, db=tmp_path / "tuned.db", top_k=8)
    assert {pick.source for pick in (selection.best, *selection.alternatives)} == {"measured"}
    assert selection.warnings == ()
