"""Picks in every type, layout and epilogue, in batches, and under a budget of SMs."""

from dataclasses import asdict
from itertools import product

import pytest
from helpers import gemmpick_command
from hypothesis import given
from hypothesis import strategies as st

import gemmpick
from gemmpick.autotuner.registry.datasets import DATASETS, read_measurements
from gemmpick.backends import BACKENDS
from gemmpick.gemm.epilogue import EPILOGUES
from gemmpick.gemm.gpu import GPUS, gpu_named, parse_gpu
from gemmpick.gemm.problem import LAYOUTS, Family, family_fields, family_named, make_problem
from gemmpick.model.features.candidates import Candidates
from gemmpick.model.store import load_model, shipped_model
from gemmpick.model.traits import is_fused

KINDS = [
    *({"dtype": dtype, "layout": layout} for dtype in ("bf16", "fp16", "fp32") for layout in LAYOUTS),
    *({"dtype": "fp8", "scaling": s, "fast_accum": f} for s in ("tensor", "row") for f in (False, True)),
]
PLAIN_EPILOGUES = [name for name in EPILOGUES if not is_fused(Family(epilogue=name))]


def borrowed(selection):
    return [warning for warning in selection.warnings if "was not measured" in warning]


def picks(*sizes, **fields):
    selection = gemmpick.select(*sizes, top_k=5, **fields)
    return selection.problem, [pick.config for pick in (selection.best, *selection.alternatives)]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_combination_has_valid_picks(kind):
    for epilogue, batch, m in product(PLAIN_EPILOGUES, (1, 3), (3, 1000)):
        problem, configs = picks(m, 1048, 1040, epilogue=epilogue, batch=batch, **kind)
        assert Candidates(configs).rejections(problem) == [""] * len(configs)
        assert family_named(problem.family.name) == problem.family


@pytest.mark.parametrize(
    "setting", shipped_model().catalogues, ids=lambda each: f"{each.gpu}.{each.family.name}"
)
def test_a_measured_family_gets_its_own_catalogue_and_no_warning(setting):
    gpu, family = gpu_named(setting.gpu), setting.family
    fields = family_fields(family) | {"gpu": gpu.part, "sm_count": gpu.sm_count}
    fields |= {"batch": 1 + family.batched, "experts": 1 + family.grouped}
    selection = gemmpick.select(
        64, 1024, 1024, backends=[*shipped_model().catalogues[setting].backends], **fields
    )
    assert (selection.model, borrowed(selection)) == (shipped_model().name, [])
    assert selection.best.config in shipped_model().catalogues[setting].configs


@pytest.mark.parametrize(
    ("fields", "lender"),
    [
        ({"dtype": "fp8", "epilogue": "bias"}, "fp8_e4m3_TN_bf16_none_tensor"),
        ({"dtype": "fp32", "layout": "NT", "epilogue": "bias", "gpu": "h200"}, "fp32_NT_fp32_none"),
        ({"epilogue": "bias_silu"}, "bf16_TN_bf16_bias_gelu"),
        ({"layout": "NN", "batch": 2}, "bf16_NN_bf16_none"),
        ({"layout": "TT", "backends": ["cutlass"]}, "bf16_TN_bf16_none"),
        ({"sm_count": 100}, "h100-sxm@116 by its descriptor"),
        ({"gpu": "h100-pcie"}, "h100-sxm by its descriptor"),
    ],
)
def test_what_was_not_measured_names_what_it_borrows_from(fields, lender):
    (warning,) = borrowed(gemmpick.select(64, 1024, 1024, **fields))
    assert warning.endswith(lender)


