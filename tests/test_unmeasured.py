"""Kinds of product and of kernel that no model has measured: their picks, and the way to measuring them."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import ScriptedRunner

import gemmpick
from gemmpick.api import load_selector
from gemmpick.autotuner.records import SKEWED
from gemmpick.autotuner.registry import Registry
from gemmpick.autotuner.sweep import Settings, run_sweep
from gemmpick.backends import can_take, parse_config
from gemmpick.backends.cache import BuildCache
from gemmpick.eval.experiment import CUBLAS, Experiment
from gemmpick.eval.methods import require_unseen, standard_methods, tabulate
from gemmpick.eval.report import write_report
from gemmpick.eval.scores import score, summarise
from gemmpick.eval.stages import run_experiment
from gemmpick.gemm.errors import GemmpickError, InputError
from gemmpick.gemm.gpu import H100_SXM
from gemmpick.gemm.problem import make_problem
from gemmpick.gemm.request import Options, parse_request
from gemmpick.model.features.candidates import Candidates
from gemmpick.model.features.estimates import Estimator
from gemmpick.model.features.extractor import Extractor
from gemmpick.model.features.sizes import sizes_of, tiles_per_expert
from gemmpick.model.picking import selector
from gemmpick.model.picking.sources import Sources
from gemmpick.model.rankers.base import Recipe
from gemmpick.model.scout import Counts
from gemmpick.model.store import load_model, save_model, shipped_model
from gemmpick.model.training.probes import any_family
from gemmpick.model.training.train import train
from gemmpick.model.traits import traits
from gemmpick.planning.exploring import Explorer
from gemmpick.planning.shapes import training_problems
from gemmpick.planning.workloads.given import Given
from gemmpick.planning.workloads.reading import read_contents
from gemmpick.workflows.featurise import feature_table
from gemmpick.workflows.tune import tune
from gemmpick.workflows.workload import report_on

NARROW = {"backend": "cuda", "tile_m": 64, "tile_n": 16, "tile_k": 128, "stages": 4, "swap_ab": True}
WIDE = {"backend": "cuda", "tile_m": 128, "tile_n": 256, "tile_k": 64, "stages": 4, "schedule": "cooperative"}
MIXTURE = {"b_dtype": "int4", "experts": 8, "gather": True}
NO_CUBLAS = {0: "refuse"}  # it has no stages


@pytest.fixture(autouse=True)
def plain_model(monkeypatch, tmp_path):
    """The shipped model, less whatever it has measured of these kinds."""
    model = shipped_model()
    kept = {
        setting: each
        for setting, each in model.catalogues.items()
        if not (traits(setting.family) and each.backends["cuda"])
    }
    plain = replace(model, catalogues=kept, training={**model.training, "padding_backends": []})
    monkeypatch.setattr(selector, "shipped_model", lambda: plain)
    monkeypatch.setenv("GEMMPICK_CACHE", str(tmp_path / "cache"))
    yield load_selector.cache_clear()
    load_selector.cache_clear()


@pytest.fixture
def chooser(monkeypatch):
    """Makes the runtime's chooser from settings."""
    pytest.importorskip("torch")
    from gemmpick.runtime import chooser, settings

    monkeypatch.setattr(chooser, "is_installed", lambda _: True)
    return lambda **given: chooser.Chooser(settings.Settings(**given))


def request(m, n, k, **fields):
    return parse_request({"m": m, "n": n, "k": k, **fields})


def select(*sizes, **fields):
    return load_selector().select(request(*sizes, **fields))


def is_untried(selection):
    return any("have not been measured" in warning for warning in selection.warnings)


def estimate(config, *sizes, **fields):
    problem = make_problem(*sizes, **fields)
    hardware = Candidates([parse_config(config)]).hardware(problem.family)
    return Estimator(hardware, H100_SXM, problem.family)(sizes_of(problem))


@pytest.mark.parametrize(
    ("fields", "of_a", "of_b"),
    [
        ({"b_dtype": "int4", "zero_points": True}, 2, 0.5 + 3 / 128),
        ({"b_dtype": "mxfp4"}, 2, 0.5 + 1 / 32),
        ({"dtype": "fp8", "scaling": "block"}, 1 + 4 / 128, 1 + 4 / 128**2),
    ],
)
def test_the_estimate_reads_packed_weights_and_their_scales(fields, of_a, of_b):
    assert estimate(NARROW, 16, 1024, 2048, **fields).dram_bytes == (16 * of_a + 1024 * of_b) * 2048


def test_the_estimate_stores_half_of_a_gated_product_and_reads_only_active_experts():
    plain, gated = (estimate(NARROW, 16, 1024, 2048, epilogue=each) for each in ("none", "swiglu"))
    assert gated.epilogue_us == plain.epilogue_us / 2
    few = estimate(NARROW, 8, 1024, 2048, experts=128)
    assert few.dram_bytes == 8 * (1 + 1024) * 2048 * 2 and few.blocks == 8 * 16


