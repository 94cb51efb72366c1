"""The warnings that go with an answer."""

from ..backends.rules import misaligned
from ..gemm.gpu import Gpu
from ..gemm.problem import Family, Problem
from .store import Model

# Both 16-bit types run the same instructions at the same rate.
_TIMED_ALIKE = {"bf16": "fp16", "fp16": "bf16"}


class Caveats:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._size_limits = list(
            zip("MNK", model.sizes.min(axis=0).tolist(), model.sizes.max(axis=0).tolist(), strict=True)
        )
        self._largest_product = float(model.sizes.prod(axis=1, dtype=float).max())
        self._of_family: dict[Family, list[str]] = {}

    def __call__(self, problem: Problem, gpu: Gpu) -> tuple[str, ...]:
        model, warnings = self._model, []
        if off_grid := misaligned(problem):
            padding = dict.fromkeys(
                f"{name} from {size} to {size + -size % step}" for name, size, step in off_grid.values()
            )
            warnings.append(
                "rows that are not a multiple of 16 bytes rule out TMA: "
                f"padding {' and '.join(padding)} would be faster"
            )
        if gpu.name != model.gpu:
            warnings.append(
                f"{gpu.name} was not measured: times are scaled from {model.gpu} by its descriptor"
            )
        if (family := problem.family) not in self._of_family:
            self._of_family[family] = self._unmeasured(family)
        warnings += self._of_family[family]
        for (name, low, high), size in zip(self._size_limits, (problem.m, problem.n, problem.k), strict=True):
            if not low <= size <= high:
                warnings.append(f"{name} = {size} lies outside the measured range, {low} to {high}")
        if (times := problem.m * problem.n * problem.k / self._largest_product) > 2:
            warnings.append(f"the product has {times:.3g} times the work of the largest that was measured")
        if problem.operand_bytes > gpu.memory_bytes:
            warnings.append(f"the operands do not fit in the memory of one {gpu.name}")
        return tuple(warnings)

    def _unmeasured(self, family: Family) -> list[str]:
        twin = _TIMED_ALIKE.get(family.dtype, family.dtype)
        if {family.name, family._replace(dtype=twin, out_dtype=twin).name} & set(self._model.families):
            return []
        epilogue = f" with {family.epilogue}" * (family.epilogue != "none")
        borrowed = ", ".join(self._model.families)
        return [
            f"{family.dtype} in {family.layout}{epilogue} was not measured: times are those of {borrowed}"
        ]
