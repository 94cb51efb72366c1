"""Records a real TunableOp file and a real cuBLASLt log of known products, on an SM90 GPU.

Usage: record_logs.py FOLDER. It writes tunableop_untuned0.csv, tunableop_results0.csv and cublaslt.log, and
ran.json, which has each product in gemmpick's terms and any error that torch raised for it.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

# No two products share an M, so that a line shows which one it came from.
PRODUCTS = {
    "linear": {"m": 48, "n": 6144, "k": 2048, "count": 3},
    "TT": {"m": 96, "n": 768, "k": 320, "layout": "TT"},
    "NN": {"m": 112, "n": 640, "k": 384, "layout": "NN"},
    "NT": {"m": 144, "n": 896, "k": 448, "layout": "NT"},
    "bias": {"m": 40, "n": 1536, "k": 512, "epilogue": "bias", "count": 2},
    "residual": {"m": 56, "n": 1152, "k": 576, "epilogue": "residual"},
    "batched": {"m": 72, "n": 256, "k": 128, "batch": 6},
    "fp16": {"m": 80, "n": 1280, "k": 704, "dtype": "fp16", "layout": "TT"},
    "fp32": {"m": 88, "n": 512, "k": 192, "dtype": "fp32"},
    "fp8 with tensor scales": {"m": 16, "n": 1024, "k": 512, "dtype": "fp8_e4m3", "scaling": "tensor"},
    "fp8 with row scales": {"m": 32, "n": 2048, "k": 768, "dtype": "fp8_e4m3", "scaling": "row"},
    "fp8 with fast sums": {"m": 160, "n": 1792, "k": 256, "dtype": "fp8_e4m3", "fast_accum": True},
    "fp8 with bias": {"m": 176, "n": 384, "k": 640, "dtype": "fp8_e4m3", "epilogue": "bias"},
    "padded": {"m": 104, "n": 832, "k": 256, "lda": 320, "ldb": 384, "ldd": 960},
}
TUNABLE = "PYTORCH_TUNABLEOP_"
RECORDINGS = {
    "tunableop_untuned0.csv": {
        f"{TUNABLE}ENABLED": "1",
        f"{TUNABLE}TUNING": "0",
        f"{TUNABLE}RECORD_UNTUNED": "1",
    },
    "tunableop_results0.csv": {
        f"{TUNABLE}ENABLED": "1",
        f"{TUNABLE}TUNING": "1",
        f"{TUNABLE}MAX_TUNING_ITERATIONS": "1",
        f"{TUNABLE}ROTATING_BUFFER_SIZE": "0",
    },
    "cublaslt.log": {"CUBLASLT_LOG_LEVEL": "2", "CUBLASLT_LOG_FILE": "cublaslt.log"},
}
TIMEOUT_S = 90


def multiply(product, device):
    import torch

    m, n, k, layout = product["m"], product["n"], product["k"], product.get("layout", "TN")
    types = {
        "bf16": torch.bfloat16,
        "fp16": torch.float16,
        "fp32": torch.float32,
        "fp8_e4m3": torch.float8_e4m3fn,
    }
    dtype, epilogue = types[product.get("dtype", "bf16")], product.get("epilogue")
    fp8 = dtype == torch.float8_e4m3fn
    out_dtype = torch.bfloat16 if fp8 else dtype
    batch = (product["batch"],) if "batch" in product else ()

    def matrix(rows, columns, order, pitch=None, dtype=dtype):
        lines, width = (rows, columns) if order == "T" else (columns, rows)
        stored = torch.randn(*batch, lines, pitch or width, device=device).to(dtype)[..., :width]
        return stored if order == "T" else stored.mT

    a, b = matrix(m, k, layout[0], product.get("lda")), matrix(k, n, layout[1], product.get("ldb"))
    d = matrix(m, n, "T", product.get("ldd"), out_dtype)
    bias = torch.randn(n, device=device, dtype=out_dtype) if epilogue == "bias" else None
    if fp8:
        shapes = [(m, 1), (1, n)] if product.get("scaling") == "row" else [(), ()]
        scales = [torch.ones(shape, device=device) for shape in shapes]
        fast = product.get("fast_accum", False)
        return torch._scaled_mm(a, b, *scales, bias=bias, out_dtype=out_dtype, use_fast_accum=fast)
    if epilogue == "bias":
        return torch.nn.functional.linear(a, b.T, bias)
    if epilogue == "residual":
        return torch.addmm(d, a, b, beta=0.5)
    return torch.bmm(a, b) if batch else torch.mm(a, b, out=d)


def run_products(device):
    import torch

    torch.set_float32_matmul_precision("high")
    errors = {}
    for name, product in PRODUCTS.items():
        try:
            for _ in range(product.get("count", 1)):
                multiply(product, device).sum().item()
        except RuntimeError as error:
            errors[name] = str(error).partition("\n")[0]
    gpu = torch.cuda.get_device_name() if device == "cuda" else device
    return {"torch": torch.__version__, "cuda": torch.version.cuda, "gpu": gpu, "errors": errors}


def record(folder, file, device):
    """The libraries read their settings once, so each recording has a process and a folder of its own."""
    command = [sys.executable, Path(__file__).resolve(), ".", "--device", device, "--child"]
    with TemporaryDirectory() as scratch:
        options = {"cwd": scratch, "env": os.environ | RECORDINGS[file], "timeout": TIMEOUT_S}
        try:
            report = json.loads(subprocess.check_output(command, **options).splitlines()[-1])
        except subprocess.SubprocessError as error:
            report = {"failure": type(error).__name__}
        for written in Path(scratch).iterdir():
            if written.name == file or written.name not in RECORDINGS:
                shutil.copy(written, folder)
    lines = len((folder / file).read_bytes().splitlines()) if (folder / file).exists() else 0
    return {"environment": RECORDINGS[file], "lines": lines, **report}


def main(folder: Path, device: str = "cuda", child: Annotated[bool, typer.Option(hidden=True)] = False):
    if child:
        return print(json.dumps(run_products(device)))
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        reports = pool.map(lambda file: record(folder, file, device), RECORDINGS)
        files = dict(zip(RECORDINGS, reports, strict=True))
    (folder / "ran.json").write_text(json.dumps({"products": PRODUCTS, "files": files}, indent=2) + "\n")
    for file, report in files.items():
        print(f"{file}: {report['lines']} lines", report.get("failure") or report["errors"] or "")
    if not all(report["lines"] for report in files.values()):
        sys.exit("a file was not recorded")


if __name__ == "__main__":
    typer.run(main)
