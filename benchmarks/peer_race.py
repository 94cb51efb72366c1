"""gemmpick's pick against other projects' kernels, on an SM90 GPU with 80 GB.

It needs `vllm==0.26.0`, which brings DeepGEMM, and `humming-kernels==0.1.21.post1`.

  warm     compiles and checks every contender, in many processes at once
  time     checks several problems at once, times each with the GPU to itself, and adds it to the CSV file
  summary  prints the file's means, and every problem that we lose; it needs no GPU

Both steps pass over the problems that the file has, so repeating a run resumes it.
"""

import os
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from queue import Empty, SimpleQueue
from random import Random
from threading import Lock

from peer_suites import SUITES, cases
from peer_summary import OK, Row, append_rows, read_rows, summary
from torch_timing import add_runtime_options, locked, make_parser
from turns import Turns

_CRASHES_IN_A_SUITE = 3  # after these, a contender is left out of it
_JOBS = {"warm": 12, "time": 6}  # a timing holds many copies of its operands


def serve(options, pipe):
    """Runs each case that it is sent. It names each contender as that starts, and then sends None.

    Told to finish, it times the case and sends the rows.
    """
    # vLLM would move DeepGEMM's cache only in those processes that happen to load it first.
    os.environ.setdefault("DG_JIT_CACHE_DIR", str(Path.home() / ".cache/deep_gemm"))
    import torch
    from peer_contest import DEVICE, Contest

    from gemmpick import runtime

    if DEVICE == "cpu" and not options.dry_run:
        sys.exit("there is no GPU: --dry-run checks the code on a CPU")
    gpu = torch.cuda.get_device_name() if DEVICE == "cuda" else "no GPU"
    torch.set_grad_enabled(False)
    runtime.configure(min_gain=options.min_gain, model=options.model, max_loss=0, wait=True)
    while True:
        case, left_out = pipe.recv()
        contest = Contest(case, pipe.send)
        contest.enter(left_out)
        if options.step == "time":
            contest.capture()
        pipe.send(None)
        pipe.recv()
        contest.time()
        rows = [row._replace(gpu=gpu) for row in contest.rows.values()]
        del contest
        torch.cuda.empty_cache()  # before the next timing can start
        pipe.send(rows)


class Crash(Exception):
    """Its arguments are the contender that was running, or "" for none, and what happened."""


class Worker:
    """A process, since a bad kernel ruins its CUDA context or never ends."""

    def __init__(self, options, deadline):
        context, self._stall_s, self._deadline = get_context("spawn"), options.stall, deadline
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(options, theirs))
        self._process.start()
        theirs.close()

    def prepare(self, case, left_out):
        self._ask((case, left_out))

    def finish(self):
        return self._ask(None)

    def _ask(self, request):
        """Raises TimeoutError at the deadline."""
        message = ""
        try:
            self._pipe.send(request)
            while isinstance(message, str):
                left_s = self._deadline - time.monotonic()
                if not self._pipe.poll(max(min(self._stall_s, left_s), 0)):
                    raise TimeoutError if left_s < self._stall_s else Crash(message, "it stalled")
                message = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise Crash(message, "its process died") from None
        return message

    def stop(self):
        self._process.kill()
        self._process.join()


class Race:
    def __init__(self, options):
        self._options, self._writing, self._unexplained = options, Lock(), 0
        self._rows, self._pending, self._turns = read_rows(options.out), SimpleQueue(), Turns()
        done = {row.case for row in self._rows if row.status != "crashed"}
        wanted = [case for suite in options.suites for case in cases(suite)]
        wanted = [case for case in wanted if not options.tokens or case.tokens in options.tokens]
        if options.dry_run:
            wanted = list({case.suite: case._replace(tokens=3, n=256, k=256) for case in wanted}.values())
        self.left = [case for case in wanted if case not in done]
        # Cases that need the same kernels would otherwise compile them side by side.
        for case in Random(0).sample(self.left, len(self.left)) if options.step == "warm" else self.left:
            self._pending.put(case)

    def work(self, deadline):
        worker = None
        try:
            while time.monotonic() < deadline:
                case, worker = self._pending.get_nowait(), worker or Worker(self._options, deadline)
                try:
                    self._finish(case, self._run(worker, case))
                except Crash as crash:
                    worker = worker.stop()
                    self._blame(case, *crash.args)
        except (Empty, TimeoutError):
            pass
        finally:
            if worker:
                worker.stop()

    def _run(self, worker, case):
        prepare = partial(worker.prepare, case, self._left_out(case))
        if self._options.step == "time":
            return self._turns.take(prepare, worker.finish)
        prepare()
        return worker.finish()

    def _left_out(self, case):
        crashed = [row for row in self._rows if row.status == "crashed" and row.suite == case.suite]
        counts = Counter(row.contender for row in crashed)
        return {
            row.contender
            for row in crashed
            if row.case == case or counts[row.contender] >= _CRASHES_IN_A_SUITE
        }

    def _finish(self, case, rows):
        self.left.remove(case)
        for row in rows:
            if row.status != OK:
                print(f"{case}: {row.name}: {row.status}, {row.cause}", flush=True)
        if self._options.step == "time":
            self._record(rows)

    def _blame(self, case, contender, cause):
        print(f"{case}: {contender or 'outside any one contender'}: {cause}", flush=True)
        if contender:
            self._record([Row(*case, contender, "", "crashed", note=cause)])
            self._pending.put(case)
        else:  # the case stays among those that are left
            self._unexplained += 1
            if self._unexplained >= _CRASHES_IN_A_SUITE:
                sys.exit("the workers keep failing, and no contender is to blame")

    def _record(self, rows):
        with self._writing:
            self._rows += rows
            append_rows(self._options.out, rows)


def main(options):
    if options.step != "summary":
        options.out.parent.mkdir(parents=True, exist_ok=True)
        race, jobs = Race(options), options.jobs or min(os.cpu_count(), _JOBS[options.step])
        deadline = time.monotonic() + options.seconds
        with locked(options.lock, shared=options.step == "warm"), ThreadPoolExecutor(jobs) as pool:
            list(pool.map(race.work, [deadline] * jobs))
        print(f"problems left: {len(race.left)}")
    if options.step != "warm":
        print(summary(read_rows(options.out)))


def parse_options(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("step", choices=["warm", "time", "summary"])
    parser.add_argument("--out", type=Path, default=Path("runs/peers.csv"), help="the CSV file")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES, metavar="SUITE")
    parser.add_argument("--tokens", nargs="+", type=int, help="only the problems with these")
    parser.add_argument("--seconds", type=float, default=540, help="the deadline")
    parser.add_argument("--stall", type=float, default=120, help="seconds for one contender on one problem")
    parser.add_argument("--jobs", type=int, help="processes; by default 12 to warm, and 6 to time")
    add_runtime_options(parser, min_gain=0)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    main(parse_options())
