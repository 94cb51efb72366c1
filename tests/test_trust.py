"""What holds of a pick and its predictions on any sizes, in any family, on any GPU."""

from dataclasses import asdict, replace
from math import inf

import numpy as np
import pytest

import gemmpick
from gemmpick.api import load_selector
from gemmpick.eval.scout_loss import any_requests, scout_losses
from gemmpick.gemm.errors import InputError
from gemmpick.gemm.gpu import GPUS, H100_SXM
from gemmpick.gemm.problem import make_problem
from gemmpick.gemm.request import Options, Request
from gemmpick.model.features.candidates import Candidates
from gemmpick.model.features.sizes import sizes_of
from gemmpick.model.picking.routes import Router
from gemmpick.model.sizing import problem_in, rounded_up
from gemmpick.model.store import shipped_model

SETTINGS = [setting for setting in shipped_model().catalogues if setting.gpu == "h100-sxm"]
ANYWHERE = any_requests(600, seed=1, settings=24)


def named(setting):
    return setting.family.name


@pytest.fixture(scope="module")
def selections():
    answers = zip(ANYWHERE, load_selector().select_many(ANYWHERE), strict=True)
    return [(request, each) for request, each in answers if not isinstance(each, InputError)]


@pytest.mark.parametrize("setting", SETTINGS, ids=named)
def test_the_scout_loses_no_much_faster_kernel_in_a_measured_family(setting):
    family, requests = setting.family, []
    for m, n, k in (2 ** np.random.default_rng(2).uniform(0, 17, (120, 3))).astype(int).tolist():
        problem = problem_in(family, m, *rounded_up(family, n + -n % 16, k + -k % 16), 7)
        requests.append(Request(problem, H100_SXM, Options()))
    losses = scout_losses(load_selector(), requests)
    assert len(losses) == len(requests)
    assert [loss for loss in losses if loss.back_to_back > 1.1] == []


def test_the_scout_loses_no_much_faster_kernel_anywhere_else():
    losses = scout_losses(load_selector(), ANYWHERE)
    assert len(losses) > 0.9 * len(ANYWHERE)
    assert [loss for loss in losses if loss.back_to_back > 1.1] == []


def test_the_ranker_sees_both_a_kernel_that_copies_a_and_one_that_reads_it_in_place():
    problems = [make_problem(56954, 440, 1032, layout="NT", epilogue="residual")]
    problems += [make_problem(1, n, 8, layout="NT") for n in (24, 408, 1120)]
    losses = scout_losses(load_selector(), [Request(each, H100_SXM, Options()) for each in problems])
    assert max(loss.back_to_back for loss in losses) <= 1.1


def test_no_prediction_passes_the_roof_that_explain_draws(selections):
    for request, selection in selections[::4]:
        gpu = {"gpu": request.gpu.part, "sm_count": request.gpu.sm_count}
        roof = gemmpick.explain(**asdict(request.problem), **gpu).roofline
        least_us = max(roof.flops / roof.peak_flops_per_us, roof.least_bytes / roof.dram_bytes_per_us)
        assert (
            min(selection.best.predicted_us, selection.predicted_cublas_us or inf) >= 0.995 * least_us - 0.001
        )


def test_a_kernel_that_reads_half_lines_needs_multicast_to_be_predicted_fast():
    """On an H100 they take 728 and 565 µs."""
    kernel = {"backend": "cuda", "tile_m": 128, "tile_n": 224, "tile_k": 64, "stages": 4, "swap_ab": True}
    kernel |= {"schedule": "cooperative", "epilogue_schedule": "tma", "stream_k": True}
    ranked = gemmpick.rank(10240, 2560, 8192, [kernel, kernel | {"cluster_m": 2}], layout="NT").ranked
    assert [each.index for each in ranked] == [1, 0]
    assert [each.predicted_us for each in ranked] == pytest.approx([565, 728], rel=0.12)


def test_no_pick_spills(selections):
    for _, selection in selections:
        assert not Candidates([selection.best.config]).spill(selection.problem.family).any()


@pytest.mark.parametrize("gpu", ["h100-sxm", "h200"])
@pytest.mark.parametrize("layout", ["TN", "TT", "NT"])
@pytest.mark.parametrize("sizes", [(16384,) * 3, (32768, 57344, 8192), (2**17,) * 3, (8192, 8192, 2**20)])
def test_past_the_data_both_sides_run_at_the_sustained_rate(sizes, layout, gpu):
    selection = gemmpick.select(*sizes, layout=layout, gpu=gpu)
    for us in selection.best.predicted_us, selection.predicted_cublas_us:
        assert 600e6 < 2 * np.prod(sizes, dtype=float) / us < 820e6
    assert 0.9 < selection.predicted_cublas_us / selection.best.predicted_us < 1.12


@pytest.mark.parametrize("gpu", GPUS)
def test_a_huge_read_runs_near_the_bandwidth_of_every_gpu(gpu):
    selection = gemmpick.select(8, 2**19, 2**15, gpu=gpu)
    for us in selection.best.predicted_us, selection.predicted_cublas_us:
        assert 0.75 < selection.problem.operand_bytes / us / GPUS[gpu].dram_bytes_per_us < 1.13


def test_a_bias_is_not_predicted_to_save_time():
    plain, biased = (gemmpick.select(3000, 9216, 3072, epilogue=each).best for each in ("none", "bias"))
    assert biased.predicted_us > 0.97 * plain.predicted_us


@pytest.mark.parametrize("top_k", [1, 40])
def test_many_selections_are_those_of_single_requests(top_k):
    requests = [replace(each, options=replace(each.options, top_k=top_k)) for each in ANYWHERE[::top_k]]
    for request, answer in zip(requests, load_selector().select_many(requests), strict=True):
        try:
            assert load_selector().select(request) == answer
        except InputError as error:
            assert str(error) == str(answer)


def test_select_many_takes_flat_requests_and_names_a_bad_one():
    flat = [{"m": m, "n": 4096, "k": 1024} for m in range(1, 300)] + [
        {"M": 8, "N": 16, "K": 32, "dtype": "fp8"}
    ]
    assert gemmpick.select_many(iter(flat)) == [gemmpick.select(*each.values()) for each in flat]
    assert gemmpick.select_many([]) == []
    for bad, field in (
        ({"m": 0, "n": 8, "k": 8}, "M"),
        ({"m": 8, "n": 16, "k": 9, "b_dtype": "int4"}, "K"),
        (7, "requests"),
    ):
        with pytest.raises(InputError, match=rf"(?i)^{field}: .*index 1"):
            gemmpick.select_many([flat[0], bad])


def test_a_remembered_route_is_the_one_that_would_be_found(selections):
    selector = load_selector()
    fresh = Router(selector.sources)
    for request, _ in selections:
        remembered, found = selector.route(request, sizes_of(request.problem)), fresh._find(request)
        assert remembered.shortlist.kind == found.shortlist.kind
        assert remembered.shortlist.source.setting == found.shortlist.source.setting
        assert remembered.fit.tolist() == found.fit.tolist()


@pytest.mark.parametrize("layout", ["NN", "NT"])
@pytest.mark.parametrize("m", [7, 13, 27, 53, 101, 203, 405])
def test_every_range_of_an_odd_m_has_a_kernel_that_copies_a_and_splits_a_long_k(layout, m):
    assert gemmpick.select(m, 128, 16384, layout=layout, backends=["cuda"]).best.config.split_k > 1
