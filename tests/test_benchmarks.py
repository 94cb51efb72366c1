"""The race against the peers, as far as a CPU takes it. Times in this file are made-up inputs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from random import Random
from time import sleep

import pytest
from helpers import ROOT

pytest.importorskip("torch")

import peer_contest
import peer_race
from peer_operands import Form
from peer_suites import SUITES, Case, cases
from peer_summary import OK, OURS, Row, append_rows, read_rows, summary
from runtime_host import fresh, gpu  # noqa: F401
from turns import Turns
from vllm_decode import busy_ns

from gemmpick.planning.shape_files import read_problems


@pytest.mark.parametrize(
    ("suite", "file"),
    [("dense_int4", "dense"), ("grouped_fp8", "experts/grouped"), ("grouped_mxfp4", "experts/gpt_oss")],
)
def test_the_race_has_the_sizes_that_training_holds_out(suite, file):
    def sizes(problems):
        return {(each.m, each.n, each.k, each.experts) for each in problems}

    listed = read_problems(ROOT / f"datasets/suites/{file}.csv")
    assert sizes(case.problem() for case in cases(suite)) == sizes(listed)


def small(suite):
    return cases(suite)[-1]._replace(tokens=5, n=256, k=256)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("suite", SUITES)
def test_our_side_runs_on_our_kernels_and_is_right(suite):
    contest = peer_contest.Contest(small(suite), announce=print)
    contest.enter(left_out=peer_contest.PEERS[suite])
    contest.capture()
    contest.time()
    (row,) = contest.rows.values()
    assert (row.contender, row.status) == (OURS, OK) and row.note.startswith("cuda_"), row


def test_one_wrong_row_a_refusal_and_a_fallback_are_each_reported(monkeypatch):
    def forms(o):
        def product(x, weight, spoilt):
            gate, up = (x @ weight.T).chunk(2, dim=-1)
            up[:spoilt] *= 1.05
            return gate * gate.sigmoid() * up

        for name, spoilt in ("right", 0), ("spoilt", 1):
            yield name, partial(Form, partial(product, o.x, o.weights.values, spoilt))
        yield "refused", lambda: 1 / 0

    monkeypatch.setitem(peer_contest.PEERS, "swiglu_bf16", {"mine": forms})
    contest = peer_contest.Contest(small("swiglu_bf16")._replace(tokens=200), announce=print)
    contest.enter(left_out=())
    assert [row.status for row in contest.rows.values()] == [OK, "wrong", "failed", OK]
    assert "| gemmpick | left to torch | 1 |" in summary(contest.rows.values())


def test_the_summary_takes_each_style_s_fastest_right_peer_and_lists_every_loss(tmp_path):
    won, lost, failed = cases("dense_int4")[:3]
    rows = [
        Row(*won, OURS, "", OK, 10, 10, 0.003),
        Row(*won, "marlin", "", OK, 40, 20, 0.002),
        Row(*won, "humming", "", "wrong", 1, 1, 0.5),
        Row(*lost, OURS, "", OK, 10, 10, 0.002),
        Row(*lost, "marlin", "", OK, 10, 12, 0.002),
        Row(*lost, "machete", "wide", OK, 11, 5, 0.002),
        Row(*failed, OURS, "", "crashed", note="it stalled"),
        Row(*failed, "marlin", "", OK, 10, 10, 0.002),
    ]
    append_rows(tmp_path / "a.csv", rows[:3])
    append_rows(tmp_path / "a.csv", rows[3:])
    text = summary(read_rows(tmp_path / "a.csv"))
    assert "| dense_int4 | 2 of 36 | 2.000×, 1.000× | 2.000×, 1.000× |  | 1.000×, 0.500× |" in text
    assert f"| {lost} | 1.000×, 0.500× | 10.00 | marlin | machete (wide) |" in text
    assert f"| {won} | 4" not in text and f"| gemmpick | crashed | 1 | {failed} | it stalled |" in text
    assert "our error is 1.22× Marlin's, and at most 1.50×" in text


def test_a_crash_leaves_its_contender_out_and_a_second_run_resumes(tmp_path, monkeypatch, capsys):
    ran, limit = [], 2

    class Worker:
        def __init__(self, *_):
            pass

        def prepare(self, case: Case, left_out):
            if len(ran) == limit:
                raise TimeoutError
            if case.tokens == 16 and "bad" not in left_out:
                raise peer_race.Crash("bad", "its process died")
            ran.append((case.tokens, left_out))
            self.case = case

        def finish(self):
            return [Row(*self.case, OURS, "", OK)]

        def stop(self):
            pass

    monkeypatch.setattr(peer_race, "Worker", Worker)
    files = ["--out", str(tmp_path / "a.csv"), "--lock", str(tmp_path / "lock")]
    options = peer_race.parse_options(["time", "--suites", "swiglu_bf16", "--jobs", "1", *files])
    peer_race.main(options)
    assert "problems left: 1" in capsys.readouterr().out
    limit = 9
    peer_race.main(options)
    assert sorted(ran) == [(16, {"bad"}), (512, set()), (4096, set())]


def test_a_timing_has_the_gpu_to_itself_even_when_others_fail():
    turns, busy, timed = Turns(), set(), []

    def use(index, is_timing):
        random = Random(2 * index + is_timing)
        busy.add(index)
        before = set(busy)
        sleep(random.random() / 500)
        if is_timing:
            timed.append(before | busy == {index})
        busy.remove(index)
        if random.random() < 0.2:
            raise TimeoutError

    def work(index):
        with suppress(TimeoutError):
            turns.take(partial(use, index, False), partial(use, index, True))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(200)))
    assert len(timed) > 140 and all(timed)


def test_the_gpu_s_time_counts_overlaps_once_and_no_wait_for_the_host():
    kernels = [
        ("c", 90_000, 91_000),
        ("a", 0, 4000),
        ("inside", 500, 900),
        ("b", 3000, 6000),
        ("gap", 7000, 8000),
    ]
    assert busy_ns(kernels) == 8000 + 1000
