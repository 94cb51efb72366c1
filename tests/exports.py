"""Shared by the tests of `gemmpick export`: running it, and building and calling what it writes."""

import ctypes
import json
import os
import subprocess

from typer.testing import CliRunner

from gemmpick.autotuner.console import make_app
from gemmpick.backends.cutlass.source import include_dir
from gemmpick.backends.templates import emitted_parameters
from gemmpick.cli.export import export
from gemmpick.gemm.problem import PROBLEM_FIELDS, make_problem

APP = make_app("export")
APP.command()(export)
LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
}
_C_TYPES = {"int": ctypes.c_int, "float": ctypes.c_float, "size_t": ctypes.c_size_t}


def run_export(folder, workload, *options):
    """Exports a JSON document into folder/out, and returns what was printed."""
    (folder / "workload.json").write_text(json.dumps(workload, indent=1))
    arguments = [folder / "workload.json", "--out", folder / "out", *options]
    result = CliRunner().invoke(APP, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def read_table(folder):
    return json.loads((folder / "out/dispatch.json").read_text())


def problem_of(shape, m):
    return make_problem(
        m, **{name: value for name, value in shape.items() if name in PROBLEM_FIELDS and value}
    )


def edges(shape):
    """The first and the last M of each bucket, with its kernel."""
    for bucket in shape["buckets"]:
        for m in sorted({bucket["min_m"], bucket["max_m"] or 2 * bucket["min_m"] + 3}):
            yield m, bucket["kernel"]


def parameters_of(problem):
    tail = [("void*", "workspace"), ("size_t", "workspace_bytes"), ("void*", "stream")]
    return emitted_parameters(problem.family) + tail


def call(library, shape, problem, suffix="", **values):
    """Calls one of a shape's three functions. The sizes come from the problem."""
    parameters = [each for each in parameters_of(problem) if not suffix or each[0] == "int"]
    function = library[shape["function"] + suffix]
    function.argtypes = [_C_TYPES.get(kind, ctypes.c_void_p) for kind, _ in parameters]
    function.restype = ctypes.c_size_t if suffix == "_workspace_bytes" else ctypes.c_int
    return function(*(values[name] if name in values else getattr(problem, name) for _, name in parameters))


def build_with_cmake(folder, name="gemmpick"):
    """Returns the shared library's path."""
    environment = os.environ | {"CUTLASS_DIR": str(include_dir().parent)}
    for step in (
        ["-S", "out", "-B", "build", "-DBUILD_SHARED_LIBS=ON"],
        ["--build", "build", "--parallel", "8"],
    ):
        subprocess.run(["cmake", *step], cwd=folder, env=environment, check=True)
    return folder / f"build/lib{name}_dispatch.so"