@pytest.mark.parametrize(
    ("sizes", "fields", "message"),
    [
        ((1, 64, 1000), {"dtype": "fp8", "backends": ["cutlass"]}, "^K: .*pad 1000 to 1008"),
        ((64, 256, 256), {"b_dtype": "int4", "layout": "TT"}, "^layout: must be TN with int4"),
        ((64, 256, 256), {"experts": 5000}, "^experts: must be at most 512"),
        ((64, 256, 256), {"b_dtype": "int4", "backends": ["triton"]}, "takes the default, not int4"),
        ((1, 50257, 64), {"dtype": "fp8", "scaling": "block"}, "^N: .*pad 50257 to 50264"),
        ((64, 64, 64), {"dtype": "fp8", "layout": "TT"}, "^layout: .*must be TN"),
        ((64, 64, 64), {"dtype": "fp8", "scaling": "blockwise"}, "^scaling: "),
        ((64, 64, 64), {"out_dtype": "fp16"}, "^out_dtype: must be bf16 or fp32"),
        ((1, 64, 1000), {"b_dtype": "int4", "epilogue": "bias"}, "^K: .*pad 1000 to 1024"),
        (
            (64, 64, 64),
            {"layout": "NT", "batch_invariant": True, "backends": ["cutlass", "tile"]},
            "^batch_invariant: ",
        ),
        ((64, 64, 64), {"gpu": "a100"}, "^gpu: .*a100"),
        ((64, 64, 64), {"gpu": "h20", "sm_count": 116}, "^sm_count: .*78"),
        ((8192, 8192, 64), {"sm_count": 8, "backends": ["tile"]}, "^sm_count: "),
    ],
)
def test_refusals_name_the_field(sizes, fields, message):
    with pytest.raises(gemmpick.InputError, match=message):
        gemmpick.select(*sizes, **fields)


def test_fp32_says_that_it_is_tf32():
    assert any("TF32" in warning for warning in gemmpick.select(64, 64, 64, "fp32").warnings)


