"""`accelerate` against stock PyTorch on whole models, in bf16 on an SM90 GPU. It needs the `bench` extra.

Every side has the same weights, the same `torch.compile(fullgraph=True)` of each layer, and one CUDA graph
of the whole step. The cases build their kernels and compile in parallel, and are then timed one by one.
Errors are root mean squares against an eager fp32 run, relative to that run's.
"""

import copy
import json
import signal
from functools import cache, partial

from torch_timing import capture, interleaved_us, locked, make_parser, run_children

CASES = ("smollm2-b1", "smollm2-b16", "qwen3-b1", "qwen3-b16", "bert", "llama-prefill")


def eager(region):
    return region


def products_by_runner(case, dry_run):
    """Replays of the linear layers alone: those that our kernels run, and those that are left to torch."""
    import torch

    from gemmpick import runtime

    layers, groups = [layer for layer in case.modules() if isinstance(layer, torch.nn.Linear)], {}
    calls = []
    hooks = [layer.register_forward_pre_hook(lambda *call: calls.append(call)) for layer in layers]
    case(eager)
    for hook in hooks:
        hook.remove()
    for layer, inputs in calls:
        runtime.reset_counts()
        layer(*inputs)
        groups.setdefault("ours" if runtime.counts().launched else "torch", []).append(
            partial(layer, *inputs)
        )
    return {
        runner: (*capture(lambda group=group: [call() for call in group], dry_run), group)
        for runner, group in groups.items()
    }


def prepare_sides(name, options):
    """For each side: its replay, its output, its counts, and its products. Also the fp32 output."""
    import torch
    from torch_cases import make_case

    from gemmpick import runtime

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    with torch.device("cpu" if options.dry_run else "cuda"):
        case = make_case(name, options.dry_run).eval().bfloat16()
    expected = copy.deepcopy(case).float()(eager)
    backend = "aot_eager" if options.dry_run else "inductor"
    compiled = cache(partial(torch.compile, fullgraph=True, dynamic=False, backend=backend))
    step = partial(compiled(case.forward), eager) if options.whole_model else partial(case, compiled)
    sides = {}
    for side, switch in {
        "stock": runtime.restore,
        "accelerated": runtime.accelerate,
        "constant_b": partial(runtime.accelerate, constant_b=True),
    }.items():
        switch(case)
        replay, output = capture(step, options.dry_run)
        runtime.reset_counts()
        step()
        counts = runtime.counts()
        products = {} if side == "stock" else products_by_runner(case, options.dry_run)
        sides[side] = replay, output, counts, products
    if not options.dry_run:
        torch.cuda.synchronize()
    return case, sides, expected


def measure(name, options):
    with locked(options.lock, shared=True):
        signal.alarm(options.limit)  # a case that hangs must not keep the others from their timing
        _case, sides, expected = prepare_sides(name, options)  # the graphs read the case's memory
        signal.alarm(0)
    with locked(options.lock):
        us = interleaved_us({side: replay for side, (replay, *_) in sides.items()}, options.dry_run)
        for side, (_, output, counts, products) in sides.items():
            error = ((output.float() - expected).norm() / expected.norm()).item()
            row = {"case": name, "side": side, "us": round(us[side], 1), "error": float(f"{error:.3g}")}
            if products:
                replays = {runner: replay for runner, (replay, *_) in products.items()}
                gemm_us = interleaved_us(replays, options.dry_run, rounds=3)
                row |= {
                    "speedup": round(us["stock"] / us[side], 3),
                    "our_share_of_gemm_time": round(gemm_us.get("ours", 0) / sum(gemm_us.values()), 3),
                    **counts._asdict(),
                }
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--whole-model", action="store_true", help="compile the step as one region; slow")
    parser.add_argument("--limit", type=int, default=900, help="seconds that a case may take to prepare")
    options = parser.parse_args()
    if options.child:
        measure(options.child, options)
    else:
        # The cases already fill the cores, and pools of compilers would only add their start-up.
        one_core = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        run_children(dict.fromkeys(options.cases, one_core))
