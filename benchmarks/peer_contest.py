"""One case: every contender's forms are checked on the same operands, and then timed in the same rounds."""

from contextlib import contextmanager
from copy import deepcopy
from math import ceil

import peer_libraries as libraries
import peer_ours as ours
import peer_vllm as vllm
import torch
from graph_timing import COLD_BYTES, DEVICE, Graph, race
from peer_operands import draw, errors, reference
from peer_summary import OK, OURS, Row

from gemmpick import runtime
from gemmpick.autotuner.records import FINAL, launches_per_graph
from gemmpick.gemm.operands import total_bytes

_GROUPED = {"deepgemm": libraries.deepgemm, "vllm_triton": vllm.triton_experts}
_HUMMING = {"humming": libraries.humming}
PEERS = {
    "dense_fp8": {"deepgemm": libraries.deepgemm, "vllm_cutlass": vllm.cutlass, "torch": libraries.torch_fp8}
    | _HUMMING,
    "dense_int4": {"marlin": vllm.marlin, "machete": vllm.machete, "torch": libraries.torch_int4} | _HUMMING,
    "swiglu_bf16": {"cublas_inductor": libraries.torch_swiglu, "cublas_vllm": vllm.silu_and_mul},
    "grouped_bf16": _GROUPED | {"torch": libraries.torch_grouped},
    "grouped_fp8": _GROUPED | _HUMMING,
    "grouped_int4": {"marlin": vllm.marlin} | _HUMMING,
    "grouped_mxfp4": _HUMMING,
    "layer_bf16": {"vllm_triton": vllm.triton_layer},
    "layer_fp8": {"vllm_triton": vllm.triton_layer},
}
# Of any one row. An fp8 layer rounds its activations to 3 bits twice, and the reference does not.
_WORST_ERROR, _WORST_IN_FP8_LAYER = 0.02, 0.1


def _synchronize():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


class Contest:
    """`announce(contender)` hears whose code runs next, so that a crash or a hang has one suspect."""

    def __init__(self, case, announce):
        self.case, self._announce = case, announce
        self._operands = draw(case)
        self._expected = reference(self._operands)
        self.rows, self._forms, self._graphs = {}, {}, {}  # by contender and form

    def enter(self, left_out):
        for contender, forms_of in (PEERS[self.case.suite] | {OURS: ours.forms}).items():
            if contender not in left_out:
                with self._attempt(contender, ""):
                    for name, make in forms_of(self._operands):
                        with self._attempt(contender, name):
                            self._try(contender, name, make())

    def capture(self):
        self._announce("")
        problem, keys = self.case.problem(), list(self._forms)
        launches, active = launches_per_graph(problem), sum(map(bool, self.case.rows()))
        read_bytes = total_bytes(problem.family, problem.m, problem.n, problem.k, active)
        # Enough copies of the operands that none is still in L2 when its turn comes again.
        copies = [{key: form.call for key, form in self._forms.items()}]
        copies += [deepcopy(copies[0]) for _ in range(min(ceil(COLD_BYTES / read_bytes), launches - 1))]
        for key in keys:
            self._announce(key[0])  # a failed capture spoils later ones, so it ends this process
            calls = [copies[launch % len(copies)][key] for launch in range(launches)]
            styles = Graph(calls), Graph(calls, spaced=True)
            if all(self._check(key, graph.output) for graph in styles):
                self._graphs |= {(key, spaced): graph for spaced, graph in enumerate(styles)}
        self._announce("")
        _synchronize()

    def time(self):
        us = race(self._graphs, FINAL.rounds)
        for key in self._forms:
            if (key, 0) in us:
                self.rows[key] = self.rows[key]._replace(us=us[key, 0], spaced_us=us[key, 1])

    def _try(self, contender, name, form):
        runtime.reset_counts()
        key, self._forms[contender, name] = (contender, name), form
        output = form.call()
        self.rows[key] = Row(*self.case, *key, OK, note=ours.ran_on() if contender == OURS else "")
        self._check(key, output)

    def _check(self, key, output):
        error, worst = errors(self._forms[key], output, self._expected)
        limit = _WORST_IN_FP8_LAYER if self.case.suite == "layer_fp8" else _WORST_ERROR
        self.rows[key] = self.rows[key]._replace(error=error, status=OK if worst <= limit else "wrong")
        if self.rows[key].status != OK:
            del self._forms[key]
        return key in self._forms

    @contextmanager
    def _attempt(self, *key):
        self._announce(key[0])
        try:
            yield
        except Exception as error:  # each library refuses in its own way
            self._forms.pop(key, None)
            self.rows[key] = Row(*self.case, *key, "failed", note=" ".join(repr(error).split())[:300])
        _synchronize()  # raises if the context is ruined, which ends this process
