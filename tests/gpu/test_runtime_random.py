"""Random problems over all fields. GEMMPICK_RANDOM_PROBLEMS sets how many, and the full check has 5000."""

import json
import os
from dataclasses import asdict

import pytest

torch = pytest.importorskip("torch")

from helpers import gemmpick_command  # noqa: E402
from random_problems import check_kinds, drawn_kinds  # noqa: E402

from gemmpick import runtime  # noqa: E402
from gemmpick.backends import FASTEST_BACKEND  # noqa: E402
from gemmpick.runtime import devices  # noqa: E402

pytestmark = pytest.mark.gpu
ANY_LOSS = 1e6  # so that a kind's built kernels serve all its problems
TOTAL = int(os.environ.get("GEMMPICK_RANDOM_PROBLEMS", 240))
PARTS = max(TOTAL // 320, 1)  # which `pytest -n` can run side by side


@pytest.mark.parametrize("part", range(PARTS))
def test_random_problems_are_right(tmp_path, part):
    kinds = list(drawn_kinds(TOTAL))[part::PARTS]
    ends = (choose(kind, key=lambda problem: problem.m) for kind in kinds for choose in (min, max))
    (file := tmp_path / "ends.jsonl").write_text("".join(json.dumps(asdict(each)) + "\n" for each in ends))
    options = "--gpu", devices.gpu_of(torch.device("cuda", 0)).name, "--backends", FASTEST_BACKEND
    gemmpick_command("build", file, *options, "--max-loss", 0)
    try:
        runtime.configure(min_gain=0, wait=True, max_loss=ANY_LOSS, backends=[FASTEST_BACKEND])
        print(check_kinds(kinds, "cuda"))
    finally:
        runtime.configure()
