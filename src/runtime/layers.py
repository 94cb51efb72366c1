"""Switches a model's linear layers over, and back."""

from typing import TypeVar

from torch import Tensor, nn

from ..gemm.values import boolean
from .functions import linear

Model = TypeVar("Model", bound=nn.Module)


class AcceleratedLinear(nn.Linear):
    constant_b = False

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, constant_b=self.constant_b)


def accelerate(model: Model, *, constant_b: bool = False) -> Model:
    """Changes the class of each `nn.Linear` in place, so parameters, hooks and checkpoints stay as they are.

    Subclasses have their own ways, and are left alone. `constant_b` promises that no kernel in flight
    writes a weight: synchronise the device after loading, casting or updating them.
    """
    constant_b = boolean("constant_b", constant_b)
    for layer in model.modules():
        if type(layer) in (nn.Linear, AcceleratedLinear):
            layer.__class__, layer.constant_b = AcceleratedLinear, constant_b
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`."""
    for layer in model.modules():
        if type(layer) is AcceleratedLinear:
            layer.__class__ = nn.Linear
            layer.__dict__.pop("constant_b", None)
    return model
