"""Random operands on the GPU, and the reference product."""

from dataclasses import dataclass
from typing import Any

from ..backends.launch import Call, make_call
from ..gemm.errors import import_extra
from ..gemm.problem import Problem

WORKSPACE_BYTES = 512 * 2**20
_SLOT_ELEMENTS = 2048  # slots start on 4 KiB, as separate allocations would
_TORCH_TYPES = {"bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Operands:
    """Tensors of shape (slots, elements). `reference` is the product in fp32, without tensor cores."""

    a: Any
    b: Any
    d: Any
    reference: Any
    workspace: Any

    def call(self, problem: Problem, arguments: tuple[int, ...] = ()) -> Call:
        addresses = {name: getattr(self, name).data_ptr() for name in ("a", "b", "d", "workspace")}
        return make_call(problem, arguments, workspace_bytes=WORKSPACE_BYTES, **addresses)


def make_operands(problem: Problem, device: int, input_slots: int = 1, output_slots: int = 1) -> Operands:
    torch = import_extra("torch", "torch")
    where = {"device": f"cuda:{device}", "dtype": getattr(torch, _TORCH_TYPES[problem.dtype])}

    def slots(count: int, elements: int) -> Any:
        # At least one block of padding follows the data: for outputs, it is the guard band.
        return torch.empty(count, (elements // _SLOT_ELEMENTS + 2) * _SLOT_ELEMENTS, **where)

    def operand(rows: int, columns: int, order: str) -> tuple[Any, Any]:
        # Zeros would draw less power than real data, and run faster.
        values = torch.randn(rows * columns, **where)
        copies = slots(input_slots, rows * columns)
        copies[:, : rows * columns] = values
        copies[:, rows * columns :] = float("nan")  # a read past the end spoils the result
        return copies, values.view(rows, columns) if order == "T" else values.view(columns, rows).T

    a_slots, a = operand(problem.m, problem.k, problem.layout[0])
    b_slots, b = operand(problem.k, problem.n, problem.layout[1])
    torch.set_float32_matmul_precision("highest")
    workspace = torch.empty(WORKSPACE_BYTES, device=where["device"], dtype=torch.uint8)
    operands = Operands(
        a_slots, b_slots, slots(output_slots, problem.m * problem.n), a.float() @ b.float(), workspace
    )
    torch.cuda.synchronize(device)
    return operands
