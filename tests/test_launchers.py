"""Every launcher's grid and parameters, as a fake driver receives them."""

import ctypes
import struct
import subprocess
from collections import Counter
from dataclasses import replace
from itertools import product
from math import prod

import numpy as np
import pytest
from fake_driver import RUNTIME_STUB, SMS, TYPE_BYTES, FakeDriver, TensorMap
from helpers import needs_compiler
from paths import CASES

from gemmpick.backends import BACKENDS, cubin, emit_source, nvcc, parse_config
from gemmpick.backends.base import band_rows
from gemmpick.backends.build import build_and_load, build_batch, make_batches
from gemmpick.backends.cache import BuildCache
from gemmpick.backends.cuda import launcher
from gemmpick.backends.cuda.config import CudaConfig
from gemmpick.backends.cuda.parameters import parameters
from gemmpick.backends.launch import make_call, run
from gemmpick.backends.templates import emitted_parameters
from gemmpick.gemm.operands import operands
from gemmpick.gemm.problem import make_problem, resized
from gemmpick.model.features.candidates import Candidates
from gemmpick.planning.pools import random_kernels

NAMES = "a b c bias scale_a scale_b d workspace zeros gamma weighted squares offsets a_rows".split()  # noqa: SIM905
AT = {name: (place + 1) << 40 for place, name in enumerate(NAMES)}
STREAM, WORKSPACE_BYTES = 0x5000, 2**36


@pytest.fixture
def driver(monkeypatch):
    fake = FakeDriver()
    monkeypatch.setattr(cubin, "load_driver", lambda: fake)
    yield fake
    cubin.tensor_map.cache_clear()
    cubin._sm_count.cache_clear()
    fake.check()


def call_for(problem, config, **others):
    given = {name: AT[name] for name in (*operands(problem), "workspace")}
    scalars = dict(zip(problem.family.scalars, (0.5, 2.0, 0.25), strict=False))
    return make_call(
        problem, config.launch_arguments, workspace_bytes=WORKSPACE_BYTES, **given | scalars | others
    )


def load(config, problem, folder):
    needs_compiler(config.backend)
    return build_and_load(BACKENDS[config.backend], config, problem.family, BuildCache(folder))


def assert_describes(tensor_map, problem, name):
    operand, value_bytes = operands(problem)[name], TYPE_BYTES[tensor_map.data_type]
    assert tensor_map.address == AT[name]
    assert tensor_map[2:5] == (operand.length, operand.lines, operand.matrices)
    assert prod(tensor_map[2:5]) * value_bytes == operand.bytes
    assert tensor_map.pitch_bytes == operand.pitch * value_bytes
    assert operand.matrices == 1 or tensor_map.matrix_bytes == operand.lines * tensor_map.pitch_bytes


