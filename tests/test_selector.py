import subprocess
import sys
from dataclasses import asdict

import pytest
from helpers import COOPERATIVE, NARROW, ScriptedRunner, narrow
from hypothesis import given
from hypothesis import strategies as st

import gemmpick
from gemmpick.autotuner.registry import Registry
from gemmpick.autotuner.sweep import Settings, run_sweep
from gemmpick.backends.cache import BuildCache
from gemmpick.gemm.gpu import GPUS
from gemmpick.model.candidates import Candidates
from gemmpick.model.store import load_model
from gemmpick.planning.shapes import training_shapes


def test_picks_suit_the_shape():
    decode, square = gemmpick.select(4, 5120, 5120), gemmpick.select(6000, 6000, 6000)
    assert decode.best.config.tile_n <= 64
    assert 5120 * 5120 * 2 / 3.35e6 < decode.best.predicted_us < 30  # no faster than DRAM allows
    assert square.best.config.tile_m * square.best.config.tile_n >= 128 * 128
    assert 2 * 6000**3 / 990e6 < square.best.predicted_us < 800
    assert 0.7 < square.predicted_cublas_us / square.best.predicted_us < 1.5
    assert (square.best.source, square.alternatives, square.warnings) == ("model", (), ())


def test_alternatives_are_distinct_and_from_the_catalogue():
    selection = gemmpick.select(300, 2000, 1000, top_k=100, backends=["cutlass"])
    configs = {pick.config for pick in (selection.best, *selection.alternatives)}
    assert len(configs) == 100
    assert configs <= set(load_model().catalogue.configs)
    assert selection.best == gemmpick.select(300, 2000, 1000).best


def test_fp16_shares_the_model():
    half = gemmpick.select(64, 2048, 2048, "half")
    assert (half.problem.out_dtype, half.warnings) == ("fp16", ())
    assert half.best == gemmpick.select(64, 2048, 2048).best


def test_warnings_say_what_was_not_measured():
    other = gemmpick.select(4, 5120, 5120, gpu="h200")
    assert "h200 was not measured" in other.warnings[0]
    assert other.best.predicted_us < gemmpick.select(4, 5120, 5120).best.predicted_us
    assert ["outside the measured range" in w for w in gemmpick.select(10**7, 8192, 64).warnings] == [
        True,
        False,
    ]


SIZE = st.integers(1, 2**11) | st.integers(1, 2**28 - 1)


@given(SIZE, SIZE, SIZE, st.sampled_from(list(GPUS)))
def test_every_pick_is_valid_and_no_faster_than_the_hardware(m, n, k, gpu):
    try:
        selection = gemmpick.select(m, 8 * n, 8 * k, gpu=gpu, top_k=3)
    except gemmpick.InputError as error:
        assert "too large" in error.cause
        assert m * 8 * n > 2**36 or 8 * max(n, k) > 2**30
        return
    configs = [pick.config for pick in (selection.best, *selection.alternatives)]
    assert set(Candidates(configs).rejections(selection.problem)) == {""}
    assert 128 * m * n * k / 1.5e9 < selection.best.predicted_us < float("inf")


@pytest.mark.parametrize("sizes", [(7, 3000, 5000), (3000, 3000, 3000), (10**7, 64, 64)])
def test_the_full_scope_finds_valid_kernels_beyond_the_catalogue(sizes):
    selection = gemmpick.select(*sizes, scope="full", top_k=100)
    configs = [pick.config for pick in (selection.best, *selection.alternatives)]
    assert set(configs) - set(load_model().catalogue.configs)
    assert Candidates(configs).rejections(selection.problem) == [""] * 100
    assert selection.best.predicted_us < 1.1 * gemmpick.select(*sizes).best.predicted_us


def test_a_remembered_pick_does_not_hide_bad_input():
    assert gemmpick.select(1, 8, 8, top_k=1) is gemmpick.select(1, 8, 8, top_k=1)
    for sizes, fields in [
        ((True, 8, 8), {"top_k": 1}),
        ((1, 8, 8), {"top_k": True}),
        ((1, 8, 8), {"top_k": [1]}),
    ]:
        with pytest.raises(gemmpick.InputError):
            gemmpick.select(*sizes, **fields)
    with pytest.raises(gemmpick.InputError, match="backends: triton is not supported yet"):
        gemmpick.select(1, 8, 8, backends=["triton"])


def test_rank_orders_the_valid_and_explains_the_rest():
    best = gemmpick.select(4000, 4000, 4000).best
    candidates = [
        NARROW,
        COOPERATIVE | {"stages": 9},
        best.config,
        "text",
        {"tile_m": 64},
        NARROW | {"colour": 1},
    ]
    ranking = gemmpick.rank(4000, 4000, 4000, candidates)
    assert [ranked.index for ranked in ranking.ranked] == [2, 0]
    assert ranking.ranked[0].predicted_us == pytest.approx(best.predicted_us, rel=1e-4)
    reasons = {rejected.index: rejected.reason.split(":")[0] for rejected in ranking.rejected}
    assert reasons == {1: "shared_memory", 3: "candidate", 4: "tile_n", 5: "colour"}
    assert gemmpick.rank(8, 8, 8, []).ranked == ()


def test_explain_agrees_with_the_pick_and_names_the_bound():
    for sizes, bound in {(4, 5120, 5120): "DRAM bandwidth", (6000, 6000, 6000): "tensor cores"}.items():
        explanation = gemmpick.explain(*sizes)
        pick = explanation.pick
        assert pick.config == gemmpick.select(*sizes).best.config
        assert pick.config.kernel != explanation.runner_up.config.kernel
        assert pick.bound == bound
        assert bound in explanation.reasons[0]
        assert 0.7 < pick.share_of_bound <= 1.02
        assert pick.wave_fill == pytest.approx(pick.blocks / (pick.waves * pick.usable_sms), abs=1e-3)


def test_a_limit_is_not_far_above_the_predicted_time():
    shares = [gemmpick.explain(*shape[1:]).pick.share_of_bound for shape in training_shapes(60, seed=9)]
    assert max(shares) < 1.1


def test_measurements_come_before_the_model(tmp_path):
    path = tmp_path / "registry.db"
    with Registry(path, create=True) as registry:
        before = gemmpick.select(16, 64, 64, db=path)
        registry.add_plan("tuned", {before.problem: [narrow(2), narrow(3), narrow(4)]})
        run_sweep(registry, [], [ScriptedRunner({2: "wrong"})], BuildCache(tmp_path), Settings())
    after = gemmpick.select(16, 64, 64, db=path, top_k=3)
    assert before.best.source == "model"
    assert asdict(after.best) == {
        "name": narrow(3).name,
        "config": asdict(narrow(3)),
        "predicted_us": 13,
        "source": "measured",
    }
    assert [pick.source for pick in after.alternatives] == ["measured", "model"]
    assert gemmpick.select(16, 64, 64, db=path, gpu="h200").best.source == "model"


def test_a_pick_loads_neither_torch_nor_cuda():
    script = "import sys, gemmpick; gemmpick.select(8, 8, 8); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"torch", "cuda", "xgboost", "pandas", "sqlalchemy"}