@given(
    st.integers(1, 9000),
    st.integers(1, 9000),
    st.integers(1, 131),
    st.sampled_from(["verified"] * 30 + ["full"]),
)
def test_a_pick_keeps_to_the_budget(m, n, sm_count, scope):
    problem, configs = picks(m, n + -n % 8 * (m % 4 > 0), 4096, sm_count=sm_count, scope=scope)
    h = Candidates(configs).hardware(problem.family)
    along_m, along_n = h.pair(h.tile_m, h.tile_n)
    tiles = -(-problem.m // along_m) * -(-problem.n // along_n)
    assert (h.bounded_grid | (tiles * h.cluster_k <= sm_count)).all()
    assert (h.cluster_m * h.cluster_n * h.cluster_k <= sm_count).all() and not h.early_launch.any()


def test_fewer_sms_take_longer_and_all_of_them_are_no_budget():
    us = [gemmpick.select(4096, 4096, 4096, sm_count=count).best.predicted_us for count in (132, 116, 66)]
    assert us == sorted(us) and 1.5 < us[2] / us[0] < 2.3
    assert parse_gpu("h20", 78) == GPUS["h20"] and gpu_named("h20@70") == parse_gpu("h20", 70)


@pytest.mark.parametrize(
    "fields", [{}, {"layout": "NN", "backends": ["cutlass", "triton"]}, {"dtype": "fp8"}], ids=str
)
def test_batch_invariant_picks_never_split_k_or_change_back_end(fields):
    found = [picks(m, 256, 16384, batch_invariant=True, **fields) for m in (1, 8, 17, 64, 300, 5000)]
    configs = [config for _, own in found for config in own]
    h = Candidates(configs).hardware(found[0][0].family)
    assert (h.split_k == 1).all() and not h.stream_k.any() and len({c.backend for c in configs}) == 1


def test_rank_rejects_what_breaks_the_budget_or_invariance():
    split = asdict(gemmpick.select(8, 1024, 65536, backends=["cuda"]).best.config)
    for field, value in (("batch_invariant", True), ("sm_count", 4)):
        assert gemmpick.rank(8, 1024, 65536, [split], **{field: value}).rejected[0].reason.startswith(field)


def test_admitting_another_back_end_does_not_spoil_the_pick():
    narrow, wide = (
        gemmpick.select(4096, 4096, 4096, batch=4, backends=b) for b in (["cutlass"], ["cutlass", "triton"])
    )
    assert wide.best.config.backend == "cutlass"
    assert wide.best.predicted_us <= narrow.best.predicted_us


def test_a_candidates_time_does_not_depend_on_the_others():
    ours, other = (
        gemmpick.select(512, 512, 512, "fp32", backends=[b]).best.config for b in ("cuda", "cutlass")
    )
    alone, both = (gemmpick.rank(512, 512, 512, listed, "fp32").ranked for listed in ([ours], [ours, other]))
    assert alone[0] in both


@pytest.mark.parametrize(
    ("sizes", "fields"), [((1, 128, 4096), {"batch": 65536}), ((65536, 16, 14336), {"dtype": "fp8"})]
)
def test_no_time_beats_reading_the_inputs(sizes, fields):
    selection = gemmpick.select(*sizes, **fields)
    floor_us = selection.problem.operand_bytes / 3.4e6
    assert min(selection.best.predicted_us, selection.predicted_cublas_us) > floor_us
    assert any("batch = 65536" in warning for warning in selection.warnings) == ("batch" in fields)


def test_a_column_major_a_with_any_m_is_copied_for_the_fast_kernels():
    problem, configs = picks(1001, 4096, 4096, layout="NN")
    assert all(config.copy_a for config in configs)
    in_place = {**asdict(configs[0]), "copy_a": False, "tile_n": 64, "stages": 2}
    assert (
        BACKENDS["cuda"]
        .rejections(BACKENDS["cuda"].to_columns([BACKENDS["cuda"].parse(in_place)]), problem)[0]
        .startswith("copy_a")
    )


def test_a_padded_pitch_reaches_the_prediction():
    config = gemmpick.select(512, 1024, 8192, backends=["cuda"]).best.config
    straight, straddling = (
        gemmpick.rank(512, 1024, 8192, [config], lda=ld, ldb=ld).ranked[0] for ld in (8256, 8200)
    )
    assert straddling.predicted_us > 1.05 * straight.predicted_us


def test_fine_tuning_lowers_the_held_out_regret():
    pytest.importorskip("torch")
    from gemmpick.workflows.adapt import fine_tune

    # The shipped model knows these timings, so they are changed into those of a card with slow clusters.
    timings = read_measurements([DATASETS / "families/fp8/train.parquet"], ["fp8-1"])
    slower = [1.2 if getattr(config, "cluster_n", 1) > 1 else 1 for config in timings["config"]]
    timings[["us", "spaced_us"]] = timings[["us", "spaced_us"]].mul(slower, axis=0)
    adapted = fine_tune(load_model(), timings, 0.4)
    assert adapted.held_out_problems > 30
    assert adapted.after["mean_regret"] < adapted.before["mean_regret"]
    assert adapted.model.families == (make_problem(8, 8, 16, dtype="fp8").family.name,)


def test_adapt_says_so_when_nothing_could_be_timed(tmp_path):
    pytest.importorskip("torch")
    options = ["--minutes", 0.05, "--dtype", "fp8", "--replay", DATASETS / "families/batched/train.parquet"]
    assert "no timings" in gemmpick_command("adapt", *options, cwd=tmp_path, status=1)
    assert not (tmp_path / "model.npz").exists()


def test_no_prediction_passes_the_tensor_cores_peak():
    us = gemmpick.select(32768, 32768, 32768, "fp8", fast_accum=True).best.predicted_us
    assert 2 * 32768**3 / us < 2000e6


def test_the_whole_space_of_a_family_gives_the_time_that_rank_gives():
    best = gemmpick.select(4096, 4096, 16, layout="NN", scope="full").best
    (ranked,) = gemmpick.rank(4096, 4096, 16, [best.config], layout="NN").ranked
    assert ranked.predicted_us == pytest.approx(best.predicted_us, rel=1e-3)
