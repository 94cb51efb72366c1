"""From an empty build cache to the first result of a `cuda` pick, on an SM90 GPU.

Each problem gets a new process, which already has torch and its operands, as a user's program would. The
time covers importing gemmpick, the pick, loading NVRTC, compiling, loading the kernel and running it.
"""

import os
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

PROBLEMS = [(16, 4096, 4096), (512, 3072, 768), (4096, 4096, 4096)]


def first_result(m, n, k):
    import torch

    a, b, d = (torch.randn(size, device="cuda", dtype=torch.bfloat16) for size in [(m, k), (n, k), (m, n)])
    torch.cuda.synchronize()
    started = time.perf_counter()

    import gemmpick
    from gemmpick.backends import BACKENDS
    from gemmpick.backends.build import build_and_load
    from gemmpick.backends.cache import BuildCache
    from gemmpick.backends.launch import make_call, run

    selection = gemmpick.select(m, n, k, backends=["cuda"])
    config, problem = selection.best.config, selection.problem
    kernel = build_and_load(BACKENDS["cuda"], config, problem.family, BuildCache())
    run(kernel, make_call(problem, config.launch_arguments, a=a.data_ptr(), b=b.data_ptr(), d=d.data_ptr()))
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    torch.testing.assert_close(d, a @ b.T, rtol=0.02, atol=0.02 * k**0.5)
    print(f"{problem}: {seconds:.2f} s, {config.name}")


if __name__ == "__main__":
    if sys.argv[1:]:
        first_result(*map(int, sys.argv[1:]))
    for sizes in () if sys.argv[1:] else PROBLEMS:
        with TemporaryDirectory() as folder:
            cold = os.environ | {"GEMMPICK_CACHE": folder, "CUDA_CACHE_DISABLE": "1"}
            subprocess.run([sys.executable, __file__, *map(str, sizes)], env=cold, check=True)
