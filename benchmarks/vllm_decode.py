"""A decode step in vLLM with the plug-in on, against the same engine without it.

It needs `vllm==0.26.0`, gemmpick installed beside it, and an SM90 GPU. Two engines start side by side, with
random weights, `torch.compile` and CUDA graphs, and then take turns. Each sequence has a prompt of its own.
Copies of this script for other models may run at the same time, as far as memory allows. A pair of engines
needs about 36 GiB for qwen2.5-7b or qwen3-30b-a3b, 25 for qwen3-8b-fp8, and 21 for the others.

A step is the time of a longer generation less that of a shorter one, over the extra tokens. It includes
attention and sampling. By the wall clock it also includes scheduling. The GPU's time is that in which a
kernel runs, with the short gaps between kernels but without the waits for the host.
"""

import json
import os
import time
from collections import Counter
from functools import partial
from itertools import product
from math import ceil
from multiprocessing import get_context
from pathlib import Path
from random import Random
from statistics import geometric_mean
from tempfile import gettempdir
from unittest.mock import patch

from torch_timing import SIDES, add_runtime_options, interleaved, locked, make_parser


def _model(kind, architecture, *sizes, **others):
    names = (
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "num_hidden_layers",
    )
    shared = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 2048}
    named = {"model_type": kind, "architectures": [f"{architecture}ForCausalLM"]}
    return named | dict(zip(names, sizes, strict=True)) | shared | others


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
_GROUPS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
# With random weights, vLLM runs a GPTQ configuration unquantised.
_INT4 = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
_INT4 |= {"config_groups": {"group_0": {"targets": ["Linear"], "weights": _GROUPS}}}
_QWEN3 = _model("qwen3", "Qwen3", 4096, 12288, 32, 8, 36)
_MIXTURE = _model("qwen3_moe", "Qwen3Moe", 2048, 6144, 32, 4, 12)  # a quarter of its layers
_MIXTURE |= {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# As in the real checkpoint. In fp8, a router's random weights round to zero, and all tokens go the same way.
_ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(_MIXTURE["num_hidden_layers"])]
MODELS = {
    "qwen2.5-7b": _model("qwen2", "Qwen2", 3584, 18944, 28, 4, 28, vocab_size=152064),
    "qwen3-8b-fp8": _QWEN3 | {"quantization_config": _FP8},
    "qwen3-8b-int4": _QWEN3 | {"quantization_config": _INT4},
    "qwen3-30b-a3b": _MIXTURE,
    "qwen3-30b-a3b-fp8": _MIXTURE | {"quantization_config": _FP8 | {"modules_to_not_convert": _ROUTERS}},
}
BATCHES, PROMPT_TOKENS, FIRST_STEPS, TIMED_STEPS, PROFILED_STEPS = (1, 16, 64), 64, 8, 64, 24
_LONGEST_GAP_NS = 5000  # between the kernels of a graph; a longer one is a wait for the host
_BLOCK_TOKENS = 16  # of vLLM's KV cache


def kv_cache_bytes(model):
    """With less, vLLM would suspend some sequences of the largest batch, and read their prompts again."""
    blocks = ceil((PROMPT_TOKENS + FIRST_STEPS + TIMED_STEPS) / _BLOCK_TOKENS) + 1  # one to spare
    values = 2 * model["num_hidden_layers"] * model["num_key_value_heads"] * model["head_dim"]  # of a token
    return max(BATCHES) * blocks * _BLOCK_TOKENS * values * 2


def start_engine(options):
    """Without the warm-ups that compile DeepGEMM's kernels for every M, and the sampler's for every feature.

    `serve` warms up all that is timed.
    """
    os.environ.setdefault("VLLM_DEEP_GEMM_WARMUP", "skip")
    from vllm import LLM

    # It would import itself again, in a child, to inspect the model's class.
    in_process = patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    with in_process, patch("vllm.v1.worker.gpu_worker.warmup_kernels"):
        return LLM(
            str(options.folder / options.name),
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            attention_backend=options.attention_backend,
            enable_prefix_caching=False,
            max_num_seqs=max(BATCHES),
            max_num_batched_tokens=max(BATCHES) * PROMPT_TOKENS,
            compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
            # A fixed cache, so that the engines share the GPU.
            gpu_memory_utilization=0.05,
            kv_cache_memory_bytes=kv_cache_bytes(MODELS[options.name]),
        )


def generate_s(engine, batch, tokens):
    from vllm import SamplingParams

    # Equal prompts would all visit the same experts.
    prompts = [
        {"prompt_token_ids": Random(seed).sample(range(100_000), PROMPT_TOKENS)} for seed in range(batch)
    ]
    sampling = SamplingParams(max_tokens=tokens, temperature=0, detokenize=False, ignore_eos=True)
    started = time.perf_counter()
    engine.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - started


def step_us(engine, batch):
    seconds = generate_s(engine, batch, FIRST_STEPS + TIMED_STEPS) - generate_s(engine, batch, FIRST_STEPS)
    return 1e6 * seconds / TIMED_STEPS


