"""Builds kernels into the cache, several to a translation unit."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from math import ceil
from pathlib import Path
from threading import Event

from ..gemm.errors import GemmpickError
from ..gemm.problem import Family
from .base import Builder, CompileError, Config, Source, Usage
from .cache import Build, BuildCache, cache_key
from .launch import Kernel

# Parsing CUTLASS costs as much as one kernel, and each kernel adds about 0.7 GB to the compiler.
BATCH_SIZE = 8
TIMEOUT_S = 900.0


def make_batches(builder: Builder, kernels: Iterable[Config], size: int = BATCH_SIZE) -> list[list[Config]]:
    batches = []
    ordered = sorted(kernels, key=builder.batch_order)
    for _, group in groupby(ordered, key=lambda kernel: builder.batch_order(kernel)[0]):
        members = list(group)
        count = ceil(len(members) / size)
        batches += [
            members[len(members) * i // count : len(members) * (i + 1) // count] for i in range(count)
        ]
    return batches


def kernel_key(builder: Builder, kernel: Config, family: Family) -> str:
    return cache_key(builder.source([kernel], family))


def build_batch(
    builder: Builder,
    batch: Sequence[Config],
    family: Family,
    cache: BuildCache,
    timeout_s: float = TIMEOUT_S,
    stop: Event | None = None,
) -> dict[Config, Build]:
    """Builds one of make_batches' batches. A batch that fails is halved until the culprit stands alone.

    Once `stop` is set, the kernels that were not finished are left out of the result.
    """
    keys = {kernel: kernel_key(builder, kernel, family) for kernel in batch}
    builds = {kernel: build for kernel in batch if (build := cache.get(keys[kernel]))}
    waiting = [[kernel for kernel in batch if kernel not in builds]]
    while waiting and not (stop and stop.is_set()):
        if not (kernels := waiting.pop()):
            continue
        try:
            built = _compile(builder.source(kernels, family), cache, timeout_s)
        except CompileError as error:
            if len(kernels) > 1:
                waiting += [kernels[: len(kernels) // 2], kernels[len(kernels) // 2 :]]
            elif not (stop and stop.is_set()):
                builds[kernels[0]] = Build(error=str(error))
                if error.repeatable:
                    cache.put(keys[kernels[0]], builds[kernels[0]])
            continue
        for kernel, build in zip(kernels, built, strict=True):
            cache.put(keys[kernel], build)
            builds[kernel] = build
    return builds


def build_library(source: Source, cache: BuildCache) -> Path:
    """Builds a helper that exports functions of its own and no kernel, such as the timer."""
    key = cache_key(source)
    if (build := cache.get(key)) is None:
        with cache.scratch() as folder:
            library = Path(folder) / "helper.so"
            try:
                source.compiler.run(source, library, TIMEOUT_S)
            except CompileError as error:
                raise GemmpickError(f"nvcc failed: {error}") from error
            build = Build(library=cache.put_library(library))
        cache.put(key, build)
    return cache.library(build)


def build_and_load(builder: Builder, config: Config, family: Family, cache: BuildCache) -> Kernel:
    build = build_batch(builder, [config.kernel], family, cache)[config.kernel]
    if build.error:
        raise GemmpickError(f"{config.kernel.name} does not compile: {build.error}")
    return builder.load(cache.library(build), build.symbol, config.kernel, family)


def _compile(source: Source, cache: BuildCache, timeout_s: float) -> list[Build]:
    with cache.scratch() as folder:
        library = Path(folder) / f"kernels{source.compiler.suffix}"
        usage = source.compiler.run(source, library, timeout_s)
        name = cache.put_library(library)
    return [Build(name, symbol, *usage.get(symbol, Usage())) for symbol in source.symbols]
