"""The warnings that go with an answer."""

from ...backends.rules import TMA_ALIGNMENT_BYTES, misaligned
from ...gemm.gpu import gpu_named
from ...gemm.problem import Family, Problem
from ..catalogue import Setting
from ..features.sizes import Sizes
from .sources import Source, timed_as

_WIDEST_VALUES_BYTES = 8  # of an output and its residual


class Warnings:
    """For answers in `setting` that come from `source`. `untried` names traits that no model measured."""

    def __init__(self, source: Source, setting: Setting, untried: tuple[str, ...] = ()) -> None:
        model, self._gpu = source.model, gpu_named(setting.gpu)
        self._ms, self._ns, self._ks = ((int(side.min()), int(side.max())) for side in model.sizes.T)
        self._largest_product = float(model.sizes.prod(axis=1, dtype=float).max())
        self._largest_batch = model.training.get("largest_batch", 1)
        standing = []
        if setting.gpu != source.setting.gpu:
            standing.append(
                f"{setting.gpu} was not measured in this family: "
                f"times are scaled from {source.setting.gpu} by its descriptor"
            )
        if setting.family.in_bytes == 4:
            standing.append("fp32 runs on TF32 tensor cores, which keep 10 bits of each input's fraction")
        if timed_as(setting.family) != timed_as(source.setting.family):
            standing.append(
                f"{_described(setting.family)} was not measured with such kernels: "
                f"they come from {source.setting.family.name}"
            )
        if untried:
            standing.append(
                f"kernels with {' or '.join(untried)} have not been measured: check the result, "
                "and take the predicted time as a guess"
            )
        self.standing = tuple(standing)

    def __call__(self, problem: Problem, sizes: Sizes) -> tuple[str, ...]:
        warnings, m, n, k, batch = list(self.standing), problem.m, problem.n, problem.k, problem.batch
        if min(sizes.a_alignment, sizes.b_alignment, sizes.d_alignment) < TMA_ALIGNMENT_BYTES:
            padding = dict.fromkeys(
                f"{name} from {size} to {size + -size % step}"
                for name, size, step in misaligned(problem).values()
            )
            warnings.insert(
                0,
                "rows that are not a multiple of 16 bytes cost a copy or slower accesses: "
                f"padding {' and '.join(padding)} would be faster",
            )
        for name, size, (low, high) in ("M", m, self._ms), ("N", n, self._ns), ("K", k, self._ks):
            if not low <= size <= high:
                warnings.append(f"{name} = {size} lies outside the measured range, {low} to {high}")
        if 1 < self._largest_batch < batch:
            warnings.append(f"batch = {batch} lies outside the measured range, 2 to {self._largest_batch}")
        if (times := m * n * k * batch / self._largest_product) > 2:
            warnings.append(f"the product has {times:.3g} times the work of the largest that was measured")
        at_most_bytes = (m * k + n * k + m * n) * batch * problem.experts * _WIDEST_VALUES_BYTES
        if at_most_bytes > self._gpu.memory_bytes and problem.operand_bytes > self._gpu.memory_bytes:
            warnings.append(f"the operands do not fit in the memory of one {self._gpu.part}")
        return tuple(warnings)


def _described(family: Family) -> str:
    extras = (
        family.unpacks_b and f"{family.b_dtype} weights",
        family.epilogue != "none" and family.epilogue,
        family.scaling and f"{family.scaling} scales",
        family.fast_accum and "fast_accum",
        family.batched and "a batch",
        family.grouped and "experts",
        family.out_bytes == 4 > family.in_bytes and "fp32 output",
    )
    listed = ", ".join(str(extra) for extra in extras if extra)
    return f"{family.dtype} in {family.layout} with {listed}".removesuffix(" with ")