@pytest.mark.parametrize(("m", "experts"), [(8, 128), (128, 128), (1024, 128), (8192, 128), (2048, 8)])
def test_expected_tiles_are_those_of_random_routing(m, experts):
    rows, tiles = np.random.default_rng(0).multinomial(m, [1 / experts] * experts, 300), np.arange(8, 257, 8)
    sizes = sizes_of(make_problem(m, 64, 64, experts=experts))
    counted = [np.ceil(rows / tile).sum(axis=1).mean() for tile in tiles]
    np.testing.assert_allclose(sizes.batch * tiles_per_expert(sizes, tiles), counted, rtol=0.06)


def test_only_misaligned_inputs_are_copied():
    padding = WIDE | {"any_alignment": True}
    extra_us = [
        (estimate(padding, 512, 8192, 1024, **pitch).us - estimate(WIDE, 512, 8192, 1024, **pitch).us).item()
        for pitch in ({}, {"lda": 1025}, {"ldb": 1025})
    ]
    copied = np.array([0, 512, 8192]) * 1024 * 2
    assert extra_us == pytest.approx((copied > 0) * 1.5 + 2 * copied / H100_SXM.dram_bytes_per_us, abs=1e-3)


@pytest.mark.parametrize(
    ("tiles", "parts", "steps"), [(4, 16, 16), (40, 3, 86), (132, 1, 256), (165, 4, 320)]
)
def test_the_estimate_and_the_scout_cut_the_last_wave_as_the_kernel_does(tiles, parts, steps):
    config, problem = WIDE | {"stream_k": True}, make_problem(128 * tiles, 256, 16384)
    at = estimate(config, problem.m, problem.n, problem.k)
    assert (at.k_parts, at.sm_steps) == (parts, steps)
    _, waves, k_steps = Counts(Candidates([parse_config(config)]).hardware(problem.family), H100_SXM)(
        sizes_of(problem)
    )
    assert np.ceil(waves * k_steps) == steps


@pytest.mark.parametrize("seed", range(10))
def test_a_pick_is_valid_sane_and_comes_with_a_warning(seed):
    family = any_family(np.random.default_rng(seed), with_traits=True)
    for problem in training_problems(family, 3, seed):
        asked = replace(request(1, 1, 1, backends=["cuda"]), problem=problem)
        selection, route = load_selector().select(asked), load_selector().route(asked, sizes_of(problem))
        us = route.shortlist.extractor.estimator(sizes_of(problem)).us
        assert us[route.shortlist.candidates.configs.index(selection.best.config)] < 3 * us[route.fit].min()
        assert Candidates([selection.best.config]).rejections(problem) == [""] and is_untried(selection)


@pytest.mark.parametrize(("waves", "cuts"), [(8, 1), (9, 0)])
def test_after_many_waves_a_kernel_that_cuts_the_last_looks_like_one_that_does_not(waves, cuts):
    problem = make_problem(128 * (132 * (waves - 1) + 4), 256, 16384)
    hardware = Candidates([parse_config(WIDE | {"stream_k": True})]).hardware(problem.family)
    features = Extractor(hardware, H100_SXM, problem.family)(sizes_of(problem))
    named = dict(zip(features.names, features.matrix.ravel(), strict=True))
    assert (named["stream_k"], named["cuts_last_wave"], named["log_k_parts"] > 0) == (cuts,) * 3


def test_a_shortlist_follows_the_rows_of_each_expert():
    asked = request(1024, 1536, 2048, experts=128)
    assert load_selector().route(asked, sizes_of(asked.problem)).shortlist.kind.m_range == 0
    assert select(1024, 1536, 2048, experts=128).best.config.swap_ab
    reasons = gemmpick.explain(8, 1536, 2048, experts=128).reasons
    assert any("8 of the 128 experts" in reason for reason in reasons)


@pytest.mark.parametrize(("bad", "field"), [((4, 264, 256), "N"), ((4, 256, 320), "K")])
def test_a_route_is_not_reused_for_sizes_that_its_kernels_refuse(bad, field):
    select(4, 256, 256, b_dtype="int4")
    with pytest.raises(InputError, match=f"^{field}: must be a multiple"):
        select(*bad, b_dtype="int4")


def test_kernels_that_pad_are_a_last_resort_and_never_serve_aligned_rows():
    assert select(512, 1001, 1024).best.config.backend == "triton"
    forced = select(512, 1001, 1024, backends=["cuda"])
    assert forced.best.config.any_alignment and is_untried(forced)
    aligned = select(512, 1000, 1024, backends=["cuda"], top_k=100)
    assert not any(pick.config.any_alignment for pick in aligned.alternatives) and not is_untried(aligned)


@pytest.mark.parametrize("layout", ["TT", "NN", "NT"])
def test_an_unmeasured_kernel_never_displaces_a_measured_one(layout, monkeypatch):
    monkeypatch.setattr(Sources, "_is_proven", lambda _, trait, backend: backend == "triton")
    free, forced = (
        select(512, 1280, 5120, dtype="fp32", layout=layout, backends=b) for b in (None, ["cuda"])
    )
    assert free.best.config.backend == "triton" and not is_untried(free) and is_untried(forced)


