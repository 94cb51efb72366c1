"""Host time of a warm eager call against `torch.nn.functional.linear`, on an SM90 GPU.

Each burst is short enough for the launch queue, so that the host never waits for the device.
"""

import json
import time
from statistics import median

import torch
from torch_timing import locked, make_parser

from gemmpick import runtime

CASES = [((16,), 4096, 4096, False), ((1, 1), 576, 576, False), ((8, 128), 768, 768, True)]
BURST, ROUNDS = 100, 21


def burst_us(function, operands):
    if operands[0].is_cuda:
        torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(BURST):
        function(*operands)
    return 1e6 * (time.perf_counter() - started) / BURST


def measure(rows, n, k, has_bias, options):
    device, (n, k) = ("cpu", (8, 8)) if options.dry_run else ("cuda", (n, k))
    shapes = [(*rows, k), (n, k), (n,)][: 2 + has_bias]
    operands = [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    sides = {
        "torch": torch.nn.functional.linear,
        "ours": runtime.linear,
        "operator": torch.ops.gemmpick.linear.default,
    }
    with locked(options.lock):
        for function in sides.values():
            burst_us(function, operands)
        runtime.reset_counts()
        rounds = [[burst_us(function, operands) for function in sides.values()] for _ in range(ROUNDS)]
    us = dict(zip(sides, map(median, zip(*rounds, strict=True)), strict=True))
    row = {"shapes": shapes} | {f"{side}_us": round(value, 2) for side, value in us.items()}
    row |= {"ratio": round(us["ours"] / us["torch"], 2), **runtime.counts()._asdict()}
    print(json.dumps(row), flush=True)


if __name__ == "__main__":
    options = make_parser(__doc__).parse_args()
    runtime.configure(min_gain=0)
    for case in CASES:
        measure(*case, options)
