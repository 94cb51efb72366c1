"""What a user does with a pick, on a real GPU."""

import ctypes
import random
from contextlib import suppress

import pytest
from helpers import build_emitted, gemmpick_command
from paths import mistakes, operands_of
from products import CACHE, Product, build_all

import gemmpick
from gemmpick.autotuner.timing.devices import find_devices
from gemmpick.backends import BACKENDS, able_backends, can_take
from gemmpick.backends.build import build_and_load
from gemmpick.backends.launch import run
from gemmpick.gemm.epilogue import EPILOGUES
from gemmpick.gemm.problem import LAYOUTS, Family, make_problem
from gemmpick.model.features.candidates import Candidates
from gemmpick.model.sizing import problem_in, rounded_up
from gemmpick.model.store import shipped_model
from gemmpick.model.traits import is_fused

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


def is_right(config, problem, made):
    for name in ("d", *problem.family.fusion.side_outputs):
        made.tensors[name].fill_(float("nan"))
    kernel = build_and_load(BACKENDS[config.backend], config, problem.family, CACHE)
    run(kernel, made.call(problem, config.launch_arguments))
    return not mistakes(problem, made)


@pytest.mark.parametrize(
    ("setting", "backend"),
    [(setting, name) for setting, listed in shipped_model().catalogues.items() for name in listed.backends],
    ids=lambda value: value if isinstance(value, str) else f"{value.gpu}.{value.family.name}",
)
def test_every_catalogue_kernel_is_right_on_awkward_sizes(setting, backend):
    """1, primes (times 16 where TMA needs it), one past every tile, and K shorter than any tile."""
    sizes = [(1, 8, 16), (769, 776, 16), (8 * 17, 8 * 131, 16 * 83), (1, 1, 1), (257, 1031, 523)]
    family = setting.family
    if not any(can_take(name, problem_in(family, *sizes[-1])) for name in BACKENDS):
        sizes = [(m, *rounded_up(family, n, k)) for m, n, k in sizes]
    launches = {c.kernel: c for c in shipped_model().catalogues[setting].configs if c.backend == backend}
    build_all(launches, setting.family)
    checked = set()
    for problem in (problem_in(family, *each, 3, constant_b=True) for each in sizes):
        with suppress(gemmpick.InputError):
            names, made = able_backends(BACKENDS, problem), operands_of(problem, 0)
            listed = [config for config in launches.values() if config.backend in names]
            reasons = Candidates(listed).rejections(problem)
            able = [config for config, reason in zip(listed, reasons, strict=True) if not reason]
            assert [config.name for config in able if not is_right(config, problem, made)] == []
            checked.update(able)
    assert len(checked) == len(launches)


def random_request(seed):
    """Any mix of fields. Few such mixes were measured themselves."""
    draw = random.Random(seed)
    fields = {
        "dtype": draw.choice(["bf16", "fp16", "fp8", "fp8", "fp32"]),
        "epilogue": draw.choice([name for name in EPILOGUES if not is_fused(Family(epilogue=name))]),
    }
    if fields["dtype"] == "fp8":
        fields |= {
            "scaling": draw.choice(["tensor", "row"]),
            "fast_accum": draw.random() < 0.5,
            "out_dtype": draw.choice(["bf16", "fp16"]),
        }
    else:
        fields["layout"] = draw.choice(LAYOUTS)
    step = 16 if fields["dtype"] == "fp8" else draw.choice([8, 8, 8, 1])
    sizes = [int(2 ** draw.uniform(0, 12)), *(step * int(2 ** draw.uniform(4, 12) / step + 1) for _ in "nk")]
    fields |= {
        "batch": draw.choice([1, 1, 3]),
        "constant_b": draw.random() < 0.3,
        "sm_count": draw.choice([None, None, 116, 50]),
    }
    if draw.random() < 0.4:
        packed = make_problem(*sizes, layout=fields.get("layout", "TN"))
        fields |= {name: getattr(packed, name) + step * draw.randint(0, 5) for name in ("lda", "ldb", "ldd")}
    return sizes, fields


@pytest.mark.parametrize("seed", range(80))
def test_the_pick_for_a_random_combination_is_right_and_gives_the_same_bits_each_run(seed):
    sizes, fields = random_request(seed)
    selection = gemmpick.select(*sizes, **fields)
    product = Product(selection.problem, fields["sm_count"] or 0)
    assert product.passes(selection.best.config), (sizes, fields)
    first = product.d.clone()
    for _ in range(5):
        product.launch(selection.best.config)
        assert product.d.equal(first)


@pytest.mark.parametrize(
    "fields", [{"layout": "NT"}, {"dtype": "fp8"}, {"dtype": "fp32"}, {"batch": 3, "sm_count": 116}], ids=str
)
def test_a_cutlass_pick_in_another_family_is_right(fields):
    selection = gemmpick.select(264, 776, 528, backends=["cutlass"], **fields)
    assert Product(selection.problem, fields.get("sm_count", 0)).passes(selection.best.config)


@pytest.mark.parametrize(
    "fields", [{}, {"fast_accum": True}, {"scaling": "row", "epilogue": "bias"}], ids=str
)
def test_fp8_takes_every_small_m(fields):
    for m in (1, 2, 3, 5, 7, 17, 65):
        selection = gemmpick.select(m, 1048, 4112, "fp8", **fields)
        assert Product(selection.problem).passes(selection.best.config), m


@pytest.mark.parametrize(
    ("n", "fields"),
    [
        *(
            (1048, fields)
            for fields in ({}, {"epilogue": "bias_gelu"}, {"epilogue": "residual"}, {"layout": "NN"})
        ),
        *(
            (1048, fields)
            for fields in (
                {"dtype": "fp32"},
                {"dtype": "fp8", "scaling": "row"},
                {"dtype": "fp8", "fast_accum": True},
            )
        ),
        (1048, {"backends": ["cutlass"]}),
        (1048, {"backends": ["tile"]}),
        (1031, {"epilogue": "bias_silu"}),
        (1031, {"dtype": "fp32", "layout": "TT"}),
    ],
    ids=str,
)
def test_with_batch_invariant_a_row_has_the_same_bits_at_every_m(n, fields):
    selections = [
        gemmpick.select(m, n, 4112, batch_invariant=True, **fields) for m in (4096, 700, 130, 33, 8, 1)
    ]
    whole, *parts = (Product(selection.problem) for selection in selections)
    build_all([selection.best.config for selection in selections], whole.problem.family)
    assert whole.passes(selections[0].best.config)
    for part, selection in zip(parts, selections[1:], strict=True):
        last = slice(-part.problem.m, None)  # so that a row also changes its place in a tile
        part.b, part.bias, part.scale_b = whole.b, whole.bias, whole.scale_b
        for name in ("a", "c", "scale_a"):
            getattr(part, name).copy_(getattr(whole, name)[last])
        part.launch(selection.best.config)
        assert part.d.equal(whole.d[last]), selection.best.name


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
    gpu, db = find_devices()[0].gpu, tmp_path / "tuned.db"
    gemmpick_command("tune", 24, 1536, 1536, "--backends", "cuda", "--gpu", gpu, "--db", db)
    selection = gemmpick.select(24, 1536, 1536, gpu=gpu, db=db, top_k=8)
    assert {pick.source for pick in (selection.best, *selection.alternatives)} == {"measured"}
    assert selection.warnings == ()