def test_a_workload_promises_no_gain_from_an_unmeasured_kernel():
    plain, block = b"M,N,K,dtype,scaling\n16,4096,4096,bf16,\n", b"16,4096,4096,fp8,block\n"
    alone, both = (
        report_on(load_selector(), read_contents(rows, "a.csv", Given()), {})
        for rows in (plain, plain + block)
    )
    assert all(each.selection.predicted_cublas_us for each in both.problems)
    assert both.predicted_gain == alone.predicted_gain > both.overall_gain
    assert both.compared_share == pytest.approx(both.problems[0].share, abs=1e-4)
    assert f"take {both.problems[1].share:.1%} of it, and count as no gain" in both.summary


@pytest.mark.parametrize(
    "fields", [MIXTURE, {"epilogue": "swiglu"}, {"out_dtype": "fp32"}, {"dtype": "fp8", "lda": 1025}], ids=str
)
def test_the_runtime_runs_nothing_unmeasured_unless_told_to(chooser, fields):
    asked = request(16, 4096, 1024, **fields)
    assert not chooser().would_run(asked) and not chooser(batch_invariant=True).fusion_pays(asked)
    assert chooser(min_gain=0).would_run(asked) and chooser(min_gain=0).fusion_pays(asked)
    assert chooser().may_run(asked.problem.family) == ("lda" in fields)


def test_a_fusion_is_weighed_against_the_product_and_a_pass(chooser, monkeypatch):
    monkeypatch.setattr(Sources, "has_measured", lambda *_: True)
    gated, plain = select(16, 8192, 2048, epilogue="swiglu"), select(16, 8192, 2048)
    gain, asked = (
        plain.predicted_cublas_us / gated.best.predicted_us,
        request(16, 8192, 2048, epilogue="swiglu"),
    )
    assert gated.predicted_cublas_us is None
    assert chooser(min_gain=1.03 * gain).would_run(asked) and not chooser(min_gain=1.3 * gain).would_run(
        asked
    )
    # Our own plain kernel is the stronger rival, and a fusion must beat that too.
    assert chooser().fusion_pays(asked) and not chooser(min_gain=1.1 * gain).fusion_pays(asked)


def test_measuring_and_training_switch_the_runtime_on(chooser, tmp_path):
    """The runner's times are made up, and say nothing of any kernel."""
    family, random = make_problem(1, 16, 128, **MIXTURE).family, np.random.default_rng(0)
    problems = training_problems(family, 12, 0, excluded=[(1536, 2048)])
    plan = Explorer(load_selector(), H100_SXM, "cuda", problems).plan(9, 6, random)
    assert all(can_take("cuda", problem) and len(configs) == 6 for problem, configs in plan.items())
    with Registry(tmp_path / "round.db", create=True) as registry:
        registry.add_plan("even", plan)
        registry.add_plan("skewed", plan, SKEWED)
        run_sweep(registry, [], [ScriptedRunner(NO_CUBLAS)], BuildCache(), Settings())
        table, _ = feature_table(registry.measurements())
    spreads = table.groupby("skewed")["x_row_spread"].agg(["size", "mean"])
    assert spreads["size"].tolist() == [72, 72] and spreads["mean"].is_monotonic_increasing
    assert table["cublas_us"].isna().all() and table["us"].notna().all()
    save_model(train(table, Recipe("ridge"), 0), model := tmp_path / "model.npz")

    for fields in MIXTURE, MIXTURE | {"epilogue": "bias"}:
        asked = request(64, 1536, 2048, **fields)
        selection = load_selector(model).select(asked)
        assert selection.model == load_model(model).name and not is_untried(selection)
        assert chooser(model=model).would_run(asked) and not chooser().would_run(asked)
    assert selection.best.config in set(table["config"]) and selection.predicted_cublas_us is None
    assert not chooser(model=model).would_run(request(64, 1536, 2048, **MIXTURE, epilogue="swiglu"))
    with pytest.raises(GemmpickError, match="was trained on"):
        require_unseen(problems[:1], load_model(model))


def test_tuning_and_experiments_need_no_cublas(tmp_path):
    asked, runner = request(64, 1536, 2048, top_k=3, **MIXTURE), ScriptedRunner(NO_CUBLAS)
    with Registry(tmp_path / "tuned.db", create=True) as registry:
        tune(load_selector(), asked, registry, runner, 0, lambda *_: None)
    assert load_selector(None, tmp_path / "tuned.db").select(asked).best.source == "measured"

    methods = standard_methods([load_selector()], [asked.problem], H100_SXM, Options(), False, False)
    experiment = Experiment(tmp_path / "experiment")
    experiment.write_proposals(tabulate(methods, [asked.problem]), gpu="h100-sxm", budget=1, models=["none"])
    assert run_experiment(experiment, [runner], BuildCache(), Settings(), lambda *_: None, lambda *_: None)
    summary = summarise(score(experiment))
    assert CUBLAS not in methods and (summary["speedups"], summary["methods"]["mlp"]["right"]) == ({}, 1)
    write_report([score(experiment)], tmp_path / "report.html")
    assert "nan" not in (tmp_path / "report.html").read_text().split()
