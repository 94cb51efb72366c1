"""`runtime.linear` against Inductor's max-autotune, in bf16 on an SM90 GPU: the first result, and speed.

Each problem gets a new process with empty caches, and has the machine to itself while either side compiles.
Each side's imports are timed apart. Both kernels are timed in CUDA graphs over the same rotating buffers,
back to back and with a small kernel between launches, whose time is included.
"""

import json
import time
from importlib import import_module
from tempfile import TemporaryDirectory

from torch_timing import capture, interleaved_us, locked, make_parser, run_children

PROBLEMS = ("16x4096x4096", "128x6144x4096", "512x3072x768", "1024x2112x7168", "4096x4096x4096")
CACHES = ("GEMMPICK_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
ROTATED_BYTES, MIN_SLOTS = 256 * 2**20, 4  # several times the L2


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def kernel_us(sides, slots, dry_run):
    spacer = slots[0][0].new_zeros(256)

    def sweep(function, spaced):
        outputs = []
        for operands in slots:
            outputs.append(function(*operands))
            if spaced:
                spacer.add_(1)
        return outputs

    graphs = {
        (side, style): capture(lambda f=function, spaced=style == "spaced": sweep(f, spaced), dry_run)
        for side, function in sides.items()
        for style in ("back_to_back", "spaced")
    }
    us = interleaved_us({key: replay for key, (replay, _) in graphs.items()}, dry_run, rounds=9, repeats=3)
    return {key: value / len(slots) for key, value in us.items()}, graphs


def measure(problem, options):
    m, n, k = (16, 32, 64) if options.dry_run else map(int, problem.split("x"))
    with locked(options.lock, shared=True):
        import torch

        count = MIN_SLOTS if options.dry_run else max(ROTATED_BYTES // (2 * k * (m + n)), MIN_SLOTS)
        where = {"device": "cpu" if options.dry_run else "cuda", "dtype": torch.bfloat16}
        slots = [(torch.randn(m, k, **where), torch.randn(n, k, **where)) for _ in range(count)]
        expected = slots[0][0].float() @ slots[0][1].float().T
        torch.nn.functional.linear(*slots[0]).cpu()  # neither side pays for cuBLAS's start
        modules = {"ours": "gemmpick.runtime", "inductor": "torch._inductor.compile_fx"}
        import_s = {side: seconds(lambda name=name: import_module(name)) for side, name in modules.items()}
    from gemmpick import runtime

    how = {"backend": "aot_eager"} if options.dry_run else {"mode": "max-autotune-no-cudagraphs"}
    with locked(options.lock), torch.no_grad():
        compiled = torch.compile(lambda x, w: torch.nn.functional.linear(x, w), dynamic=False, **how)
        sides = {"ours": runtime.linear, "inductor": compiled}
        first_s = {side: seconds(lambda f=f: f(*slots[0])[0, 0].item()) for side, f in sides.items()}
        row = {"problem": problem, **runtime.counts()._asdict()}
        us, graphs = kernel_us(sides, slots, options.dry_run)
        for side in sides:
            error = (graphs[side, "back_to_back"][1][0].float() - expected).norm() / expected.norm()
            row[side] = {
                "import_s": round(import_s[side], 2),
                "first_result_s": round(first_s[side], 2),
                "back_to_back_us": round(us[side, "back_to_back"], 2),
                "spaced_us": round(us[side, "spaced"], 2),
                "error": float(f"{error.item():.3g}"),
            }
    total_s = {side: first_s[side] + import_s[side] for side in sides}
    ratios = {"sooner": first_s, "sooner_with_imports": total_s} | {
        f"speedup_{style}": {side: us[side, style] for side in sides} for style in ("back_to_back", "spaced")
    }
    row |= {name: round(times["inductor"] / times["ours"], 3) for name, times in ratios.items()}
    print(json.dumps(row), flush=True)


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--problems", nargs="+", default=PROBLEMS, metavar="MxNxK")
    options = parser.parse_args()
    if options.child:
        measure(options.child, options)
    else:
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            run_children(
                {
                    problem: {"CUDA_CACHE_DISABLE": "1"}
                    | {name: f"{folder}/{problem}/{name}" for name in CACHES}
                    for problem in options.problems
                }
            )
