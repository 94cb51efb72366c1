"""The service under load, with one worker. The load comes from this process, on loopback.

The empty route is a FastAPI app of its own under the same server and logging, without the token check and
the metrics that /select pays for.
"""

import asyncio
import json
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from itertools import islice, repeat
from pathlib import Path
from statistics import median

import numpy as np
import typer
from fastapi import FastAPI, Response

ROUNDS, REQUESTS = 7, 3000
empty = FastAPI()


@empty.post("/select")
async def nothing():
    return Response()


@contextmanager
def server(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            yield process, port
        finally:
            process.terminate()


def distinct_shapes():
    random, seen = np.random.default_rng(0), set()
    while True:
        m, n, k = np.exp(random.uniform(np.log([1, 16, 16]), np.log([8192, 2048, 2048]))).astype(int).tolist()
        if (m, n, k) not in seen:
            seen.add((m, n, k))
            yield {"M": m, "N": 8 * n, "K": 8 * k}


def send(port, requests, connections):
    """Requests a second, and the count of each status."""
    bodies, statuses = iter([json.dumps(request).encode() for request in requests]), Counter()

    async def connection():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for body in bodies:
            writer.write(
                b"POST /select HTTP/1.1\r\nHost: load\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
            statuses[int(head[9:12])] += 1
        writer.close()

    async def together():
        await asyncio.gather(*(connection() for _ in range(connections)))

    started = time.perf_counter()
    asyncio.run(together())
    return statuses.total() / (time.perf_counter() - started), statuses


def resident_mb(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmRSS:")[1].split()[0]) // 1000


def main(shapes: int = 200_000):
    new, same = distinct_shapes(), repeat({"M": 16, "N": 4096, "K": 4096})
    baseline = server("uvicorn", "load:empty", "--app-dir", str(Path(__file__).parent))
    with baseline as (_, empty_port), server("gemmpick.cli", "serve") as (process, port):
        loads = {"empty route": (empty_port, same), "repeated": (port, same), "all new": (port, new)}
        rates = np.array(
            [[send(to, islice(each, REQUESTS), 16)[0] for to, each in loads.values()] for _ in range(ROUNDS)]
        )
        for name, column in zip(loads, rates.T, strict=True):
            print(f"{name:<12}{median(column):7.0f} a second, {median(column / rates[:, 0]):.2f}× the first")
        statuses, memory = Counter(), []
        for _ in range(10):
            statuses += send(port, islice(new, shapes // 10), 64)[1]
            memory.append(resident_mb(process))
        print(f"64 connections, new shapes: statuses {dict(statuses)}; MB after each tenth: {memory}")
        send(port, (request | {"scope": "full"} for request in islice(new, 8)), 4)
        print(f"after scope=full: {resident_mb(process)} MB")


if __name__ == "__main__":
    typer.run(main)
