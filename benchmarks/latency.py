"""How long a pick takes, beside nvMatmulHeuristics' query in the same run, and the memory that it needs."""

import resource
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import httpx
import numpy as np

import gemmpick
from gemmpick.baselines.nvmmh import MatmulHeuristics
from gemmpick.gemm.gpu import H100_SXM
from gemmpick.gemm.problem import make_problem
from gemmpick.planning.shapes import held_out_shapes

SIZES = [shape[1:] for shape in held_out_shapes(3000, seed=1)]
BLOCK = 50


def elapsed_us(function, *arguments, **options):
    start = time.perf_counter_ns()
    function(*arguments, **options)
    return (time.perf_counter_ns() - start) / 1000


def show(label, times_us):
    print(f"{label:<44}median {median(times_us):10.1f} µs   99% {np.quantile(times_us, 0.99):10.1f} µs")


def in_process():
    heuristics = MatmulHeuristics(H100_SXM)
    ours, theirs = [], []
    # Blocks take turns, so that both see the same machine and each runs with its own data in cache.
    for start in range(0, len(SIZES), BLOCK):
        block = SIZES[start : start + BLOCK]
        ours += [elapsed_us(gemmpick.select, *sizes) for sizes in block]
        theirs += [elapsed_us(heuristics.query, make_problem(*sizes), 1) for sizes in block]
    show("gemmpick.select, not cached", ours[BLOCK:])
    show("nvMatmulHeuristics, first pick", theirs[BLOCK:])
    print(f"{'ratio of the medians':<44}{median(ours[BLOCK:]) / median(theirs[BLOCK:]):17.2f}")
    show("gemmpick.select, cached", [elapsed_us(gemmpick.select, *sizes) for sizes in SIZES[-1000:]])
    full = [elapsed_us(gemmpick.select, *sizes, scope="full") / 1e6 for sizes in SIZES[:21]]
    print(f"scope=full: first {full[0]:.2f} s, median {median(full):.2f} s, worst {max(full):.2f} s")
    print(f"peak memory of this process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:.0f} MB")


def over_http():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "gemmpick.cli", "serve", "--port", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}", transport=httpx.HTTPTransport(retries=7), trust_env=False
    )

    def post(sizes, **fields):
        client.post("/select", json=dict(zip("MNK", sizes, strict=True), **fields)).raise_for_status()

    def peak_mb():
        return int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000

    try:
        client.get("/healthz")
        show("POST /select, not cached, with the client", [elapsed_us(post, sizes) for sizes in SIZES])
        print(f"peak memory of the service: {peak_mb():.0f} MB")
        for sizes in SIZES[:5]:
            post(sizes, scope="full")
        print(f"the same after scope=full: {peak_mb():.0f} MB")
    finally:
        server.terminate()


if __name__ == "__main__":
    in_process()
    over_http()
