"""Every path of the `cuda` kernel, on the PTX interpreter and on a GPU."""

import os
from ctypes import c_int64
from typing import Any, NamedTuple

import pytest
from emulator import emulated, needs_emulator
from paths import CASES, INT4, MXFP4, SWAP, case, mistakes, operands_of, random_case

from gemmpick.autotuner.timing.reference import reference_product
from gemmpick.backends import BACKENDS
from gemmpick.backends.build import build_and_load
from gemmpick.backends.cache import BuildCache
from gemmpick.backends.launch import run
from gemmpick.gemm.nibbles import MOST_SCALE_EXPONENT
from gemmpick.gemm.routing import drawn_rows
from gemmpick.model.features.candidates import Candidates

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("error::emulator.Hazard")

RANDOM_CASES = int(os.environ.get("GEMMPICK_RANDOM_CASES", "8"))
FEW_SMS = 6  # so that a persistent kernel loops, and Stream-K has a last wave to cut


class Machine(NamedTuple):
    device: Any
    cache: BuildCache
    run: Any

    def launch(self, case, made, problem=None, sms=FEW_SMS, **changes):
        problem, config = problem or case.problem, case.config
        call = made.call(problem, config.launch_arguments, sms * (config.schedule != "plain"))
        for name, value in changes.items():
            setattr(call, name, value)
        self.run(build_and_load(BACKENDS["cuda"], config, problem.family, self.cache), call)
        return mistakes(problem, made)


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request):
    torch.manual_seed(0)
    if request.param == "gpu":
        yield Machine(0, BuildCache(), run)
    else:
        needs_emulator()
        with emulated(seed=len(request.node.name)) as gpu:
            yield Machine("cpu", gpu.cache, gpu.run)


def each(wanted=lambda problem: True, step=1):
    cases = [case for case in CASES if wanted(case.problem)][::step]
    assert cases
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@each()
def test_a_path_gives_the_product_and_writes_nothing_else(machine, case):
    BACKENDS["cuda"].check_problem(case.problem)
    assert Candidates([case.config]).rejections(case.problem) == [""]
    assert machine.launch(case, operands_of(case.problem, machine.device)) == []


@pytest.mark.parametrize("seed", range(RANDOM_CASES))
def test_a_random_kernel_of_a_random_family(machine, seed):
    case = random_case(seed)
    rows = drawn_rows(case.problem, skewed=True) if case.problem.experts > 1 else ()
    assert machine.launch(case, operands_of(case.problem, machine.device, rows)) == [], case


@each(lambda problem: problem.experts > 1, step=2)
def test_experts_may_be_empty_or_have_every_row(machine, case):
    m, empty = case.problem.m, [0] * (case.problem.experts - 2)
    for rows in [m, *empty, 0], [0, *empty, m], [1, *empty, m - 1]:
        assert machine.launch(case, operands_of(case.problem, machine.device, rows)) == []


@each(lambda problem: 2 < problem.experts < 10, step=2)
def test_offsets_and_rows_that_make_no_sense_write_only_inside_d(machine, case):
    p = case.problem
    for ends, written in ([-5, 2**31 - 1, 3], p.m), ([4, 2, -(2**31)], 4), ([0, -1, 0], 0):
        made = operands_of(p, machine.device)
        made.tensors["offsets"][0, : p.experts] = torch.tensor(ends + [0] * (p.experts - 3))
        if p.gather:
            made.tensors["a_rows"][0, :3] = torch.tensor([-1, p.m, 2**31 - 1])
        machine.launch(case, made)
        d = made.tensors["d"][0]
        assert not d[: written * p.ldd].isnan().any() and d[written * p.ldd :].isnan().all()


@each(lambda problem: problem.scaling == "block")
@pytest.mark.parametrize("multiple", [1, 4])  # whole pieces of four scales are copied at once
def test_block_scales_may_lie_along_m_and_n(machine, case, multiple):
    m, *others = case.sizes
    case = case._replace(sizes=(m + -m % multiple, *others))
    made = operands_of(case.problem, machine.device)
    of_a, of_b = made.values["scale_a"][0].T.contiguous(), made.values["scale_b"].contiguous()
    strides_a, strides_b = (c_int64 * 2)(*of_a.stride()[::-1]), (c_int64 * 3)(*of_b.stride()[::-1])
    addresses = {"scale_a": of_a.data_ptr(), "scale_b": of_b.data_ptr()}
    assert machine.launch(case, made, **addresses, scale_a_strides=strides_a, scale_b_strides=strides_b) == []


@each(lambda p: p.family.fusion.is_gated and p.family.has_bias and not (p.scaling or p.b_dtype))
@pytest.mark.parametrize("up_first", [False, True])
def test_gate_and_up_may_lie_apart(machine, case, up_first):
    made, size = operands_of(case.problem, machine.device), case.problem.n * case.problem.k // 2
    memory = made.tensors["b"].new_full((2, size + 72), float("nan"))
    gate, up = memory.unbind()[:: -1 if up_first else 1]
    gate[:size], up[:size] = made.tensors["b"][0, : 2 * size].chunk(2)
    following = {"next_b": made.tensors["a"].data_ptr(), "next_bytes": 3000}
    assert machine.launch(case, made, b=gate.data_ptr(), up=up.data_ptr(), **following) == []


@pytest.mark.parametrize("case", [case for case in CASES if case.config.stream_k], ids=lambda case: case.name)
def test_stream_k_gives_the_same_bits_in_whatever_order_its_parts_end(machine, case):
    made, results = operands_of(case.problem, machine.device), []
    for _ in range(3):
        assert machine.launch(case, made) == []
        results.append(made.tensors["d"].view(torch.uint8).clone())
    assert all(torch.equal(results[0], other) for other in results)
    assert (
        made.tensors["workspace"][:4].view(torch.int32).item() > 1
    )  # the parts of the first tile that was cut


@pytest.mark.parametrize("kind", [INT4, INT4 | {"zero_points": True}, MXFP4], ids=str)
def test_a_4_bit_weight_is_rounded_once_with_any_scale(machine, kind):
    chosen = case((64, 64, 128), (128, 64, 128), SWAP, **kind)
    made = operands_of(problem := chosen.problem, machine.device)
    made.tensors["a"][0, : 128 * 128] = torch.eye(128).flatten()
    scales = made.tensors["scale_b"][0, : made.values["scale_b"].numel()]
    exponents = torch.linspace(-80, MOST_SCALE_EXPONENT, len(scales), device=scales.device)
    if problem.b_dtype == "mxfp4":
        scales.view(torch.uint8).copy_(exponents.round() + 127)
    else:
        scales.copy_(2**exponents)
    values = {"a": torch.eye(128, device=scales.device)[None]}
    values["scale_b"] = scales.float().view(made.values["scale_b"].shape)
    machine.launch(chosen, made)
    expected = reference_product(problem.family, made.values | values).flatten().bfloat16()
    assert torch.equal(made.tensors["d"][0, : len(expected)], expected) and len(expected.unique()) > 300


def test_a_misaligned_address_is_copied_too(machine):
    case = CASES[0]._replace(sizes=(70, 136, 72))
    made = operands_of(case.problem, machine.device)
    a, b = (torch.cat([made.tensors[name][0, :1], made.tensors[name][0]]) for name in "ab")
    assert machine.launch(case, made, a=a.data_ptr() + 2, b=b.data_ptr() + 2) == []
