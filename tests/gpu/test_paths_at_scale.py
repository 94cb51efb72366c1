"""What the interpreter cannot show of the `cuda` kernel's paths: full grids, overlap, and huge offsets."""

from dataclasses import replace

import pytest
from paths import CASES, STAGED, SWAP, case, mistakes, operands_of
from products import CACHE

from gemmpick.backends import BACKENDS
from gemmpick.backends.base import Source
from gemmpick.backends.build import build_and_load
from gemmpick.backends.cubin import Launch, cubin_kernel, pack_int32, pack_pointer
from gemmpick.backends.launch import Call, make_call, run
from gemmpick.backends.nvrtc import NVRTC
from gemmpick.gemm.routing import drawn_rows

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
each = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)

LATE_COPY = """
extern "C" __global__ void late_copy(const char* from, char* to, int bytes) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (const long long start = clock64(); clock64() - start < 2000000;) {}
  for (int at = threadIdx.x; at < bytes; at += blockDim.x) to[at] = from[at];
}
"""


@pytest.fixture(scope="module")
def late_copy(tmp_path_factory):
    def plan(call):
        return Launch((1, 1, 1), 256, [pack_pointer(call.a), pack_pointer(call.d), pack_int32(call.m)])

    NVRTC.run(Source(NVRTC, LATE_COPY), cubin := tmp_path_factory.mktemp("late") / "late.cubin", 60)
    return cubin_kernel(cubin, "late_copy", 0, plan)


@each
def test_many_waves_are_right_and_give_the_same_bits(case):
    problem = case.grown(9)
    made = operands_of(problem, 0, drawn_rows(problem, skewed=True) if problem.experts > 1 else ())
    kernel = build_and_load(BACKENDS["cuda"], case.config, problem.family, CACHE)
    run(kernel, call := made.call(problem, case.config.launch_arguments))
    first = made.tensors["d"].view(torch.uint8).clone()
    for _ in range(20):
        run(kernel, call)
    assert mistakes(problem, made) == [] and torch.equal(first, made.tensors["d"].view(torch.uint8))


@each
def test_no_input_is_read_before_the_kernel_that_writes_it_has_ended(case, late_copy):
    problem, config = case.problem, replace(case.config, early_b=False)
    made, kernel = operands_of(problem, 0), build_and_load(BACKENDS["cuda"], config, problem.family, CACHE)
    run(kernel, call := made.call(problem, config.launch_arguments))  # so that the next launch is quick
    for name in made.values:
        tensor = made.tensors[name].view(torch.uint8)
        kept = tensor.clone()
        tensor.fill_(0xFF)
        run(late_copy, Call(a=kept.data_ptr(), d=tensor.data_ptr(), m=tensor.numel()))
        run(kernel, call)
        assert mistakes(problem, made) == [], name


@pytest.mark.parametrize("options", [(STAGED,), (SWAP,)], ids=["staged", "direct"])
def test_experts_may_start_past_two_to_the_31_elements(options):
    m, n, k = sizes = 2**21 + 200, 1024, 1024
    chosen = case((128, 128, 64), sizes, *options, experts=2)
    a, b, d = (
        torch.zeros(shape, device="cuda", dtype=torch.bfloat16) for shape in ((m, k), (2, n, k), (m, n))
    )
    a[-300:].normal_()
    b.normal_()
    ends = torch.tensor([m - 150, m - 10], device="cuda", dtype=torch.int32)
    addresses = {"a": a.data_ptr(), "b": b.data_ptr(), "d": d.data_ptr(), "offsets": ends.data_ptr()}
    kernel = build_and_load(BACKENDS["cuda"], chosen.config, chosen.problem.family, CACHE)
    run(kernel, make_call(chosen.problem, chosen.config.launch_arguments, **addresses))
    expected = torch.cat([a[-300:-150].float() @ b[0].T.float(), a[-150:-10].float() @ b[1].T.float()])
    assert d[-300:-10].float().allclose(expected, 0.01, 0.5) and not d[-10:].any()