def scheduled_tiles(p, clusters):
    """The matrix, row and column of each cluster's tiles, as scheduler.cuh finds them."""
    band_tiles, width, last_width = (
        struct.unpack("3I", p[name])[0] for name in ("band_tiles", "band_width", "last_band_width")
    )
    for first in range(clusters):
        for index in range(first, p["cluster_tiles"], clusters):
            matrix, place = divmod(index, p["matrix_tiles"])
            band, within = divmod(place, band_tiles)
            along, across = divmod(within, last_width if band == p["last_band"] else width)
            yield matrix, *(band * width + across, along)[:: 1 if p["bands_divide_rows"] else -1]


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"layout": "NT", "epilogue": "bias", "dtype": "fp16"},
        {"layout": "TT", "epilogue": "residual", "batch": 3},
        {"dtype": "fp8", "scaling": "row", "batch": 2},
        {"dtype": "fp32", "epilogue": "residual"},
    ],
    ids=str,
)
def test_the_cuda_launcher_covers_the_output_and_loads_what_its_barriers_expect(driver, kind):
    random, plain = np.random.default_rng(0), make_problem(64, 64, 64, **kind)
    family = plain.family
    for c in random_kernels(["cuda"], family, 60, random, stratified=True):
        m, n, k = (16 * int(2 ** random.uniform(0, 9.5)) for _ in range(3))
        problem = resized(plain, m, n, k)
        problem = replace(problem, lda=problem.lda + 16, ldb=problem.ldb + 32, ldd=problem.ldd + 48)
        budget = int(random.choice([0, 24])) * (c.schedule != "plain")
        c = replace(c, stream_k=False)
        launch = launcher.plan(c, family, call_for(problem, c, sm_count=budget))
        p = parameters(c, family).unpack(*launch.parameters)

        rows, columns = (n, m) if c.swap_ab else (m, n)
        down, right = -(-rows // (c.tile_m * c.cluster_m)), -(-columns // (c.tile_n * c.cluster_n))
        tiles = list(product(range(problem.batch), range(down), range(right)))
        assert launch.cluster == c.cluster_m * c.cluster_n * c.split_k
        clusters = len(tiles) if c.schedule == "plain" else min(len(tiles), (budget or SMS) // launch.cluster)
        assert launch.blocks == (clusters * launch.cluster, 1, 1)
        assert Counter(scheduled_tiles(p, clusters)) == Counter(tiles)
        assert (p["rows"], p["columns"], p["ldd"], p["d"]) == (rows, columns, problem.ldd, AT["d"])
        assert (p["k_steps"] - 1) * c.tile_k < k <= p["k_steps"] * c.tile_k

        # If the loads of a stage bring other bytes than its barrier expects, the kernel hangs.
        loaded = 0
        sides = ("row", c.tile_m, c.cluster_n), ("column", c.tile_n, c.cluster_m)
        for (side, tile, sharers), name in zip(sides, "ba" if c.swap_ab else "ab", strict=True):
            found, copied = TensorMap.read(p[f"{side}_operand"]), name == "a" and c.copy_a
            if copied:
                assert (found.address, found.length, found.lines) == (AT["workspace"], k, m)
            else:
                assert_describes(found, problem, name)
            k_major = copied or family.layout["ab".index(name)] == "TN"["ab".index(name)]
            boxes = c.tile_k // found.box_length if k_major else c.tile_k // 64 * tile // found.box_length
            loaded += boxes * sharers * found.box_length * found.box_lines * family.in_bytes
            assert p[f"{side}_scales"] == AT[f"scale_{name}"] * bool(family.scaling)
        assert p["stage_load_bytes"] == loaded
        assert p["addend"] == sum(AT[name] for name in family.fusion.inputs)
        for index in range(len(p["output"]) // 128):
            found, width = TensorMap.read(p["output"][128 * index :]), (64, c.tile_n % 64)[index % 2]
            if c.epilogue_schedule == "tma" and 0 < width <= c.tile_n:
                assert_describes(found, problem, "dc"[index // 2])
                assert (found.box_lines, found.box_length)[:: -1 if c.swap_ab else 1] == (64, width)


@pytest.mark.nvcc
@pytest.mark.parametrize(
    "case", [CASES[place] for place in (1, 7, 9, 12, 16, 24, 29)], ids=lambda case: case.name
)
def test_an_emitted_cuda_file_launches_as_the_python_launcher_does(driver, tmp_path, case):
    config, family = case.config, case.problem.family
    kernel = load(config, case.problem, tmp_path)
    (tmp_path / "k.cu").write_text(emit_source(config, case.problem, "k.cu"))
    command = nvcc.build_command("k.cu", f"-cudart=shared '{RUNTIME_STUB}'")
    subprocess.run(command, shell=True, check=True, cwd=tmp_path)
    driver.serve(library := nvcc.load_library(tmp_path / "libk.so"))
    library.gemmpick_workspace_bytes.restype = ctypes.c_size_t
    types = {"int": ctypes.c_int, "float": ctypes.c_float}

    def comparable(launch):
        if len(launch.parameters) > 1:  # the first kernel's
            return launch
        unread = {} if family.has_residual else {"alpha": 1}
        return launch._replace(
            parameters=parameters(config.kernel, family).unpack(*launch.parameters) | unread
        )

    for problem in case.problem, case.grown(9), case.grown(50):
        driver.launches.clear()
        run(kernel, call := call_for(problem, config), STREAM)
        driver.runtime_parameter_bytes = [list(map(len, each.parameters)) for each in driver.launches]
        signature, count = emitted_parameters(family), len(driver.launches)
        arguments = [types.get(kind, ctypes.c_void_p)(getattr(call, name)) for kind, name in signature]
        rest = map(ctypes.c_void_p, (call.workspace, WORKSPACE_BYTES, STREAM))
        assert library.gemmpick_gemm(*arguments, *rest) == 0
        launches = list(map(comparable, driver.launches))
        assert launches[:count] == launches[count:]
        assert (launches[-1].stream, launches[-1].smem_bytes) == (STREAM, kernel.smem_bytes)
        sizes = (getattr(call, name) for kind, name in signature if kind == "int")
        assert library.gemmpick_workspace_bytes(*sizes) == kernel.workspace_bytes(call)


def integers(launch):
    return [int.from_bytes(each, "little") for each in launch.parameters]


@pytest.mark.parametrize(("schedule", "sm_count", "blocks"), [("masked", 0, 3 * 16 * 4), ("looped", 20, 20)])
def test_a_masked_triton_kernel_gets_its_arguments_in_order(driver, tmp_path, schedule, sm_count, blocks):
    shape = {"tile_m": 64, "tile_n": 32, "tile_k": 32, "stages": 2}
    config = parse_config({"backend": "triton", "schedule": schedule, **shape})
    problem = make_problem(1000, 120, 72, lda=80, ldb=88, ldd=128, batch=3, epilogue="residual")
    run(load(config, problem, tmp_path), call_for(problem, config, sm_count=sm_count), STREAM)
    (launch,) = driver.launches
    assert (launch.grid, launch.threads, launch.stream) == ((blocks, 1, 1), 128, STREAM)
    sizes = [1000, 120, 72, band_rows(2 * 72), 80, 88, 128, 3 * 16 * 4]
    assert integers(launch)[:12] == [*(AT[name] for name in "abdc"), *sizes]
    assert launch.parameters[12:14] == [struct.pack("f", 0.5), struct.pack("f", 2)]


def test_the_persistent_triton_kernel_gets_a_descriptor_for_each_operand(driver, tmp_path):
    shape = {"tile_m": 64, "tile_n": 32, "tile_k": 64, "stages": 2}
    config = parse_config({"backend": "triton", "schedule": "persistent", **shape})
    problem = make_problem(1000, 520, 72, layout="TT", lda=80, ldd=528, epilogue="bias")
    run(load(config, problem, tmp_path), call_for(problem, config))
    (launch,) = driver.launches
    assert launch.grid == (SMS, 1, 1)
    for place, name in zip((0, 5, 10), "abd", strict=True):
        operand = operands(problem)[name]
        assert_describes(TensorMap.read(launch.parameters[place]), problem, name)
        assert integers(launch)[place + 1 : place + 5] == [operand.lines, operand.length, operand.pitch, 1]
    assert integers(launch)[15:20] == [AT["bias"], 1000, 520, 72, band_rows(2 * 72)]


def test_the_tile_kernel_gets_each_array_with_its_shape_and_strides(driver, tmp_path):
    config = parse_config({"backend": "tile", "tile_m": 64, "tile_n": 16, "tile_k": 64, "swap_ab": True})
    problem = make_problem(100, 520, 72, lda=80, ldb=88, ldd=528)
    run(load(config, problem, tmp_path), call_for(problem, config))
    (launch,) = driver.launches
    assert launch.grid == (7 * 9, 1, 1)
    arrays = [AT["a"], 100, 72, 80, 1, AT["b"], 520, 72, 88, 1, AT["d"], 100, 520, 528, 1]
    assert integers(launch) == [*arrays, band_rows(2 * 72)]


@pytest.mark.parametrize("backend", ["cuda", "triton", "tile"])
def test_a_call_that_the_kernel_would_get_wrong_is_refused(driver, tmp_path, backend):
    fields = {"tile_m": 64, "tile_n": 16, "tile_k": 64} | ({} if backend == "tile" else {"stages": 2})
    config, problem = parse_config({"backend": backend, **fields}), make_problem(256, 256, 256)
    kernel = load(config, problem, tmp_path)
    for change in {"a": AT["a"] + 2}, {"d": AT["d"] + 8}, {"a": 0}, {"alpha": 2.0}, {"sm_count": 3}:
        with pytest.raises(RuntimeError, match="does not take this problem"):
            run(kernel, call_for(problem, config, **change))
    run(kernel, call_for(problem, config))
    assert len(driver.launches) == 1


@pytest.mark.nvcc
def test_random_cutlass_kernels_build_as_estimated_and_cover_the_output(driver, tmp_path):
    cutlass, problem = BACKENDS["cutlass"], make_problem(5000, 3000, 520, dtype="fp16", layout="NT", ldd=3008)

    def with_stub(kernels, family):
        source = cutlass.source(kernels, family)
        return replace(source, flags=(*source.flags, str(RUNTIME_STUB)))

    family, cache, builder = problem.family, BuildCache(tmp_path), replace(cutlass, source=with_stub)
    sample = random_kernels(["cutlass"], family, 12, np.random.default_rng(7), stratified=True)
    for c, build in build_batch(builder, make_batches(cutlass, sample, size=3)[0], family, cache).items():
        estimate = cutlass.hardware(cutlass.to_columns([c]), family)
        assert (build.error, build.smem_bytes) == ("", estimate.smem_bytes.item())
        driver.serve(nvcc.load_library(cache.library(build)))
        driver.maps.clear()
        driver.runtime_parameter_bytes = [[0, 4]]
        early = replace(c, early_launch=True)
        kernel, call = build_and_load(builder, c, family, cache), call_for(problem, early)
        run(kernel, call, STREAM)

        launch = driver.launches.pop()
        assert bool(driver.zeroed) == bool(kernel.workspace_bytes(call))  # Stream-K's, if it splits
        driver.zeroed.clear()
        assert launch[1:] == (
            *(estimate.threads.item(), (c.cluster_m, c.cluster_n, 1), build.smem_bytes),
            *(True, STREAM, [b"", struct.pack("i", 1)]),
        )
        rows, columns = (problem.n, problem.m) if c.swap_ab else (problem.m, problem.n)
        if c.schedule == "plain":
            down, right = -(-rows // (c.tile_m * c.cluster_m)), -(-columns // (c.tile_n * c.cluster_n))
            assert launch.grid == (down * c.cluster_m, right * c.cluster_n, 1)
        else:
            assert SMS // 2 < prod(launch.grid) <= SMS
        maps = {found.address: found for found in driver.maps}
        for name in "abd" if c.epilogue_schedule == "tma" else "ab":
            assert_describes(maps[AT[name]], problem, name)


def test_a_wide_fp32_tile_stores_its_columns_without_spilling(tmp_path):
    needs_compiler("cuda")
    sides = {"tile_m": 256, "tile_n": 128, "tile_k": 32, "cluster_n": 2}
    config = CudaConfig(**sides, stages=4, swap_ab=True)
    family = make_problem(64, 64, 64, dtype="fp32").family
    build = build_batch(BACKENDS["cuda"], [config], family, BuildCache(tmp_path))[config]
    assert (build.error, build.spill_bytes) == ("", 0)


@pytest.mark.parametrize(
    ("fields", "tile_n", "schedule"),
    [
        ({"dtype": "fp8_e4m3", "scaling": "block"}, 128, "cooperative"),
        ({"b_dtype": "int4", "gather": True, "epilogue": "swiglu"}, 32, "pingpong"),
    ],
)
def test_the_fullest_kernels_for_experts_spill_only_if_the_rule_says_so(tmp_path, fields, tile_n, schedule):
    needs_compiler("cuda")
    family, shared = make_problem(64, 256, 256, experts=4, **fields).family, {"tile_m": 256, "swap_ab": True}
    stages = 2 if schedule == "cooperative" else 4
    for tile_k in 128, 256:
        config = CudaConfig(**shared, tile_n=tile_n, tile_k=tile_k, stages=stages, schedule=schedule)
        build = build_batch(BACKENDS["cuda"], [config], family, BuildCache(tmp_path))[config]
        assert not build.error and (not build.spill_bytes or Candidates([config]).spill(family)[0])
