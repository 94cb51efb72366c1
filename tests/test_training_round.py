"""The plans of benchmarks/training_round.py."""

import numpy as np
from gaps import CONTENDERS, gap_plan

from gemmpick.api import load_selector
from gemmpick.gemm.gpu import H100_SXM
from gemmpick.gemm.problem import make_problem
from gemmpick.planning.exploring import Explorer
from gemmpick.planning.shapes import training_problems


def test_a_gap_is_timed_on_a_new_kernel_beside_known_ones():
    selector, family = load_selector(), make_problem(64, 64, 64, dtype="fp32", layout="TT").family
    plan = gap_plan(selector, "cuda", training_problems(family, 40, 0), 6, np.random.default_rng(0))
    known = {config.kernel for config in selector.sources.nearest(H100_SXM, family).catalogue.configs}
    assert 1 <= len(plan) <= 6
    for configs in plan.values():
        assert len(configs) == CONTENDERS
        assert {config.kernel in known for config in configs} == {True, False}


def test_cut_waves_are_explored_though_the_first_problem_has_too_many_to_cut():
    problems = [make_problem(65536, 8192, 512), make_problem(768, 512, 16384)]
    explorer = Explorer(load_selector(), H100_SXM, "cuda", problems, {"cuts_last_wave": 1})
    plan = explorer.plan(3, 2, np.random.default_rng(0))
    assert all(config.stream_k for config in plan[problems[1]])
