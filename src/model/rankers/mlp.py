"""Trains a Network with PyTorch. Serving it needs only NumPy."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ...backends.base import Array
from ...gemm.errors import import_extra
from .base import Examples, Ranker, Recipe
from .network import Layer, Network, standardiser

_LIST_LENGTH = 24
_LISTS_PER_STEP = 96
_LEARNING_RATE = 1e-2
_WEIGHT_DECAY = 0.04
_MUON_RATE, _MUON_DECAY = 2, 0.06  # the first is a multiple of Adam's rate
_NOISE = 0.02  # differences of log time that matter; the losses are linear above this
# The picks depend only on differences within a problem. This much of the level keeps the outputs times.
_LEVEL_WEIGHT = 0.3


def _lists(examples: Examples, random: np.random.Generator) -> Iterator[Array]:
    """One epoch, in steps of (list, row). A list holds rows of one problem."""
    lists = []
    for start, end in pairwise([*examples.starts, len(examples.group)]):
        count = max(round((end - start) / _LIST_LENGTH), 1)
        lists.append(np.resize(start + random.permutation(end - start), (count, _LIST_LENGTH)))
    shuffled = random.permutation(np.concatenate(lists))
    yield from np.array_split(shuffled, -(-len(shuffled) // _LISTS_PER_STEP))


def _loss(torch: Any, kind: str, predicted: Any, log_us: Any, weight: Any) -> Any:
    """`predicted` and `log_us` are (list, style, row), and `weight` is (list, 1, row)."""
    functional = torch.nn.functional

    def huber(error: Any) -> Any:
        return (
            weight * functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=_NOISE)
        ).mean()

    error = predicted - log_us
    if kind == "mse":
        order = huber(error - (weight * error).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True))
        return order + _LEVEL_WEIGHT * huber(error)

    def gaps(values: Any) -> Any:
        return values[..., :, None] - values[..., None, :]

    pair_weight = torch.maximum(weight[..., :, None], weight[..., None, :])
    if kind == "lambdarank":
        gain = torch.exp((log_us.amin(-1, keepdim=True) - log_us) / 0.1)
        discount = 1 / torch.log2(predicted.detach().argsort(-1).argsort(-1) + 2.0)
        pair_weight = 20 * (gaps(gain) * gaps(discount)).abs()
    chance_slower = torch.sigmoid(gaps(log_us) / _NOISE)
    pairs = functional.binary_cross_entropy_with_logits(
        gaps(predicted) / _NOISE, chance_slower, reduction="none"
    )
    return 4 * _NOISE * (pair_weight * pairs).mean() + _LEVEL_WEIGHT * huber(error)


def _muon_step(matrix: Any, momentum: Any, rate: float, decay: float) -> None:
    """Moves along the gradient with its singular values levelled, by Newton-Schulz iteration (Muon).

    torch's own Muon iterates in bf16, which most CPUs emulate slowly.
    """
    direction = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.05), 0.95)
    tall = direction.shape[0] > direction.shape[1]
    x = (direction.T if tall else direction) / (direction.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    matrix.data.mul_(1 - rate * decay).add_(x.T if tall else x, alpha=-rate)


def _fit_member(
    examples: Examples, inputs: Array, recipe: Recipe, seed: int, start: list[Layer]
) -> list[Layer]:
    torch = import_extra("torch", "torch")
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    widths = [inputs.shape[1], *([len(bias) for _, bias in start] or [*recipe.hidden, 2])]
    linears = [torch.nn.Linear(*pair) for pair in pairwise(widths)]
    for linear, (weight, bias) in zip(linears, start, strict=False):
        linear.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias[:, 0])})
    network = torch.nn.Sequential(*[step for linear in linears for step in (linear, torch.nn.SiLU())][:-1])

    x, estimate, log_us, weights = (
        torch.tensor(values, dtype=torch.float32)
        for values in (
            inputs,
            examples.log_estimate,
            examples.log_us,
            examples.weight / examples.weight.mean(),
        )
    )
    matrices = [linear.weight for linear in linears[:-1]]
    others = [values for values in network.parameters() if all(values is not matrix for matrix in matrices)]
    optimiser = torch.optim.AdamW(others, weight_decay=_WEIGHT_DECAY * recipe.regularisation, fused=True)
    momenta = [torch.zeros_like(matrix) for matrix in matrices]
    steps = recipe.epochs * len(list(_lists(examples, random)))
    peak_rate, step = recipe.fine_tuning_rate if start else _LEARNING_RATE, 0
    for _ in range(recipe.epochs):
        for rows in map(torch.from_numpy, _lists(examples, random)):
            step += 1
            optimiser.param_groups[0]["lr"] = peak_rate * min(step / (0.03 * steps), 1.001 - step / steps)
            predicted = (network(x[rows]) + estimate[rows][..., None]).mT
            network.zero_grad()
            _loss(torch, recipe.loss, predicted, log_us[rows].mT, weights[rows][:, None]).backward()
            optimiser.step()
            for matrix, momentum in zip(matrices, momenta, strict=True):
                rate = _MUON_RATE * optimiser.param_groups[0]["lr"]
                _muon_step(matrix, momentum, rate, _MUON_DECAY * recipe.regularisation)
    return [(linear.weight.detach().numpy(), linear.bias.detach().numpy()[:, None]) for linear in linears]


def fit_mlp(examples: Examples, recipe: Recipe, initial: Ranker | None) -> Network:
    if isinstance(initial, Network):
        mean, scale = initial.mean, initial.scale
        starts = [[(w[i], b[i]) for w, b in initial.layers] for i in range(initial.size)]
    else:
        mean, scale = standardiser(examples.features)
        starts = [[]] * recipe.members
    inputs = ((examples.features - mean) / scale).astype(np.float32)
    members = [
        _fit_member(examples, inputs, recipe, 1000 * recipe.seed + i, start) for i, start in enumerate(starts)
    ]
    layers = [
        (np.stack([w for w, _ in layer]), np.stack([b for _, b in layer]))
        for layer in zip(*members, strict=True)
    ]
    return Network.of(mean, scale, layers)
