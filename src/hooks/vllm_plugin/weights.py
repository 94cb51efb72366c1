"""What linear layers and experts share: whether our kernels would run them, and their packed weights."""

from typing import Any

import torch
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from ...runtime import PackedWeight, dispatch, is_enabled
from ...runtime.counter import Declined

_DECODE_TOKENS, _PROMPT_TOKENS = 16, (512, 2048)


def would_run(rows_per_token: int = 1, **fields: Any) -> bool:
    """vLLM's own kernels are faster than our fallbacks, so a layer is ours only if our kernels take it.

    One of the prompts is enough, since a single size may just fill its last wave badly.
    """
    device = torch.device(current_platform.device_type)

    def takes(tokens: int) -> bool:
        try:
            request = dispatch.request_of({"m": tokens * rows_per_token, **fields}, device)
        except Declined:
            return False
        return dispatch.chooser.would_run(request)

    return is_enabled() and takes(_DECODE_TOKENS) and any(map(takes, _PROMPT_TOKENS))


def store(layer: torch.nn.Module, names: tuple[str | None, ...], weight: PackedWeight) -> None:
    """In place of the checkpoint's parameters: the codes, the scales, the zeros and any order."""
    for name, tensor in zip(
        names, (weight.codes, weight.scales[0], weight.zeros, weight.order), strict=False
    ):
        if name:
            replace_parameter(layer, name, tensor)


def stored(layer: torch.nn.Module, names: tuple[str | None, ...]) -> PackedWeight:
    codes, scales, zeros, order = (getattr(layer, name) if name else None for name in (*names, None)[:4])
    return PackedWeight(codes, (scales,), zeros, order)