def profiled(engine, batch):
    """The name, start and end in ns of all that the GPU ran: for the longer generation, and the shorter."""
    from torch.cuda import synchronize
    from torch.profiler import DeviceType, ProfilerActivity, profile

    for steps in FIRST_STEPS + PROFILED_STEPS, FIRST_STEPS:
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            generate_s(engine, batch, steps)
            synchronize()
        yield [
            (event.name(), event.start_ns(), event.end_ns())
            for event in profiler.profiler.kineto_results.events()
            if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
        ]


def busy_ns(kernels):
    """Kernels that overlap, as dependent launches do, count once."""
    total, reached = 0, float("-inf")
    for _, start, end in sorted(kernels, key=lambda kernel: kernel[1]):
        total += max(end - (start if start - reached > _LONGEST_GAP_NS else reached), 0)
        reached = max(reached, end)
    return total


def gpu_step_us(engine, batch):
    longer, shorter = map(busy_ns, profiled(engine, batch))
    return (longer - shorter) / 1000 / PROFILED_STEPS


def kernels_us(engine, batch):
    """The costliest kernels of a step. Dependent launches overlap, and count twice here."""
    totals = Counter()
    for kernels, sign in zip(profiled(engine, batch), (1, -1), strict=True):
        for name, start, end in kernels:
            totals[name[:80]] += sign * (end - start)
    return {name: round(ns / 1000 / PROFILED_STEPS) for name, ns in totals.most_common(12)}


def serve(side, options, pipe):
    """Says how it started, and then takes each measurement that it is asked for."""
    os.environ.update(
        GEMMPICK_ENABLE=str(int(side == "gemmpick")),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",  # so that this process can see the engine's counts
        VLLM_CACHE_ROOT=str(options.folder / options.name / side),
    )
    from torch.cuda import memory_reserved

    from gemmpick import runtime

    runtime.configure(min_gain=options.min_gain, model=options.model, wait=True)
    started = time.perf_counter()
    engine = start_engine(options)
    start_s = round(time.perf_counter() - started)
    assert runtime.is_enabled() == (side == "gemmpick"), (
        "vLLM did not load the plug-in: see `gemmpick doctor`"
    )
    for _ in range(2):
        for batch in BATCHES:
            generate_s(engine, batch, FIRST_STEPS)
        runtime.wait_for_builds()
    top_k = MODELS[options.name].get("num_experts_per_tok", 1)
    ran_on = {
        str(problem): kernel or reason
        for problem, kernel, reason, *_ in runtime.usage()
        if problem and problem.m / (top_k if problem.experts > 1 else 1) in BATCHES
    }
    held_gib = round(memory_reserved() / 2**30, 1)
    pipe.send({"model": options.name, "side": side, "start_s": start_s, "gib": held_gib, "ran_on": ran_on})
    while True:
        measure, batch = pipe.recv()
        pipe.send(measure(engine, batch))


def ask(pipes, measure, batch, side):
    pipes[side].send((measure, batch))
    return pipes[side].recv()


def compare(pipes, options):
    def report(**fields):
        print(json.dumps({"model": options.name, **fields}), flush=True)

    for clock, measure in {"wall": step_us, "gpu": gpu_step_us}.items():
        speedups = []
        for batch in BATCHES:
            timed = interleaved(partial(ask, pipes, measure, batch), options.rounds)
            speedups.append(timed.speedup["speedup"])
            report(clock=clock, batch=batch, stock_us=round(timed.stock), **timed.speedup)
        report(clock=clock, mean_speedup=round(geometric_mean(speedups), 4))
    for batch, side in product(BATCHES, SIDES) if options.profile else ():
        report(batch=batch, side=side, kernels_us=ask(pipes, kernels_us, batch, side))


def main(options):
    (options.folder / options.name).mkdir(parents=True, exist_ok=True)
    (options.folder / options.name / "config.json").write_text(json.dumps(MODELS[options.name]))
    context, pipes, engines = get_context("spawn"), {}, []
    try:
        with locked(options.lock, shared=True):
            for side in SIDES:
                pipes[side], theirs = context.Pipe()
                engines.append(context.Process(target=serve, args=(side, options, theirs)))
                engines[-1].start()
                theirs.close()  # so that an engine's death ends the wait for it
            for pipe in pipes.values():
                print(json.dumps(pipe.recv()), flush=True)
        with locked(options.lock):
            compare(pipes, options)
    finally:
        for engine in engines:
            engine.kill()


if __name__ == "__main__":
    parser = make_parser(__doc__, dry_run=False)
    parser.add_argument("name", nargs="?", choices=MODELS, default="qwen2.5-7b")
    parser.add_argument("--rounds", type=int, default=4)
    add_runtime_options(parser)
    parser.add_argument("--attention-backend", help="such as TRITON_ATTN; by default, vLLM's choice")
    parser.add_argument("--profile", action="store_true", help="add the GPU's time for the costliest kernels")
    folder = Path(gettempdir()) / "gemmpick-vllm-decode"
    parser.add_argument("--folder", type=Path, default=folder, help="for the model and vLLM's compile caches")
    main(parser.parse_args())
