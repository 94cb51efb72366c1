"""The cuda, triton and tile back ends on a real GPU. benchmarks/sanitize.sh runs part of this again."""

import runpy
from dataclasses import replace

import pytest
from helpers import build_emitted
from products import CACHE, WORKSPACE_BYTES, Product
from samples import ANY, CUDA, PINGPONG, PLAIN, STREAM_K, TILE, TRITON, each

from gemmpick.backends import BACKENDS, emit_source
from gemmpick.backends.build import build_and_load
from gemmpick.backends.launch import make_call, run
from gemmpick.gemm.problem import make_problem

pytestmark = pytest.mark.gpu


AWKWARD = [(1, 8, 8), (65, 136, 24), (131, 1048, 1032), (2311, 2312, 4104)]
FUSED = [
    (config, {"epilogue": epilogue, "dtype": ("bf16", "fp16")[index % 2]})
    for index, config in enumerate([*CUDA, *TRITON[1:3]])
    for epilogue in ("bias", "bias_relu", "bias_gelu", "bias_silu")
]


@each(CUDA + TRITON + TILE)
def test_awkward_sizes_and_padded_rows(config):
    for m, n, k in AWKWARD:
        assert Product(make_problem(m, n, k)).passes(config), (m, n, k)
    assert Product(make_problem(131, 264, 200, lda=208, ldb=1024, ldd=272)).passes(config)


@pytest.mark.parametrize(("config", "fields"), FUSED, ids=[f"{c.name}-{f['epilogue']}" for c, f in FUSED])
def test_epilogues(config, fields):
    for m, n, k in AWKWARD[:3]:
        assert Product(make_problem(m, n, k, **fields)).passes(config), (m, n, k)


@pytest.mark.parametrize("layout", ["TN", "TT", "NN", "NT"])
def test_triton_takes_any_layout_size_and_stride(layout):
    for config in TRITON:
        assert Product(make_problem(136, 264, 200, layout=layout)).passes(config), config.name
    for m, n, k in [(1, 1, 1), (67, 131, 13), (257, 1031, 523)]:
        assert Product(make_problem(m, n, k, layout=layout)).passes(ANY)
        assert Product(make_problem(m, n, k, layout=layout, lda=601, ldb=1033, ldd=1039)).passes(ANY)


@each([CUDA[0], TRITON[0], TILE[0]])
def test_a_launch_refuses_what_the_kernel_cannot_run(config):
    with pytest.raises(RuntimeError, match="does not take"):
        Product(make_problem(8, 64, 63)).launch(config)


@each([CUDA[2], CUDA[6], TRITON[1], TRITON[3]])
def test_an_output_of_more_than_2_to_the_31_elements(config):
    product = Product(make_problem(40960, 128256, 64))
    product.launch(config)
    assert all(product.is_right(slice(start, start + 4096)) for start in range(0, 40960, 4096))
    assert product.memory[:4096].isnan().all() and product.memory[-4096:].isnan().all()


@each([CUDA[0], CUDA[2]])
def test_a_split_k_gives_the_same_bits_every_time(config):
    product = Product(make_problem(131, 1048, 8200))
    product.launch(config)
    first = product.d.clone()
    for _ in range(30):
        product.launch(config)
        assert product.d.equal(first)


@each(
    [*CUDA, *(replace(c, early_b=True) for c in CUDA), replace(CUDA[5], early_launch=False), *TRITON, *TILE]
    + [replace(c, early_launch=early) for c in (PLAIN, PINGPONG, STREAM_K) for early in (False, True)]
)
def test_each_product_of_a_chain_reads_the_one_before(config):
    """Each product permutes the one before, in two buffers. A launch that ran ahead would read stale rows."""
    import torch

    problem, steps = make_problem(96, 2048, 2048, constant_b=True), 40
    kernel = build_and_load(BACKENDS[config.backend], config, problem.family, CACHE)
    shift = torch.eye(problem.k, device="cuda", dtype=torch.bfloat16).roll(1, 0)
    start = torch.randn(problem.m, problem.k, device="cuda", dtype=torch.bfloat16)
    buffers = [torch.empty_like(start), torch.empty_like(start)]
    workspace = torch.empty(WORKSPACE_BYTES, device="cuda", dtype=torch.uint8)

    def chain():
        buffers[0].copy_(start)
        for step in range(steps):
            a, b, d = (tensor.data_ptr() for tensor in (buffers[step % 2], shift, buffers[1 - step % 2]))
            call = make_call(
                problem,
                config.launch_arguments,
                a=a,
                b=b,
                d=d,
                workspace=workspace.data_ptr(),
                workspace_bytes=WORKSPACE_BYTES,
            )
            run(kernel, call, torch.cuda.current_stream().cuda_stream)

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chain()
    for _ in range(20):
        graph.replay()
        assert torch.equal(buffers[0], start.roll(steps, 1))


@each([CUDA[0], CUDA[6]])
def test_an_emitted_cuda_file_computes_the_product(config, tmp_path):
    fields = {"epilogue": "bias_silu", "lda": 4160, "ldd": 2320}
    library = build_emitted(config, make_problem(8, 8, 8, **fields), tmp_path)
    for sizes in AWKWARD:
        product = Product(make_problem(*sizes, **fields))
        assert product.launch_emitted(library) == 0
        assert product.is_right()


@each([TRITON[1], TRITON[2]])
def test_an_emitted_triton_file_computes_the_product(config, tmp_path):
    product = Product(make_problem(131, 1048, 1032, epilogue="bias"))
    (tmp_path / "picked.py").write_text(emit_source(config, product.problem, "picked.py"))
    runpy.run_path(str(tmp_path / "picked.py"))["gemm"](product.a, product.b, product.bias, out=product.d)
    assert product.is_right()


@each(TILE)
def test_an_emitted_tile_file_computes_the_product(config, tmp_path):
    pytest.importorskip("cuda.tile")
    product = Product(make_problem(131, 1048, 1032))
    (tmp_path / "picked.py").write_text(emit_source(config, product.problem, "picked.py"))
    runpy.run_path(str(tmp_path / "picked.py"))["gemm"](product.a, product.b, out=product.d)
    assert product.is_right()
